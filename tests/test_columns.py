"""Every key is used or named, and `--columns` reads any layout."""

import itertools
import re

import pytest
from reading import pasted
from support import corpus, mindling, write_jsonl

from mindling.train.data.rows.chats import Chats
from mindling.train.data.rows.documents import Documents
from mindling.train.data.rows.examples import BadRowError
from mindling.train.data.rows.preferences import Preferences

CHAT = [{"role": "user", "content": "cat?"}, {"role": "assistant", "content": "dog."}]
EXCHANGE = "<user>cat?$<assistant>[[dog.$]]"
METADATA = {"id": "a-1", "docId": 7, "link": "x", "from_page": "https://example.org/a", "when": "2024-03-01T10:00:00Z"}


@pytest.fixture
def file(tmp_path):
    return lambda *rows: write_jsonl(tmp_path / "rows.jsonl", rows)


@pytest.mark.parametrize(
    ("row", "key", "roles", "with_it"),
    [
        ({"lead": "Cats nap.", "text": "They purr."}, "lead", "text=lead text=text", "<>[[Cats nap.\nThey purr.$]]"),
        (
            {"messages": [CHAT[0], CHAT[1] | {"scratch": "Let me see."}]},
            "messages.scratch",
            "reasoning=scratch",
            "<user>cat?$<assistant>[[<think>\nLet me see.\n</think>\n\ndog.$]]",
        ),
        (
            {"messages": CHAT, "time": "A wet day."},
            "time",
            "passage=time",
            "<user>A wet day.\ncat?$<assistant>[[dog.$]]",
        ),
        (
            {"messages": [CHAT[0] | {"file": "A log."}, CHAT[1]]},
            "messages.file",
            "input=messages.file",
            "<user>cat?\nA log.$<assistant>[[dog.$]]",
        ),
        (
            {"prompt": "cat?", "about": {"hint": "它会汪汪叫。"}, "chosen": "dog.", "rejected": "no"},
            "about.hint",
            "input=about.hint",
            "<user>cat?\n它会汪汪叫。$<assistant>[[dog.$]]",
        ),
    ],
)
def test_unused_sentences_are_refused_until_mapped_or_dismissed(inspector, file, row, key, roles, with_it):
    path = file(row | METADATA, row)
    stage = "--stage", "dpo" if "chosen" in row else "pretrain" if "text" in row else "sft"
    assert pasted(inspector.refusal(path, *stage)) == ["--columns", f"ignore={key}"]
    assert inspector.texts(path, "--strict", "--columns", *roles.split())[0] == with_it
    for dismissed in (key, "*"):
        assert inspector.texts(path, "--columns", f"ignore={dismissed}")[0] in (EXCHANGE, "<>[[They purr.$]]")


def test_labels_and_a_documents_title_are_only_named(inspector, file):
    labels = {"level": "very hard", "category": "Cats and dogs that live in a town", "meta": {"note": "We made it."}}
    report = inspector.report(file({"messages": CHAT} | labels | METADATA), "--strict")
    assert report["unused_keys"] == {"level": 1, "category": 1, "meta.note": 1}
    assert inspector.report(file({"title": "Why do cats purr?", "text": "To rest."}))["unused_keys"] == {"title": 1}


def test_numbers_are_named_but_pass_strict_and_copies_are_no_loss(inspector, file):
    row = {
        "prompt": "cat?",
        "messages": CHAT,
        "chosen": CHAT,
        "rejected": [CHAT[0], {"role": "assistant", "content": "no"}],
    }
    assert inspector.report(file(row | {"scores": [1.5, 2]}), "--strict")["unused_keys"] == {"scores": 1}


def test_a_run_names_each_key_once_even_one_that_the_first_check_misses(command, tmp_path, file, monkeypatch):
    monkeypatch.setattr("mindling.train.data.rows.checking.LARGEST_CHECK", 500)
    rows = [{"text": text, "topic": "pets"} for text in corpus(200)]
    rows[77]["footnote"] = "rare"
    said = mindling(*command(tmp_path / "run", data_path=file(*rows), val_fraction=0)).err
    assert (said.count("the key 'topic'"), said.count("the key 'footnote'")) == (1, 1)
    assert said.index("'topic'") < said.index("Run folder") < said.index("'footnote'")


def test_a_key_of_a_long_document_is_named(command, tmp_path, file, monkeypatch):
    monkeypatch.setattr("mindling.train.data.rows.checking.LARGEST_CHECK", 100)
    rows = [{"text": text} for text in corpus(40)]
    rows[20] = {"text": " ".join(corpus(60)), "preface": "rare"}
    for name in ("first", "from the cache"):
        assert (
            "'preface'"
            in mindling(
                *command(
                    tmp_path / name, data_path=file(*rows) if name == "first" else tmp_path / "rows.jsonl", max_steps=1
                )
            ).err
        )


@pytest.mark.parametrize(
    ("row", "roles", "expected"),
    [
        ({"data": ["cat?", "dog."]}, ["messages=data"], [EXCHANGE]),
        ({"asked by them": "cat?", "we said": "dog."}, ["prompt=asked by them", "response=we said"], [EXCHANGE]),
        ({"title": "cat?", "summary": "dog."}, ["prompt=title", "response=summary"], [EXCHANGE]),
        (
            {"task": {"instruction": "Echo."}, "cases": [{"input": "a", "output": "b"}, {"input": "c", "output": "d"}]},
            ["prompt=task.instruction", "input=cases.input", "response=cases.output"],
            ["<user>Echo.\na$<assistant>[[b$]]", "<user>Echo.\nc$<assistant>[[d$]]"],
        ),
    ],
)
def test_any_other_layout_is_refused_with_its_keys(inspector, file, row, roles, expected):
    message = inspector.refusal(path := file(row))
    assert f"keys found: {', '.join(map(repr, row))}" in message
    assert inspector.texts(path, *pasted(message))
    assert inspector.texts(path, "--columns", *roles) == expected


@pytest.mark.parametrize("row", [{"log": CHAT}, {"question": "cat?", "answers": {"text": ["dog.", "a dog."]}}])
def test_columns_are_suggested_where_they_are_sure(inspector, file, row):
    path = file(row, row)
    assert inspector.texts(path, *pasted(inspector.refusal(path))) == [EXCHANGE] * 2


def test_columns_override_the_table_and_leave_it_in_force_for_other_rows(inspector, file):
    rows = [{"question": "dog.", "answer": "cat?"}, {"messages": CHAT}, {"instruction": "cat?", "output": "dog."}]
    assert inspector.texts(file(*rows), "--columns", "prompt=answer", "response=question") == [EXCHANGE] * 3


def test_a_role_can_be_switched_off(inspector, file):
    path = file({"prompt": "cat?", "reasoning": "Hm.", "response": "dog."})
    assert inspector.texts(path, "--columns", "reasoning=", "--strict") == [EXCHANGE]


def test_a_mistyped_role_or_key_is_refused(inspector, file):
    path = file({"prompt": "cat?", "hint": "Barks.", "response": "dog."})
    assert "The roles are text, system" in inspector.refusal(path, "--columns", "question=hint")
    assert "names 'hnit', which none" in inspector.refusal(path, "--columns", "input=hnit")


def test_no_stage_sends_a_row_to_one_that_sends_it_on():
    formats, sent = {"pretrain": Documents(), "sft": Chats(), "dpo": Preferences()}, 0
    keys = ("text", "prompt", "output", "messages", "chosen", "rejected")
    for values in itertools.product([None, "cat", 7, ["a", "b"], CHAT], repeat=len(keys)):
        row, advice = dict(zip(keys, values, strict=True)), {}
        for stage, row_format in formats.items():
            try:
                row_format.parse(row)
            except BadRowError as error:
                advice |= {stage: found[1]} if (found := re.search(r"train/(\w+)\.py", str(error))) else {}
        assert not set(advice.values()) & set(advice), row
        sent += len(advice)
    assert sent > 10_000


@pytest.mark.parametrize("false", [False, "FALSE", 0, 0.0])
def test_answers_labelled_false_are_left_out_and_counted(inspector, file, false):
    path = file({"messages": CHAT, "label": True}, *[{"prompt": "cat?", "completion": "bad", "label": false}] * 3)
    report = inspector.report(path, "--strict")
    assert (report["rows"], report["bad_rows"], list(report["left_out_rows"].values())) == (4, 0, [3])
    assert inspector.texts(path) == [EXCHANGE]
    assert len(inspector.texts(path, "--columns", "label=")) == 4


def test_pretraining_takes_chats_beside_text_only_when_asked(inspector, tmp_path):
    paths = (
        write_jsonl(tmp_path / "a.jsonl", [{"text": "A text."}]),
        write_jsonl(tmp_path / "b.jsonl", [{"conversations": CHAT}]),
    )
    flag = pasted(inspector.refusal(*paths, "--stage", "pretrain"))
    assert flag == ["--columns", "messages=conversations"]
    for words in (flag, ["--columns", "text=conversations"]):
        assert inspector.documents(*paths, *words) == ["A text.", "cat?\ndog."]


def test_a_tree_follows_its_best_replies(inspector, file):
    replies = [{"role": "assistant", "text": text, "rank": rank} for text, rank in (("bird.", 1), ("dog.", 0))]
    path = file({"message_tree_id": "a", "prompt": {"role": "prompter", "text": "cat?", "replies": replies}})
    assert inspector.texts(path) == [EXCHANGE]


def test_a_transcript_that_is_asked_about_stays_one_turn():
    transcript = "User: cat?\nAssistant: dog."
    assert [turn.content for turn in Chats().parse({"prompt": transcript, "response": "Pets."}).messages] == [
        transcript,
        "Pets.",
    ]


@pytest.mark.parametrize(
    ("text", "snippets"),
    [
        ("A.<|endoftext|>B.<|endoftext|>\n", ["A.", "B."]),
        ("A.\n<|endoftext|>\nB.", ["A.", "B."]),
        ("<|endoftext|>A.", ["A."]),
        ("<|begin_of_text|>A.<|end_of_text|>", ["A."]),
        ("GPT-2 ends with <|endoftext|> each time.", ["GPT-2 ends with <|endoftext|> each time."]),
        ("It was <s>ten</s>", ["It was <s>ten</s>"]),
    ],
)
def test_markers_in_a_text(text, snippets):
    assert Documents().parse({"text": text}) == snippets


def test_inspect_needs_no_tokenizer_counts_duplicates_and_disarms_control_characters(file):
    path = file(*[{"text": "a\x1b[2Jb\x07\u202e", "k\x1b]0;x": "some words"}] * 3, {"text": "other"})
    result = mindling("inspect", "--data_path", path, "--show", 4)
    assert "4, of which 0 bad and 2 exact duplicates" in result.out
    assert r"a\x1b[2Jb\x07\u202e" in result.out
    assert not set("\x1b\x07\u202e") & set(result.out + result.err)


def test_inspect_samples_large_data_and_says_so_but_json_is_exact(inspector, file, tmp_path, monkeypatch):
    monkeypatch.setattr("mindling.commands.inspect_data.SAMPLE_BYTES", 10_000)
    monkeypatch.setattr("mindling.commands.inspect_data.CONVERTED_BYTES", 20_000)
    path = file(*({"text": text} for text in corpus(1000)))
    plain = ["inspect", "--tokenizer", inspector.model, "--data_path"]
    estimate = re.search(r"--no_sample reads it all\n.* about ([\d,]+) rows", mindling(*plain, path).out)
    assert int(estimate[1].replace(",", "")) == pytest.approx(1000, rel=0.25)
    assert "Rows       1,000," in mindling(*plain, path, "--no_sample").out
    assert inspector.report(path)["rows"] == 1000 > 5 * inspector.report(path, "--sample")["rows"]
    (table := tmp_path / "rows.csv").write_text("text\n" + "\n".join(corpus(1000)), encoding="utf-8")
    assert "from the beginning of the data" in mindling(*plain, table).out
    assert inspector.report(table)["rows"] == 1000


def test_a_reply_that_begins_in_its_templated_prompt_is_whole():
    row = {
        "prompt": "<|im_start|>user\ncat?<|im_end|>\n<|im_start|>assistant\n<think>\n",
        "completion": "Hm.\n</think>",
    }
    assert [turn.content for turn in Chats().parse(row).messages] == ["cat?", "<think>\nHm.\n</think>"]


@pytest.mark.parametrize(
    "other", [{"turns": 1}, {"rejected": False}, {"history": "Smokes."}, {"tools": "hammer"}, {"user": "ann"}]
)
def test_a_usual_name_with_another_meaning_is_only_named(inspector, file, other):
    path = file(other | {"input": "cat?", "output": "dog.", "context": float("nan")})
    assert (inspector.texts(path), list(inspector.report(path)["unused_keys"])) == ([EXCHANGE], list(other))


def test_a_function_response_in_a_transcript_is_not_trained():
    chat = Chats().parse(
        {"chat": "USER: a\n\nASSISTANT: b <|endoftext|>\n\nFUNCTION RESPONSE: c\n\nASSISTANT: d. </s>"}
    )
    assert [(turn.role, turn.content) for turn in chat.messages][1:] == [
        ("assistant", "b"),
        ("tool", "c"),
        ("assistant", "d."),
    ]
