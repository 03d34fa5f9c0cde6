"""Every kind of preference file, what is trained in a pair, and how a long pair is cut."""

import pytest
from support import mindling, write_jsonl

from mindling.train.data.rows.examples import BadRowError
from mindling.train.data.rows.preferences import Preferences


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


SYSTEM, GOOD, BAD = {"role": "system", "content": "简短"}, assistant("green bird"), assistant("小猫")
PROMPT = [SYSTEM, user("cat")]
WHOLE = {"chosen": [*PROMPT, GOOD], "rejected": [*PROMPT, BAD]}
STRINGS = {"chosen": "green bird", "rejected": "小猫"}
KINDS = {
    "whole conversations": WHOLE,
    "strings": {"system": "简短", "prompt": "cat"} | STRINGS,
    "messages": {"prompt": PROMPT, "chosen": [GOOD], "rejected": [BAD]},
    "sharegpt": {
        "conversations": [{"from": "system", "value": "简短"}, {"from": "human", "value": "cat"}],
        "chosen": {"from": "gpt", "value": "green bird"},
        "rejected": {"from": "gpt", "value": "小猫"},
    },
    "alpaca": {"system": "简短", "Instruction": "cat", "input": "", "history": None} | STRINGS,
    "ranked outputs": {"system": "简短", "instruction": "cat", "output": ["green bird", "小猫", "worst"]},
    "question": {"system": "简短", "question": "cat"} | STRINGS,
    "prompt also as a string": {"prompt": "cat", "messages": WHOLE["chosen"]} | WHOLE,
    "prompt also as messages": {"prompt": PROMPT} | WHOLE,
    "prompt partly repeated": {"prompt": PROMPT, "chosen": [user("cat"), GOOD], "rejected": [user("cat"), BAD]},
}


def encode(row, tokenizer, max_seq_len=512):
    return Preferences().encode([Preferences().parse(row)], tokenizer, max_seq_len)


def texts(tokenizer, ids, trained):
    """What is read but not trained, and what is trained."""
    parts = ([int(index) for index, on in zip(ids, trained, strict=True) if on == wanted] for wanted in (False, True))
    return tuple(tokenizer.decode(part, show_special=True) for part in parts)


@pytest.mark.parametrize("row", KINDS.values(), ids=KINDS)
def test_each_kind_of_file_gives_the_same_pair(row, tmp_path, base_model, tokenizer):
    path = write_jsonl(tmp_path / "pairs.jsonl", [row])
    flags = ("--tokenizer", base_model, "--stage", "dpo", "--show", 2, "--json")
    report = mindling("inspect", "--data_path", path, *flags).json()
    prompt = "<|im_start|>system\n简短<|im_end|>\n<|im_start|>user\ncat<|im_end|>\n<|im_start|>assistant\n\n"
    assert [texts(tokenizer, side["ids"], side["trained"]) for side in report["shown"]] == [
        (prompt, "green bird<|im_end|>"),
        (prompt, "小猫<|im_end|>"),
    ]


def test_only_replies_after_the_shared_prompt_are_trained(tokenizer):
    shared = [user("cat"), assistant("old"), user("dog")]
    row = {"chosen": [*shared, GOOD, user("more"), assistant("river")], "rejected": [*shared, BAD]}
    (pair,) = encode(row, tokenizer).examples
    trained = [texts(tokenizer, side.ids, side.trained)[1] for side in pair]
    assert trained == ["green bird<|im_end|>river<|im_end|>", "小猫<|im_end|>"]


def test_both_sides_keep_the_same_prompt_at_every_length(tokenizer):
    history = [user("oldest"), assistant("a"), user("older"), assistant("b")]
    row = {"prompt": [SYSTEM, *history, user("newest")], "chosen": "the cat " * 8, "rejected": "dog"}
    whole = len(encode(row, tokenizer).examples[0][0].ids)
    kept_histories = set()
    for limit in range(1, whole + 1):
        encoded = encode(row, tokenizer, limit)
        assert len(encoded.examples) + encoded.dropped == 1
        for chosen, rejected in encoded.examples:
            assert max(len(chosen.ids), len(rejected.ids)) <= limit
            assert encoded.truncated == (limit < whole)
            first, second = (
                tokenizer.decode(side.ids[: side.trained.argmax()].tolist()) for side in (chosen, rejected)
            )
            assert first == second
            assert first.startswith("system\n简短\nuser\n") and first.endswith("user\nnewest\nassistant\n")
            kept_histories.add(tuple(word for word in ("oldest", "older") if word in first))
            # History goes before any of the answer does.
            assert "older" not in first or chosen.ids[-2] == tokenizer.end_id
    assert kept_histories == {(), ("older",), ("oldest", "older")}


def test_a_pair_cut_before_its_answers_differ_is_dropped(tokenizer):
    row = {"prompt": "cat", "chosen": "the cat " * 40 + "runs", "rejected": "the cat " * 40 + "sees"}
    assert (encode(row, tokenizer, 48).dropped, encode(row, tokenizer).dropped) == (1, 0)


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"text": "cat"}, "pretrain"),
        ({"messages": WHOLE["chosen"]}, "train/sft.py"),
        ({"messages": WHOLE["chosen"], "label": False}, "KTO"),
        ({"prompt": "cat", "completion": "dog", "label": True}, "KTO"),
        ({"prompt": "cat", "chosen": "dog"}, "no 'rejected'"),
        ({"prompt": "cat", "chosen": "dog", "rejected": "dog"}, "the same"),
        ({"prompt": "cat", "chosen": 1, "rejected": 2}, "not a string or messages"),
        (STRINGS, "no prompt"),
        (STRINGS | {"prompt": " "}, "the prompt is empty"),
        ({"chosen": [user("a"), GOOD], "rejected": [user("b"), BAD]}, "different prompts"),
        ({"chosen": [*PROMPT, GOOD], "rejected": PROMPT}, "no assistant turn"),
        ({"instruction": "cat", "output": ["dog"]}, "fewer than two"),
    ],
)
def test_bad_rows_name_their_cause(row, reason):
    with pytest.raises(BadRowError, match=reason):
        Preferences().parse(row)
