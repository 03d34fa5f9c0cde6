"""The chat page's main path in Firefox, behind a real nginx. Playwright cannot drive a stock Firefox; Selenium can."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest
from consumers import memorize, unavailable, with_template
from parrot import ANSWERS, CALL, user
from runs import free_port, wait_until
from selenium import webdriver
from selenium.webdriver import Keys
from serving import Server, save_endless
from support import tiny_model

from mindling.model.folder import save_model
from mindling.tokenizer.chat import ChatFormat

VISIBLE_TEXTS = """return [...document.querySelectorAll(arguments[0])]
    .filter((node) => node.checkVisibility()).map((node) => node.textContent)"""


def program(name, folders=None):
    return shutil.which(name, path=folders) or unavailable(f"{name} is not installed; .ci/provide-tools provides it")


@pytest.fixture
def firefox():
    options = webdriver.FirefoxOptions()
    options.binary_location = program("firefox-esr")
    options.add_argument("--headless")
    options.set_preference("network.dns.disabled", True)  # So Firefox's own services reach nothing.
    service = webdriver.FirefoxService(program("geckodriver", os.environ.get("MINDLING_GECKODRIVER")))
    with webdriver.Firefox(options, service) as running:
        yield running


@contextmanager
def nginx(folder, port):
    """The address under which it serves that port, with nothing set but what docs/serving.md shows."""
    words = [program("nginx", f"{os.environ['PATH']}:/usr/sbin"), "-p", folder, "-c", "nginx.conf", "-e", "stderr"]
    own_port, kinds = free_port(), ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (folder / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid nginx.pid; events {{}}
        http {{
            access_log off; {" ".join(f"{kind}_temp_path {kind};" for kind in kinds)}
            server {{ listen 127.0.0.1:{own_port}; location /chat/ {{ proxy_pass http://127.0.0.1:{port}/; }} }}
        }}""")
    with subprocess.Popen(words) as process:
        try:
            wait_until(lambda: (folder / "nginx.pid").exists() or process.poll() is not None)
            yield f"http://127.0.0.1:{own_port}/chat/"
        finally:
            process.terminate()


def save_caller(folder, tokenizer):
    """It calls a tool although the page offers none, as a model does that was trained on little else."""
    model = tiny_model(tokenizer.vocab_size, hidden_size=64)
    call = tokenizer.encode(f"<tool_call>\n{json.dumps(CALL, ensure_ascii=False)}\n</tool_call>")
    memorize(model, [[*ChatFormat.of(tokenizer).prompt_ids([user("sky?")]), *call, tokenizer.end_id]])
    save_model(folder, model, with_template(tokenizer), [{"stage": "sft"}])
    return folder


@pytest.mark.slow
def test_thinking_a_tool_call_and_stopping(firefox, tmp_path, tokenizer, parrot):
    def serve(model, *flags):
        return Server(model, "--port", port, "--api_key", "k", "--temperature", 0, *flags)

    def texts(selector):
        return firefox.execute_script(VISIBLE_TEXTS, selector)

    def find(selector):
        wait_until(lambda: texts(selector))
        return firefox.find_element("css selector", selector)

    def wait_for_words(selector, words):
        wait_until(lambda: any(words in text for text in texts(selector)))

    def wait_for_reply(text):
        wait_until(lambda: texts(".words") == [text] and not texts(".mark"))

    def say_and_wait_for_the_start(text):
        count = len(texts(".words"))
        find("#draft").send_keys(text, Keys.ENTER)
        wait_until(lambda: len("".join(texts(".words")[count:])) > 20)

    port = free_port()
    with nginx(tmp_path, port) as url:
        with serve(parrot):
            firefox.get(f"{url}#key=k")
            find("#draft").send_keys("cat?", Keys.ENTER)
            wait_for_reply(ANSWERS["cat?"])
            find("#enable_thinking").click()
            find("#retry").click()
            wait_for_reply("a dog")
            firefox.refresh()
            find(".reply summary").click()
            wait_for_words(".thoughts", "<i>old</i> bird")

        with serve(save_caller(tmp_path / "caller", tokenizer)):
            wait_for_words("#notice", "another model")
            find("#draft").send_keys("sky?", Keys.ENTER)
            wait_for_words(".words code", 'sky({"city": "北京"})')

        # This reply would go on for hours, so its words can be seen only if nginx passes them on as they come.
        limits = ["--max_context", 500_000, "--max_new_tokens", 400_000, "--max_batch", 1]
        with serve(save_endless(tmp_path / "endless", tokenizer), *limits):
            wait_for_words("#name", "endless")
            say_and_wait_for_the_start("cat")
            firefox.refresh()
            wait_for_words(".mark", "Interrupted")
            assert not texts(".error")
            say_and_wait_for_the_start("dog")  # The batch has one row, which the reload must have freed.
            find("#stop").click()
            wait_for_words(".mark", "Stopped")
