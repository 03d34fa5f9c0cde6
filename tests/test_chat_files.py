"""Every kind of chat file means the same chat, and everything else is a bad row with a reason."""

import copy
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import ROOT, mindling, write_jsonl

from mindling.train.data.rows.chats import Chats
from mindling.train.data.rows.examples import BadRowError
from mindling.train.data.rows.preferences import Preferences

TURNS = [("system", "简短"), ("user", "cat?"), ("assistant", "dog."), ("user", "river\nhouse"), ("assistant", "小鸟")]
MESSAGES = [{"role": role, "content": text} for role, text in TURNS]
SHAREGPT = [{"from": {"user": "human", "assistant": "gpt"}.get(role, role), "value": text} for role, text in TURNS]
KINDS = {
    "minimind": {"conversations": MESSAGES},
    "openai": {"id": 7, "messages": MESSAGES},
    "parts": {"messages": [{"role": r, "content": [{"type": "text", "text": c} for c in text]} for r, text in TURNS]},
    "bare list": MESSAGES,
    "sharegpt": {"conversations": SHAREGPT[1:], "system": "简短", "tools": "[]"},
    "alpaca": {
        "system": "简短",
        "history": [["cat?", "dog."]],
        "instruction": "river",
        "input": "house",
        "output": "小鸟",
    },
    "completion": {"prompt": MESSAGES[:-1], "completion": "小鸟"},
    "exchanges": {
        "conversation": [
            {"system": "简短", "input": "cat?", "output": "dog."},
            {"human": "river\nhouse", "assistant": "小鸟"},
        ]
    },
    "no speakers": {"System Prompt": "简短", "dialog": [text for _, text in TURNS[1:]]},
    "messages in a cell": {"messages": json.dumps(MESSAGES)},
    "messages and a response": {"messages": MESSAGES[:-1], "response": "小鸟"},
    "chatml": {"text": "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in TURNS)},
    "llama 3": {
        "text": "<|begin_of_text|>"
        + "".join(f"<|start_header_id|>{r}<|end_header_id|>\n\n{t}<|eot_id|>" for r, t in TURNS)
    },
    "llama 2": {
        "text": "<s>[INST] <<SYS>>\n简短\n<</SYS>>\n\ncat? [/INST] dog. </s><s>[INST] river\nhouse [/INST] 小鸟 </s>"
    },
    "zephyr": {"text": "".join(f"<|{role}|>\n{text}</s>\n" for role, text in TURNS)},
    "guanaco": {
        "system": "简短",
        "text": "### Human: cat?### Assistant: dog.### Human: river\nhouse### Assistant: 小鸟",
    },
    "letter case": {"Messages": [{"Role": role.title(), "CONTENT": text} for role, text in TURNS]},
    "spaced roles": {"messages": [{"role": f" {role} ", "content": text} for role, text in TURNS]},
    "nulls": {"messages": [m | {"tool_calls": None, "from": None} for m in MESSAGES], "chosen": None, "text": None},
}
CALL = {"name": "f", "arguments": {"city": "北京"}}
SHAREGPT_TOOLS = {
    "tools": '[{"name": "f"}]',
    "conversations": [
        SHAREGPT[1],
        {"from": "function_call", "value": json.dumps(CALL)},
        {"from": "observation", "value": '{"sky": "晴"}'},
        SHAREGPT[2],
    ],
}
OPENAI_TOOLS = {
    "tools": [{"name": "f"}],
    "messages": [
        MESSAGES[1],
        {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "type": "function", "function": CALL}]},
        {"role": "tool", "content": {"sky": "晴"}},
        MESSAGES[2],
    ],
}


def inspect(path, base_model, *flags):
    flags = ("--tokenizer", base_model, "--stage", "sft", "--json", "--show", 5, *flags)
    return mindling("inspect", "--data_path", path, *flags).json()


def check_the_one_chat(report, tokenizer):
    assert (report["rows"], report["bad_rows"], report["examples"]) == (2, 0, 2)
    shown = report["shown"][0]
    chatml = "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in TURNS)
    assert tokenizer.decode(shown["ids"], show_special=True) == chatml
    trained = [index for index, on in zip(shown["ids"], shown["trained"], strict=True) if on]
    assert tokenizer.decode(trained, show_special=True) == "dog.<|im_end|>小鸟<|im_end|>"


@pytest.mark.parametrize("row", KINDS.values(), ids=KINDS)
def test_each_kind_of_file_gives_the_same_example(row, tmp_path, base_model, tokenizer):
    check_the_one_chat(inspect(write_jsonl(tmp_path / "chats.jsonl", [row, row]), base_model), tokenizer)


def test_a_json_array_and_parquet_with_mixed_kinds(tmp_path, base_model, tokenizer):
    rows = [KINDS["alpaca"], KINDS["openai"]]
    (tmp_path / "chats.json").write_text(json.dumps(rows, indent=2))
    pq.write_table(pa.Table.from_struct_array(pa.array(rows)), tmp_path / "chats.parquet")
    for name in ("chats.json", "chats.parquet"):
        check_the_one_chat(inspect(tmp_path / name, base_model), tokenizer)


def test_inspect_counts_what_does_not_fit(tmp_path, base_model):
    long = "the cat " * 50
    rows = [{"prompt": p, "completion": c} for p, c in [*[("cat", "dog")] * 4, ("cat", long), (long, "dog")]]
    report = inspect(write_jsonl(tmp_path / "chats.jsonl", rows), base_model, "--max_seq_len", 48)
    assert (report["examples"], report["truncated"], report["dropped"]) == (5, 1, 1)


def test_a_tokenizer_can_be_trained_on_chats(tmp_path, tokenizer):
    rows = [{"prompt": f"cat {index}", "completion": "zebrafish"} for index in range(100)]
    path = write_jsonl(tmp_path / "chats.jsonl", rows)
    mindling("tokenizer", "--data_path", path, "--out_dir", tmp_path / "tokenizer", "--vocab_size", 320)
    assert len(type(tokenizer).load(tmp_path / "tokenizer").encode("zebrafish")) == 1


def test_sharegpt_and_openai_tool_calls_are_the_same_chat():
    chat = Chats().parse(SHAREGPT_TOOLS)
    assert chat == Chats().parse(OPENAI_TOOLS)
    assert chat.tools == ('{"name": "f"}',)
    assert chat.messages[1].tool_calls == ('{"name": "f", "arguments": {"city": "北京"}}',)


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"text": "cat"}, "pretrain"),
        ({"chosen": MESSAGES, "rejected": MESSAGES}, "train/dpo.py"),
        ({"instruction": "cat", "output": ["a", "b"]}, "'output' is a list of 2 texts"),
        ({"question": "cat", "answer": None}, "an answer to its 'question', and that is missing or empty"),
        ({"x": "cat", "y": "dog"}, "keys found: 'x', 'y'"),
        ({"messages": "cat"}, "not a list of messages"),
        (MESSAGES[:2], "no assistant turn"),
        ([], "no assistant turn"),
        ({"prompt": "cat", "completion": " "}, "says nothing"),
        ({"question": "", "answer": "dog"}, "the prompt is empty"),
        ({"system": "Name a pet.", "question": "", "answer": "dog"}, "the prompt is empty"),
        ({"history": [["cat", "dog"]], "question": " ", "answer": "dog"}, "the prompt is empty"),
        ({"instruction": " ", "input": "", "output": "dog"}, "the prompt is empty"),
        ([{"role": "user", "content": "\n"}, {"role": "assistant", "content": "dog"}], "the prompt is empty"),
        ({"prompt": "\ud83d", "completion": "dog"}, "lone surrogate"),
        (OPENAI_TOOLS | {"tools": '[{"name": "\\ud83d"}]'}, "lone surrogate"),
        (OPENAI_TOOLS | {"tools": "[{"}, "not valid JSON"),
        ([{"role": "narrator", "content": "cat"}], "unknown role 'narrator'"),
        ([{"role": "user", "a": "cat", "b": "dog"}], "no 'content'"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "'image_url'"),
        ({"instruction": "cat", "output": "dog", "history": ["ab"]}, "'history' ends with a question"),
    ],
)
def test_bad_rows_name_their_cause(row, reason):
    with pytest.raises(BadRowError, match=reason):
        Chats().parse(row)


def test_the_first_turn_may_be_empty_so_that_the_assistant_speaks_first():
    turns = [("user", ""), ("assistant", "Hello."), ("user", "cat"), ("assistant", "dog")]
    chat = Chats().parse([{"role": role, "content": content} for role, content in turns])
    assert [(message.role, message.content) for message in chat.messages] == turns


def places(value):
    """Every (container, key) inside a JSON value."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize("row_format", [Chats(), Preferences()], ids=["sft", "dpo"])
def test_a_damaged_row_is_either_bad_or_usable(row_format, tokenizer):
    rng = random.Random(0)
    junk = [None, True, 0, 1.5, "", "user", "assistant", "\udc00", "[1]", [], [[]], [None], [{}], {}, {"role": []}]
    rows = [*KINDS.values(), SHAREGPT_TOOLS, OPENAI_TOOLS]
    rows += [json.loads(path.read_text(encoding="utf-8")) for path in sorted(ROOT.glob("tests/cases/tool_*.jsonl"))]
    rows += [{"story": "a b", "q": "c", "choices": each, "answer": 1} for each in (["a", "b"], {"A": "a", "B": "b"})]
    if isinstance(row_format, Preferences):
        rows = [row | {"chosen": "a", "rejected": [MESSAGES[2]]} for row in rows if isinstance(row, dict)]
        rows += [{"chosen": MESSAGES, "rejected": MESSAGES[:-1] + MESSAGES[2:3]}, {"input": "a", "output": ["b", "c"]}]
    records = []
    for _ in range(3000):
        holder = copy.deepcopy([rng.choice(rows)])
        container, key = rng.choice(list(places(holder)))
        container[key] = rng.choice(junk)
        try:
            records.append(row_format.parse(holder[0]))
        except BadRowError:
            continue
        assert row_format.describe(holder[0])
        assert "".join(row_format.texts(records[-1])).encode()
    examples = row_format.encode(records, tokenizer, 64).examples
    assert len(examples) > 100
    for tokens in (tokens for example in examples for tokens in example):
        assert len(tokens.ids) <= 64 and tokens.trained.any() and not tokens.trained[0]
