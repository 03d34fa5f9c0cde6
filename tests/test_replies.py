"""Sorting a reply into words, thoughts and calls, and the thinking switch."""

import json
import re
from dataclasses import replace

import pytest
import transformers
from parrot import CALL, MINIMIND, reply, user
from support import mindling, tiny_model, write_jsonl

from mindling.model.completion import Prompter, PromptTooLongError
from mindling.model.folder import load_model, save_model
from mindling.model.replies import Reply, ReplyReader
from mindling.model.sampling import Sampling
from mindling.tokenizer.bpe import Tokenizer
from mindling.tokenizer.chat import ChatFormat
from mindling.train.data.rows.chats import Chats

CALLED = f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>"
SKY = ("sky", '{"city": "北京"}')
# As Qwen3's has it: the model thinks unless it is told not to, and only the last reply shows a thought.
QWEN = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.last %}<think>\n{{ m.reasoning_content or '' }}\n</think>\n\n{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is defined and not enable_thinking %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)


@pytest.mark.parametrize("spelled_out", [False, True], ids=["tags as tokens", "tags as letters"])
@pytest.mark.parametrize(
    ("opening", "text", "stops", "expected"),
    [
        ("", "a < b 龘\n", [], ("a < b 龘\n", "", [])),
        ("", "<think>\nhm\n</think>\n\nyes", [], ("yes", "hm", [])),
        ("<think>\n", f"{CALLED}?\n</think>\n\nno", [], ("no", f"{CALLED}?", [])),
        ("<think>\n\n</think>\n\n", f"Wait.\n{CALLED}\n{CALLED}", [], ("Wait.", "", [SKY, SKY])),
        ("", "So <tool_call>\nnot JSON\n</tool_call>", [], ("So not JSON", "", [])),
        ("", 'So</tool_call><tool_call>\n{"name": "sk', [], ("So", "", [])),
        ("", "the cat sees 小猫 too", ["see you", "s 小猫"], ("the cat see", "", [])),
        ("<think>\n", "a\n\nb\n</think>\n\nyes\n\nno", ["\n\n"], ("yes", "a\n\nb", [])),
        ("", "the ca", ["cat"], ("the ca", "", [])),
        (None, "<think>a</think><tool_call>", [], ("<think>a</think><tool_call>", "", [])),
        ("so far\n", "and on", [], ("and on", "", [])),
        ("so far <", "b>", [], ("b>", "", [])),
    ],
)
def test_token_by_token_gives_the_parts_of_the_whole(tokenizer, spelled_out, opening, text, stops, expected):
    ids = [index for part in (text if spelled_out else [text]) for index in tokenizer.encode(part)]
    reader, streamed = ReplyReader(tokenizer, opening, stops), Reply()
    for number, index in enumerate(ids, start=1):
        if not reader.stopped:
            streamed.add(reader.read([index], final=number == len(ids)))
    whole = ReplyReader(tokenizer, opening, stops).read(ids, final=True)
    assert (streamed.content, streamed.reasoning, streamed.calls) == expected
    assert (whole.content, whole.reasoning, whole.calls) == expected


@pytest.mark.parametrize(
    ("after", "written", "expected"),
    [("a", " cat", " cat"), ("a ", " cat dog", "cat dog"), ("a ", ", b", ", b"), ("if a:\n  ", "    b", "  b")],
)
def test_spaces_that_ended_the_prompt_are_not_given_twice(tokenizer, after, written, expected):
    reader = ReplyReader(tokenizer, after=after)
    assert "".join(reader.read(tokenizer.encode(letter)).content for letter in written) == expected


def test_a_long_prompt_of_long_tokens_fits_and_one_that_cannot_is_hardly_read(tokenizer, monkeypatch):
    text = " river" * 3000
    length = len(tokenizer.encode(text)) + 1
    assert len(Prompter(tokenizer, length + 1).prepare(text, Sampling())[0].request.prompt) == length < len(text) / 4
    read, encode = [], Tokenizer.encode_batch
    monkeypatch.setattr(Tokenizer, "encode_batch", lambda self, texts: read.extend(texts) or encode(self, texts))
    with pytest.raises(PromptTooLongError, match="over 200 tokens"):
        Prompter(tokenizer, 100).prepare(text * 100, Sampling())
    assert sum(map(len, read)) < len(text) * 2


def test_half_a_character_at_the_end_is_left_out(tokenizer):
    assert ReplyReader(tokenizer, "").read(tokenizer.encode("cat龘")[:-1], final=True).content == "cat"
    mixed = next(index for index in range(400) if re.fullmatch("[^\ufffd]+\ufffd", tokenizer.decode([index])))
    assert ReplyReader(tokenizer).read([mixed], final=True).content == tokenizer.decode([mixed])[:-1]


@pytest.mark.parametrize(
    ("template", "name"),
    [(MINIMIND, "open_thinking"), (QWEN, "enable_thinking"), (QWEN.replace("loop.last", "false"), "enable_thinking")],
    ids=["minimind-3", "Qwen3", "MiniMind2"],
)
def test_tuning_keeps_the_thinking_switch(command, tmp_path, tokenizer, template, name):
    save_model(tmp_path / "base", tiny_model(tokenizer.vocab_size), replace(tokenizer, chat_template=template))
    chat = [user("cat"), reply("dog"), user("bird"), reply("river")]
    data = write_jsonl(tmp_path / "chats.jsonl", [{"messages": chat}])
    mindling(*command(tmp_path / "run", "sft", model=tmp_path / "base", data_path=data, max_seq_len=128, max_steps=1))
    before, after = (transformers.AutoTokenizer.from_pretrained(tmp_path / each) for each in ("base", "run/model"))
    tuned = load_model(tmp_path / "run").tokenizer
    question = Chats().parse(chat)
    question = replace(question, messages=question.messages[:-1])
    prompts = set()
    for value in (None, True, False):
        switch = {} if value is None else {name: value}
        asked = {"add_generation_prompt": True, "return_dict": False}
        expected = before.apply_chat_template(chat[:-1], **asked, **switch)
        assert after.apply_chat_template(chat[:-1], **asked, **switch) == expected
        assert ChatFormat.of(tuned).prompt(question, ChatFormat.of(tuned).opening(value)) == expected
        prompts.add(tuple(expected))
    assert len(prompts) == 2
    ((tokens,),) = Chats().encode([Chats().parse(chat)], tuned, 128).examples
    for each in (before, after):
        assert tokens.ids.tolist() == each.apply_chat_template(chat, return_dict=False)
    assert tuned.decode(tokens.ids[tokens.trained].tolist()) == "dogriver"
