"""What a model is measured on is never trained on."""

from collections import Counter

import pytest
from runs import assert_same_run
from support import corpus, mindling, write_jsonl

from mindling.tokenizer.bpe import Tokenizer
from mindling.train.data.rows.chats import Chats
from mindling.train.data.rows.preferences import Preferences
from mindling.train.options import SFTOptions
from mindling.train.run.data import RunData
from mindling.train.update import WeightUpdater

TEXTS = corpus(60, longest=5)
LONG = {"max_seq_len": 128, "batch_size": 16, "epochs": 1}
# Each row is then one text, by which the tests can tell what was trained.
UNPACKED = LONG | {"packing": False}


def documents(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    return write_jsonl(path, [{"text": text} for text in texts])


@pytest.fixture
def trained(monkeypatch, tokenizer):
    """The text of each sequence that reaches an update."""
    seen, update = [], WeightUpdater.update

    def noting(self, batches, count):
        seen.extend(tokenizer.decode(each.ids.tolist()) for batch in batches for (each, *_) in batch.examples)
        return update(self, batches, count)

    monkeypatch.setattr(WeightUpdater, "update", noting)
    return seen


@pytest.mark.parametrize("whole_folder", [False, True])
def test_copies_of_val_paths_rows_are_not_trained_on(command, tmp_path, trained, whole_folder):
    data, val = documents(tmp_path / "d/all.jsonl", TEXTS), documents(tmp_path / "d/val.jsonl", TEXTS[:9])
    mindling(*command(tmp_path / "run", data_path=data.parent if whole_folder else data, val_path=val, **UNPACKED))
    assert sorted(trained) == sorted(TEXTS[9:])


def test_nor_are_the_pieces_of_a_long_one(command, tmp_path, trained):
    book = " ".join(["the green house"] * 900)
    data, val = documents(tmp_path / "d.jsonl", [book, *TEXTS]), documents(tmp_path / "v.jsonl", [book])
    mindling(*command(tmp_path / "run", data_path=data, val_path=val, **UNPACKED))
    assert sorted(trained) == sorted(TEXTS)


def test_a_val_path_that_would_leave_nothing_is_refused(command, tmp_path):
    data, val = (documents(tmp_path / name, TEXTS) for name in ("d.jsonl", "copy.jsonl"))
    assert "in --val_path too" in mindling(*command(tmp_path / "run", data_path=data, val_path=val), code=2).err


@pytest.mark.parametrize("names", ["train.jsonl val.jsonl test.jsonl", "train/a.jsonl dev/a.jsonl test/a.jsonl"])
def test_a_glob_that_the_shell_spelled_out_gives_the_run_of_a_quoted_one(command, tmp_path, trained, names):
    train, val, test = (tmp_path / "data" / name for name in names.split())
    files = sorted([documents(train, TEXTS[:40]), documents(val, TEXTS[40:50]), documents(test, TEXTS[50:])])
    mindling(*command(tmp_path / "spelled", data_path=files, **UNPACKED))
    assert sorted(trained) == sorted(TEXTS[:40])
    mindling(*command(tmp_path / "quoted", data_path=tmp_path / "data/**/*.jsonl", **UNPACKED))
    assert_same_run(tmp_path / "spelled", tmp_path / "quoted")


def test_names_that_are_no_split_of_the_other_entries_are_read(inspector, tmp_path):
    names = ["home/dev/a.jsonl", "data/train/b.jsonl", "src/train.py", "src/core_eval.py", "x/y/test.jsonl"]
    files = [documents(tmp_path / name, [name]) for name in names]
    assert inspector.report(*files)["rows"] == 5
    splits = [documents(tmp_path / name, [name]) for name in ("train.jsonl", "test.jsonl")]
    assert inspector.report(*splits, "--data_weights", 1, 1)["rows"] == 2


def test_the_tokenizer_learns_from_neither_the_test_nor_the_validation_split(tmp_path):
    for name, texts in {"train": TEXTS, "validation": ["jjjj jjjj"] * 99, "test": ["qqqq qqqq"] * 99}.items():
        documents(tmp_path / "data" / f"{name}.jsonl", texts)
    mindling("tokenizer", "--data_path", tmp_path / "data", "--out_dir", tmp_path / "out", "--vocab_size", 330)
    tokenizer = Tokenizer.load(tmp_path / "out")
    assert [len(tokenizer.encode(word)) for word in ("jjjj", "qqqq")] == [4, 4] and len(tokenizer.encode("小猫")) < 6


def answered(prompts, stage="sft"):
    """Each row has another reply."""
    key, rest = ("response", {}) if stage == "sft" else ("chosen", {"rejected": "old"})
    return [{"prompt": prompt, key: f"cat {number}", **rest} for number, prompt in enumerate(prompts)]


@pytest.mark.parametrize(("stage", "rows"), [("sft", Chats()), ("dpo", Preferences())])
def test_all_the_answers_to_a_prompt_are_held_out_or_none(command, tmp_path, trained, stage, rows):
    data = write_jsonl(tmp_path / "d.jsonl", answered(TEXTS * 3, stage))
    held = RunData.open(SFTOptions(data_path=(str(data),), val_fraction=0.2), rows).held_out_records
    prompts = {getattr(record, "chosen", record).messages[0].content for record in held}
    mindling(*command(tmp_path / "run", stage, data_path=data, val_fraction=0.2, **LONG))
    assert not [text for text in trained if text.split("\n")[1] in prompts]
    assert (len(prompts), len(held), len(trained)) == (12, 36, 144)


def test_a_pair_is_held_out_with_those_that_continue_its_conversation(tmp_path):
    later = [
        [{"role": role, "content": said} for role, said in [("user", text), ("assistant", "cat"), ("user", "and?")]]
        for text in TEXTS
    ]
    data = write_jsonl(tmp_path / "d.jsonl", answered([*TEXTS, *later], "dpo"))
    held = RunData.open(SFTOptions(data_path=(str(data),), val_fraction=0.2), Preferences()).held_out_records
    assert list(Counter(pair.chosen.messages[0].content for pair in held).values()) == [2] * 12


def test_val_path_keeps_back_its_prompts_but_not_one_that_opens_many_chats(command, tmp_path, trained):
    data = write_jsonl(tmp_path / "d.jsonl", answered([*TEXTS, *["Hello"] * 30]))
    val = write_jsonl(tmp_path / "v.jsonl", [{"prompt": each, "response": "dog"} for each in (TEXTS[0], "Hello")])
    mindling(*command(tmp_path / "run", "sft", data_path=data, val_path=val, **LONG))
    assert sorted(text.split("\n")[1] for text in trained) == sorted([*TEXTS[1:], *["Hello"] * 30])


def test_chats_that_all_open_alike_are_held_out_one_by_one(tmp_path):
    data = write_jsonl(tmp_path / "d.jsonl", answered(["Tell me a story"] * 100))
    assert len(RunData.open(SFTOptions(data_path=(str(data),)), Chats()).held_out_records) == 2
