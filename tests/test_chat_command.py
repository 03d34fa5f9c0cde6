"""`mindling chat`. The model has random weights, so these tests look at what it is asked."""

import io
import re
from dataclasses import replace

import pytest
from support import mindling, tiny_model

from mindling.model import conversation
from mindling.model.folder import save_model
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

    def generate(model, prompt, sampling, stop_ids):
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


def test_another_chat_format_is_refused(save):
    folder = save(template="[INST] {{ messages[0].content }} [/INST]")
    assert "Mistral" in mindling("chat", "--model", folder, "--prompt", "cat", code=2).err
