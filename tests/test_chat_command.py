"""`mindling chat`. The model has random weights, so these tests look at what it is asked."""

import io
import json
import os
import re
import sys
import time
from dataclasses import replace

import pexpect
import pytest
import torch
from parrot import ANSWERS, TOOL
from serving import save_endless
from support import mindling, tiny_model

from mindling.model import conversation
from mindling.model.folder import save_model
from mindling.model.generation import generate
from mindling.tokenizer.chat import ChatFormat

CONTEXT = 128


@pytest.fixture
def save(tmp_path, tokenizer):
    def save(stage="sft", template=None):
        with_template = replace(tokenizer, chat_template=template or ChatFormat.of(tokenizer).template)
        model = tiny_model(tokenizer.vocab_size, max_position_embeddings=CONTEXT)
        save_model(tmp_path, model, with_template, [{"stage": stage}])
        return tmp_path

    return save


@pytest.fixture
def chat(save, monkeypatch):
    def chat(lines, *flags):
        monkeypatch.setattr("sys.stdin", io.StringIO("".join(line + "\n" for line in lines)))
        return mindling("chat", "--model", save(), "--temperature", 0, *flags)

    return chat


@pytest.fixture
def prompts(monkeypatch, tokenizer):
    """The prompts that reach the model, which answers "dog". The word "interrupt" presses Ctrl-C during its reply."""
    seen = []

    def generate(model, prompt, sampling, stop_ids, cuda_graphs):
        assert len(prompt) + sampling.max_new_tokens <= CONTEXT
        seen.append(tokenizer.decode(prompt, show_special=True))
        yield from tokenizer.encode("dog")
        if seen[-1].endswith("interrupt<|im_end|>\n<|im_start|>assistant\n"):
            raise KeyboardInterrupt

    monkeypatch.setattr(conversation, "generate", generate)
    return seen


def turns(prompt):
    return re.findall(r"<\|im_start\|>\w+\n(.*?)<\|im_end\|>\n", prompt)


def messages(system, texts):
    roles = ["system", *["user", "assistant"] * len(texts)]
    return [{"role": role, "content": text} for role, text in zip(roles, [system, *texts], strict=False)]


def test_history_and_reset(chat, prompts):
    result = chat(["one", "", "two", "/reset", "three", "/exit", "never"], "--system", "brief")
    assert list(map(turns, prompts)) == [["brief", "one"], ["brief", "one", "dog", "two"], ["brief", "three"]]
    assert result.out == "dog\n" * 3
    assert result.err.count("tokens/s") == 3


def test_history_is_trimmed_by_whole_exchanges(chat, prompts, tokenizer):
    result = chat([f"cat {index}" for index in range(9)], "--system", "brief", "--max_new_tokens", 20)
    system, *rest = turns(prompts[-1])
    whole = [text for index in range(9) for text in (f"cat {index}", "dog")][:-1]
    assert system == "brief" and rest == whole[-len(rest) :] and rest[0].startswith("cat")
    # The prompt leaves room for the reply, and one more exchange would not.
    sizes = [len(ChatFormat.of(tokenizer).prompt_ids(messages("brief", whole[-len(rest) - more :]))) for more in (0, 2)]
    assert sizes[0] <= CONTEXT - 20 < sizes[1]
    assert "forgot the 2 oldest turns" in result.err


def test_ctrl_c_stops_the_reply_but_not_the_chat(chat, prompts):
    result = chat(["interrupt", "two"])
    assert "stopped" in result.err
    assert turns(prompts[1]) == ["interrupt", "dog", "two"]


def test_a_message_that_cannot_fit_is_refused_and_history_kept(chat, prompts, save):
    assert "Shorten it" in chat(["one", "cat " * CONTEXT, "two"]).err
    assert turns(prompts[-1]) == ["one", "dog", "two"]
    assert "Shorten it" in mindling("chat", "--model", save(), "--prompt", "cat " * CONTEXT, code=2).err


def test_a_reply_ends_at_the_context_or_the_limit(chat):
    assert "end of the model's context" in chat([], "--prompt", "cat \udcff").err
    assert "[5 tokens" in chat(["cat"], "--max_new_tokens", 5).err


def test_a_base_model_only_continues_text(save, base_model):
    for folder in (base_model, save("pretrain")):
        flags = ("--model", folder, "--prompt", "the cat", "--seed", 1, "--max_new_tokens", 8)
        result = mindling("chat", *flags)
        assert "only continues text" in result.err
        assert result.out == mindling("generate", *flags).out


@pytest.mark.parametrize("command", ["chat", "generate"])
def test_a_base_model_is_sampled_by_its_own_settings(save, command):
    folder = save("pretrain")
    words = (command, "--model", folder, "--prompt", "the cat", "--max_new_tokens", 8, "--seed", 1)
    sampled, greedy = mindling(*words).out, mindling(*words, "--temperature", 0).out
    (folder / "generation_config.json").write_text('{"do_sample": false}')
    assert mindling(*words).out == greedy != sampled


def test_a_space_at_the_end_of_a_text_changes_nothing(tmp_path, tokenizer):
    flags = ("--model", save_endless(tmp_path, tokenizer, "pretrain"), "--temperature", 0, "--max_new_tokens", 20)
    without, spaced = (mindling("generate", *flags, "--prompt", text).out for text in ("the cat", "the cat "))
    assert spaced == without.removeprefix(" ") == mindling("chat", *flags, "--prompt", "the cat ").out


def test_another_chat_format_is_refused(save):
    folder = save(template="[INST] {{ messages[0].content }} [/INST]")
    assert "Mistral" in mindling("chat", "--model", folder, "--prompt", "cat", code=2).err


def test_commands_never_reach_the_model(chat, prompts):
    result = chat(["/retry", "/tempreature 1", "/temperature hot", "/think on", "/usr/bin is what?", "//reset"])
    assert list(map(turns, prompts))[-1] == ["/usr/bin is what?", "dog", "/reset"]
    for words in ("no reply to try", "no command /tempreature", "takes a number", "no thinking switch"):
        assert words in result.err


def test_retry_replaces_the_last_reply_and_temperature_varies_it(chat, prompts, monkeypatch):
    chat(["one", "two", "/retry", "three"], "--max_new_tokens", 9)
    assert list(map(turns, prompts))[2:] == [["one", "dog", "two"], ["one", "dog", "two", "dog", "three"]]
    monkeypatch.setattr(conversation, "generate", generate)
    outs = [chat(["one", *more, "/retry"], "--max_new_tokens", 9, "--seed", 0).out for more in ([], ["/temperature 2"])]
    first = chat(["one"], "--max_new_tokens", 9).out
    assert outs[0] == first * 2 != outs[1]


def test_thinking_and_tools(parrot, tmp_path, monkeypatch):
    def out(lines, *flags):
        monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
        return mindling("chat", "--model", parrot, "--temperature", 0, *flags).out

    thought = "<think>\n<i>old</i> bird\n</think>\n\na dog\n"
    assert out(["cat?", "/think", "/retry"]) == f"{ANSWERS['cat?']}\n{thought}"
    assert out(["cat?", "/think off", "/retry"], "--thinking") == f"{thought}{ANSWERS['cat?']}\n"
    (tmp_path / "tools.json").write_text(json.dumps([TOOL]))
    assert out(["sky?", "green"], "--tools", tmp_path / "tools.json") == '[calls sky({"city": "北京"})]\nit is green\n'


def test_on_a_real_terminal_a_paste_is_one_message_and_the_up_arrow_recalls(parrot):
    command = ["-m", "mindling", "chat", "--model", str(parrot), "--temperature", "0", "--max_new_tokens", "30"]
    terminal = pexpect.spawn(
        sys.executable,
        command,
        encoding="utf-8",
        timeout=100,
        env=os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"},
    )
    replies = []
    for keys in (
        "\x1b[200~one\rtwo\r\rthree\x1b[201~\r",
        "/reset\r",
        "小猫猫\x7f？\r",
        "/reset\r",
        "\x1b[A\x1b[A\r",
        "\x04",
    ):
        terminal.expect_exact("\x1b[?2004h")  # The prompt is ready for a paste.
        replies.append(terminal.before)
        time.sleep(0.3)  # Its history loads in the background.
        terminal.send(keys)
    terminal.expect(pexpect.EOF)
    assert [text.count("tokens/s") for text in replies] == [0, 1, 0, 1, 0, 1]
    assert ANSWERS["小猫？"] in replies[3] and ANSWERS["小猫？"] in replies[5]


@pytest.mark.parametrize("name", ["generate", "chat", "eval", "compare", "serve", "import", "demo", "sft"])
def test_every_command_that_runs_a_model_takes_a_device_and_threads(name):
    assert {"--device", "--num_threads"} <= set(re.findall(r"--\w+", mindling(name, "--help").out))


def test_num_threads_is_obeyed(base_model):
    mindling("generate", "--model", base_model, "--max_new_tokens", 1, "--num_threads", 3)
    assert torch.get_num_threads() == 3
    torch.set_num_threads(1)
