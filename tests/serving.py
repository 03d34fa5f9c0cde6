"""A real `mindling serve` process, a real browser, and a relay between them."""

import re
import shutil
import signal
import socket
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

from consumers import lively_model, unavailable, with_template
from playwright.sync_api import sync_playwright
from runs import Process, wait_until

from mindling.model.folder import save_model

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
# To the browser, chat.test is another machine, reached over plain HTTP. It is this one's loopback all the same.
ALIAS = ["--no-proxy-server", "--host-resolver-rules=MAP chat.test 127.0.0.1"]


class Server:
    def __init__(self, model, *flags, **environment):
        words = ["serve", "--model", model, "--port", 0, "--num_threads", 1, *flags]
        self.process = Process(words, {"MINDLING_API_KEY": ""} | environment)

    def __enter__(self):
        wait_until(lambda: "at once" in self.said() or not self.process.process.is_alive())
        assert "at once" in self.said(), self.said()
        self.port = int(re.search(r":(\d+)/v1", self.said())[1])
        self.url = f"http://127.0.0.1:{self.port}"
        return self

    def __exit__(self, *_):
        self.process.send(signal.SIGINT)
        said = self.process.wait(code=None).err
        assert "Traceback" not in said, said

    def said(self):
        return Path(self.process.log).read_text(errors="replace")


def save_endless(folder, tokenizer, stage="sft", context=1_000_000):
    """Random weights that write bytes at random, and never an end token or a tag."""
    model = lively_model(tokenizer.vocab_size, max_position_embeddings=context)
    model.embed_tokens.weight.data[[0, 1, 2, *range(tokenizer.vocab_size - 6, tokenizer.vocab_size)]] = 0
    save_model(folder, model, with_template(tokenizer), [{"stage": stage}])
    return folder


class Relay:
    """Passes bytes between a browser and a server's port. It can hold a reply back, or drop every connection."""

    def __init__(self, port):
        self.port, self.listener = port, socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self.listener.getsockname()[1]}"
        self.sockets, self.is_down, self.marker, self.released = [], False, None, threading.Event()

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.drop()
        _hang_up(self.listener)
        for each in [self.listener, *self.sockets]:
            each.close()

    def hold_after(self, marker):
        """The next streamed reply stalls after its first event that holds this text."""
        self.marker, self.released = marker.encode(), threading.Event()

    def drop(self):
        self.is_down = True
        _hang_up(*self.sockets)
        self.released.set()

    def restore(self):
        self.is_down = False
        self.released.set()

    def _accept(self):
        with suppress(OSError):
            while True:
                self.sockets.append(client := self.listener.accept()[0])
                self.sockets.append(server := socket.socket())
                if self.is_down or server.connect_ex(("127.0.0.1", self.port)):
                    _hang_up(client)
                    continue
                for ends in ((client, server, False), (server, client, True)):
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source, target, is_answer):
        with suppress(OSError):
            while data := source.recv(1 << 20):
                if is_answer and self.marker and (found := re.search(re.escape(self.marker) + rb".*\n\n\r\n", data)):
                    self.marker, released = None, self.released
                    target.sendall(data[: found.end()])
                    released.wait()
                    data = data[found.end() :]
                target.sendall(data)
        _hang_up(source, target)


def _hang_up(*sockets):
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)


@contextmanager
def browser():
    program = shutil.which("chromium") or unavailable("chromium is not installed; .ci/provide-tools provides it")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET + ALIAS)


def visit(chromium, url, width=1100, **settings):
    """The page, with a list of what it has asked of any other place, which is never sent."""
    page, strays = chromium.new_context(viewport={"width": width, "height": 800}, **settings).new_page(), []
    home = url.partition("#")[0]
    page.route(
        lambda wanted: not wanted.startswith(home), lambda route: (strays.append(route.request.url), route.abort())
    )
    page.goto(url)
    return page, strays


def fits_its_width(page):
    return page.evaluate("document.documentElement.scrollWidth <= window.innerWidth")
