"""Every file of a folder is read or named, and plain text is cut into the documents that it holds."""

import gzip
import json
import textwrap

import datasets
import pyarrow
import pyarrow.feather
import pytest
from support import corpus, mindling, write_jsonl

PROSE = (
    "The old dog runs near the river. It sees a bird, and the bird sees it, but neither of them minds very much. " * 3
)
CHINESE = "小猫看见河边的房子，今天我们喜欢绿色的小鸟。" * 9
BOOK = "\n\n".join([textwrap.fill(PROSE, 70)] * 3)


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.md", "question,answer\na,b\nc,d"),
        ("a.txt", "# Tea\n\nSteep it."),
        ("book.txt", BOOK),
        ("no blank lines", textwrap.fill(PROSE * 2, 60)),
        ("书.txt", textwrap.fill(CHINESE, 35)),
        ("小说.txt", "第一章\n" + f"\u3000\u3000{CHINESE}\n" * 3 + "完"),
        ("novel.txt", "第一章 渡口\n    船夫起了身。\n    少年没有答话。"),
        ("indents.txt", "渡口\n    船夫起了身。\n    少年没有答话。"),
        ("dialogue.txt", "He rose early.\n“Windy,” he said.\nThe boy was silent.\n“Will you cross?”"),
        ("fares.py", "def fare(age):\n    return 2\nprint(fare(3))\nx = 1"),
        ("poems.txt", "A crab\nfound a boot\n\nA wren\nlost a feather\n\nThe end\nof it"),
    ],
)
def test_a_document_is_not_read_as_its_lines(inspector, tmp_path, name, text):
    path = fill(tmp_path, {name: text.replace("\n", "\r\n")}) / name
    assert inspector.documents(path) == [text]
    assert inspector.report(path)["files"][0]["format"].endswith("a document for each file")
    assert inspector.documents(path, "--text_unit", "line") == [line for line in text.split("\n") if line]


@pytest.mark.parametrize(
    "lines",
    [
        corpus(60),
        [PROSE.strip()] * 9,
        ["床前明月光，疑是地上霜。举头望明月，低头思故乡。"] * 9,
        ["Hello, you", "Bye, then"] * 9,
    ],
    ids=["uneven", "paragraphs", "poems", "commas"],
)
def test_a_corpus_with_a_document_on_each_line_stays_so(inspector, tmp_path, lines):
    assert inspector.documents(fill(tmp_path, {"a.txt": "\n".join(lines)})) == lines


@pytest.mark.parametrize("many", [0, 60])
def test_strays_are_named(inspector, tmp_path, many):
    strays = {
        "empty.txt": "",
        "blank.md": " \n",
        "photo.png": b"\x89PNG\0\0",
        "core": bytes(range(256)) + bytes(99),
        "package.json": '{"name": "site", "private": true}',
        ".notes.md": "hidden",
        "LICENSE": "Anyone may.",
        "old.txt": CHINESE.encode("gb18030"),
    }
    documents = {f"sub/{n:02}.md": f"# {n}\n\nText." for n in range(many + 1)} | {
        "test-tips.md": "Tips.",
        "README.md": "Read.",
    }
    fill(tmp_path, strays | documents | {".git/objects/a": "x", "lines.txt.gz": gzip.compress(b"One.")})
    assert "of the data's bytes would be skipped" in inspector.refusal(tmp_path)
    report = inspector.report(tmp_path, "--max_skipped", 1)
    assert set(report["skipped_files"]) == {str(tmp_path / name) for name in [*strays, ".git"]}
    assert "--encoding gb18030" in report["skipped_files"][str(tmp_path / "old.txt")]
    assert sorted(inspector.documents(tmp_path, "--max_skipped", 1)) == sorted([*documents.values(), "One."])
    assert len(report["files"]) == len(documents) + 1
    (tmp_path / "package.json").unlink()
    assert "old.txt" in inspector.refusal(tmp_path, "--strict", "--max_skipped", 1)


@pytest.mark.parametrize(("name", "is_lost"), [("a.png", False), ("a.bin", False), ("a.xls", True), ("a.py", True)])
def test_only_what_may_hold_text_counts_as_skipped(inspector, tmp_path, name, is_lost):
    fill(tmp_path, {"todo.txt": "Buy stamps.", name: b"print(1)\n" * 9 if name == "a.py" else bytes(99)})
    assert (name in inspector.run(tmp_path, code=2 * is_lost).err) == is_lost


@pytest.mark.parametrize(
    ("name", "content", "text"),
    [
        ("a.md", "---\ntags:\n  - travel\n---\nAt nine.\n\n---\n\nOr ten.", "At nine.\n\n---\n\nOr ten."),
        ("a.md", '+++\ntitle = "Ferry"\n+++\n\nAt nine.', "At nine."),
        ("a.md", "---\nA rule, and no key.\n---", "---\nA rule, and no key.\n---"),
        ("a.md", f"At nine.\n\n![][image1]\n\n[image1]: <data:image/png;base64,{'AEmS' * 300}>", "At nine."),
        ("a.md", f"At ![a boat](data:image/png;base64,{'AE+/' * 30}==)nine.", "At nine."),
        (
            "a.srt",
            "1\n00:00:01,000 --> 00:00:03,200\nLate.\n\n2\n0:00:04,0 --> 0:00:06,0\n<i>At</i>\n9",
            "Late.\nAt\n9",
        ),
        ("a.vtt", "WEBVTT\n\nNOTE by us\n\nintro\n00:01.000 --> 00:03.000 line:0\n<v Ana>Late.", "Late."),
        ("a.ass", "[Events]\nDialogue: 0,0:00:01.00,0:00:02.00,Main,,0,0,0,,{\\i1}船晚了,\\N等吧", "船晚了, 等吧"),
    ],
    ids=range(8),
)
def test_markup_is_not_prose(inspector, tmp_path, name, content, text):
    assert inspector.documents(fill(tmp_path, {name: content.replace("\n", "\r\n")}) / name) == [text]


def test_a_note_with_only_front_matter_is_no_document(inspector, tmp_path):
    fill(tmp_path, {"day.md": "---\ntags: [daily]\nmood:\n---\n", "ferry.md": "---\ncreated: 2024\n---\nAt nine."})
    assert inspector.documents(tmp_path) == ["At nine."]


@pytest.mark.parametrize(
    "spelling",
    ["Q: {}\nA: {}\n\n", "问：{}\n答：{}\n", "Question 1: {}\n\nAnswer: {}\n\nFares\n\n", "1. **Q:** {}\n**A:** {}\n"],
)
def test_questions_and_answers(inspector, tmp_path, spelling):
    pairs = [("When?", "At nine.\n\nBring a coat."), ("船票多少钱？", "两元。")]
    text = "Ferry\n" + "".join(spelling.format(*pair) for pair in pairs).removesuffix("Fares\n\n")
    path = fill(tmp_path, {"faq.txt": text}) / "faq.txt"
    assert inspector.texts(path) == [f"<user>{asked}$<assistant>[[{said}$]]" for asked, said in pairs]
    assert "Ferry" in inspector.documents(path)[0]


@pytest.mark.parametrize(
    ("header", "is_chat"),
    [
        ("03/05/24, 09:02 - Ana: ", True),
        ("[3/5/24, 9:02:11 AM] Ana Li: ", True),
        ("2024-05-03 9:02:11 小明(10001)\n", True),
        ("小明 2024-05-03 09:02:11\n", True),
        ("2024-05-03 09:02:11 INFO: ", False),
        ("2024-05-03 09:02:11 server ", False),
    ],
)
def test_a_chat_apps_text_is_refused_for_what_it_is(inspector, tmp_path, header, is_chat):
    path = fill(tmp_path, {"a.txt": f"{header}At nine.\n" * 4}) / "a.txt"
    assert ("a chat app's export" in inspector.run(path, code=2 * is_chat).err) == is_chat
    assert inspector.report(path, "--text_unit", "file")["rows"] == 1


def test_a_folder_is_refused_when_most_of_its_data_is_damaged(inspector, tmp_path):
    cut = gzip.compress(json.dumps([{"text": text} for text in corpus(9000)]).encode())[:-9]
    assert "truncated" in inspector.refusal(fill(tmp_path, {"data.json.gz": cut, "notes.md": "Notes."}))


def test_a_stage_passes_over_the_files_of_another(inspector, tmp_path):
    write_jsonl(fill(tmp_path, {"todo.md": "Notes."}) / "chats.jsonl", [{"prompt": "a", "response": "b"}] * 9)
    report = inspector.report(tmp_path, "--stage", "sft")
    assert (report["rows"], list(report["skipped_files"])) == (9, [str(tmp_path / "todo.md")])
    assert "mostly unusable" in inspector.refusal(tmp_path, "--stage", "dpo")


@pytest.mark.parametrize("spelled_out", [False, True])
def test_many_files_make_a_short_summary_and_a_short_record(command, tmp_path, spelled_out):
    folder = fill(tmp_path / "data", {f"{n}.md": text for n, text in enumerate(corpus(300))} | {"x.md": ""})
    said = mindling(
        *command(tmp_path / "run", data_path=sorted(folder.iterdir()) if spelled_out else folder, max_steps=2)
    ).err
    assert "and 297 more: Markdown, a document for each file" in said
    assert "x.md: empty" in said
    assert len(said.partition("The recipe.")[0]) < 1500
    assert "295 more files" in (tmp_path / "run/model/training_record.json").read_text()
    assert "Finished: 4 steps" in mindling("pretrain", "--out_dir", tmp_path / "run", "--resume", "--max_steps", 4).err


def test_a_bad_row_among_many_files_is_named_by_its_own_file_and_line(inspector, tmp_path):
    fill(
        tmp_path,
        {f"{n}.jsonl": '{"text": "a"}\n\n' + ('{"text": 5}' if n == 41 else '{"text": "b"}') for n in range(70)},
    )
    report = inspector.report(tmp_path)
    assert [(each["file"], each["line"]) for each in report["problems"]] == [(str(tmp_path / "41.jsonl"), 3)]
    fill(tmp_path, {"41.jsonl": '{"text": "mended"}'})
    assert "mended" in inspector.documents(tmp_path)


@pytest.mark.parametrize(
    ("train", "validation", "test"),
    [
        ("data/train-00000-of-00001.jsonl", "data/validation-00000-of-00001.jsonl", "data/test-00000-of-00001.jsonl"),
        ("wiki.train.txt", "wiki.valid.txt", "wiki.test.txt"),
        ("train/a.jsonl", "dev/a.jsonl", "test/a.jsonl"),
        ("训练集.jsonl", "验证集.jsonl", "测试集.jsonl"),
        ("unit_test_tips.jsonl", "val.jsonl", "test.jsonl"),
    ],
)
def test_splits_by_name(inspector, tmp_path, train, validation, test):
    fill(tmp_path, {name: json.dumps({"text": name}) for name in (train, validation, test)})
    for pattern in (tmp_path, tmp_path / "**/*"):
        report = inspector.report(pattern)
        found = [each["file"] for each in report["files"]], report["held_out_files"], list(report["skipped_files"])
        assert found == tuple([str(tmp_path / name)] for name in (train, validation, test))
    assert inspector.documents(tmp_path / test) == [test]


def test_a_saved_dataset_with_splits_and_a_feather_file(inspector, tmp_path):
    splits = {
        name: datasets.Dataset.from_dict({"text": [f"{name} {n}" for n in range(600)]}) for name in ("train", "test")
    }
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved", num_shards={"train": 2})
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: row | {"n": 1})  # This leaves cache files there.
    assert inspector.documents(tmp_path / "saved") == list(splits["train"]["text"])
    pyarrow.feather.write_feather(pyarrow.table({"text": ["a", "b"]}), tmp_path / "a.feather")
    assert inspector.documents(tmp_path / "a.feather") == ["a", "b"]


def test_a_path_given_twice_is_said_to_be_read_once(inspector, text_file):
    result = inspector.run(text_file, text_file.parent)
    assert (result.json()["rows"], "given twice" in result.err) == (400, True)
    assert "two weights" in inspector.refusal(text_file, text_file, "--data_weights", 1, 1)


@pytest.mark.parametrize(
    ("encoding", "line"), [("shift_jis", "今日はいい天気ですね。散歩に行きましょう。"), ("gb18030", CHINESE)]
)
def test_another_encoding_is_refused_with_a_line_as_the_suggestion_decodes_it(inspector, tmp_path, encoding, line):
    path = fill(tmp_path, {"a.txt": f"{line}\n".encode(encoding) * 3}) / "a.txt"
    message = inspector.refusal(path)
    assert line[:20] in message
    assert (
        inspector.documents(path, "--encoding", message.partition("pass --encoding ")[2].partition(".")[0])
        == [line] * 3
    )


def test_a_large_file_in_an_unknown_layout_is_no_stray(inspector, tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"question": "a", "answer": "b"}] * 2)
    write_jsonl(tmp_path / "b.jsonl", [{"x": "a", "y": "b"}] * 50)
    assert "keys found: 'x', 'y'" in inspector.refusal(tmp_path)
    assert inspector.report(tmp_path, "--columns", "prompt=x", "response=y")["rows"] == 52


def test_a_validation_split_that_holds_every_training_row_is_refused(inspector, command, tmp_path):
    folder = fill(tmp_path / "data", dict.fromkeys(["train.jsonl", "validation.jsonl"], '{"text": "a"}'))
    assert "validation split too" in inspector.refusal(folder)
    assert "validation split too" in mindling(*command(tmp_path / "run", data_path=folder), code=2).err


def test_splits_among_many_named_files_and_titles_that_are_none(inspector, tmp_path):
    names = [*(f"train-{n}.jsonl" for n in range(60)), "test.jsonl", "The Test.txt", "train/unit_test.jsonl"]
    fill(tmp_path, dict.fromkeys(names, '{"text": "a"}'))
    assert list(inspector.report(*(tmp_path / name for name in names))["skipped_files"]) == [
        str(tmp_path / "test.jsonl")
    ]


@pytest.mark.parametrize(
    ("names", "trained"),
    [
        ("train.py core_eval.py model.py", 3),
        ("ferry.md training/plan.md dev/setup.md test/checklist.md", 4),
        ("train/a.md dev/b.md test/c.md", 3),
        ("train.jsonl training-day.txt test-of-wills.txt", 3),
    ],
)
def test_notes_and_code_are_no_splits(inspector, tmp_path, names, trained):
    fill(tmp_path, {name: json.dumps({"text": name}) if "json" in name else name for name in names.split()})
    assert inspector.report(tmp_path / "**/*")["rows"] == trained
