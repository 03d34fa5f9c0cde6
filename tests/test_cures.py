"""Ordinary files are read as they are. For any other, a refusal's `--columns` has the real keys, and works."""

import ast
import json
import re
import shlex

import pytest
from support import ROOT, write_jsonl

CASES = ROOT / "tests" / "cases"
WHEN, NINE = "When does the ferry leave?", "It leaves at nine."
DOG, FREE = "May I bring a dog?", "Yes, dogs ride free."
NOTE = "The pier is shut for repairs in winter."
ANIMALS = ["otter", "pike", "heron", "newt"]


def chat(question, answer):
    return f"<user>{question}$<assistant>[[{answer}$]]"


def say(role, content, **more):
    return {"role": role, "content": content, **more}


@pytest.fixture
def file(tmp_path):
    return lambda *rows: write_jsonl(tmp_path / "rows.jsonl", rows)


@pytest.mark.parametrize("flags", [[], ["--columns", "prompt=patterns", "response=responses"]])
def test_each_wording_of_an_intent_is_a_chat(inspector, flags):
    assert inspector.texts(CASES / "intents.json", *flags) == [
        chat(WHEN, "At nine."),
        chat("What time is the boat?", "At nine."),
        chat(DOG, FREE),
        chat("Are pets allowed?", FREE),
    ]
    assert inspector.report(CASES / "intents.json")["unused_keys"] == {"tag": 4, "responses (after the first)": 2}


def test_an_intents_state_is_no_part_of_its_question_and_a_fallback_is_no_bad_row(inspector, file):
    intents = [{"patterns": [WHEN], "responses": [NINE], "context": ["times"]}, {"patterns": [], "responses": ["Eh?"]}]
    assert inspector.texts(file(*intents), "--strict") == [chat(WHEN, NINE)]


def test_lists_of_questions_and_of_answers_go_in_step(inspector, file):
    path = file({"questions": [WHEN, DOG], "answers": [NINE, FREE]}, {"questions": ["A?", "B?"], "answer": "C."})
    assert inspector.texts(path) == [chat(WHEN, NINE), chat(DOG, FREE), chat("A?", "C."), chat("B?", "C.")]


def test_pairs_in_a_text_file_are_a_table_to_whoever_asks_for_one(inspector, tmp_path):
    pairs = [line.split("\t") for line in (CASES / "tab_pairs.txt").read_text().splitlines()]
    columns = ["--columns", "prompt=1", "response=2"]
    assert inspector.texts(CASES / "tab_pairs.txt", *columns) == [chat(*pair) for pair in pairs]
    assert "--columns prompt=1 response=2" in inspector.refusal(CASES / "tab_pairs.txt", "--stage", "sft")
    assert len(inspector.documents(CASES / "tab_pairs.txt")) == 4
    (numbered := tmp_path / "numbered.txt").write_text("2|what|3\n3|who|2\n")
    assert inspector.texts(numbered, "--columns", "prompt=2", "response=3") == [chat("what", 3), chat("who", 2)]
    (prose := tmp_path / "prose.txt").write_text(f"{WHEN}\n{NINE}\n")
    assert "read as text" in inspector.refusal(prose, *columns)


def test_numbered_turns(inspector, file):
    assert inspector.texts(CASES / "numbered_turns.json", "--strict") == [
        f"<system>You are the guide of the ferry.${chat(WHEN, 'At nine.')}{chat('And back?', 'At noon.')}"
    ]
    idle = {"Inner Thoughts": "<|Inner Thoughts|>: None<eot>\n", "Tool Responses": "<|Results|>: None<eor>\n"}
    turns = {f"turn_{n}": {"Human": f"<|Human|>: {n}?<eoh>\n", **idle, "MOSS": f"{n}."} for n in (1, 10, 2)}
    assert inspector.texts(file({"chat": turns})) == ["".join(chat(f"{n}?", f"{n}.") for n in (1, 2, 10))]


def test_a_vault_is_not_refused_for_its_views(inspector):
    assert inspector.documents(CASES / "vault_with_views") == [
        "# Ferry\n\nThe ferry leaves at nine, and dogs ride free."
    ]


@pytest.mark.parametrize(
    ("case", "key"),
    [
        ("poems_long_label.json", "content"),
        ("poems_paragraphs.json", "paragraphs"),
        ("completion_only.json", "completion"),
        ("stories_all_data.json", "story"),
        ("lyrics.csv", "Lyrics"),
    ],
)
def test_the_one_key_with_sentences_is_the_text(inspector, case, key):
    found = inspector.documents(CASES / case, "--strict")
    assert len(found) > 1 and found == inspector.documents(CASES / case, "--columns", f"text={key}")
    assert f"its text is what stands under {key!r}" in "".join(inspector.report(CASES / case)["summary"])


@pytest.mark.parametrize(
    "row",
    [
        {"ask": WHEN, "said": "nine"},
        {"question": "Tell me when the ferry leaves.", "said": "nine"},
        {"before": NINE, "after": FREE},
        {"speaker": "Ana", "line": NINE},
    ],
)
def test_half_of_an_exchange_is_not_taken_for_a_text(inspector, file, row):
    assert "mostly unusable" in inspector.refusal(file(row, row))


def exam(*answers, options=None):
    return [
        {"question": f"{n}?", **(options or {"choices": ANIMALS}), "answer": each} for n, each in enumerate(answers)
    ]


@pytest.mark.parametrize(
    ("rows", "right"),
    [
        (exam(1, 2, 4), "ABD"),
        (exam(1, 2, 0), "BCA"),
        (exam("1", "4"), "AD"),
        (exam(1, 0, options={"choice1": "otter", "choice2": "pike"}), "21"),
        (exam(1, 2, options={"choice1": "otter", "choice2": "pike"}), "12"),
        (exam(1, 2, options={"opa": "otter", "opb": "pike"}), "AB"),
        (exam(9, 7, options={"choices": [7, 0, 9]}), "97"),
    ],
)
def test_the_file_shows_how_an_exams_answers_count(inspector, file, rows, right):
    assert "".join(text[-4] for text in inspector.texts(file(*rows), "--strict")) == right


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_a_question_that_has_lost_its_passage_is_a_bad_row(inspector, tmp_path, suffix):
    rows = [{"passage": passage, "question": "Who?", "answer": "Ana."} for passage in (NOTE, None, NINE)]
    write_jsonl(tmp_path / "a.jsonl", rows)
    (tmp_path / "a.csv").write_text(f"passage,question,answer\n{NOTE},Who?,Ana.\n,Who?,Ana.\n{NINE},Who?,Ana.\n")
    report = inspector.run(tmp_path / f"a.{suffix}", code=2).json()
    assert (report["examples"], report["bad_rows"]) == (2, 1) and "'passage' is empty" in report["problems"][0][
        "reason"
    ]


def test_an_exam_that_never_has_a_passage_needs_none(inspector, file):
    assert inspector.texts(file({"passage": None, "question": WHEN, "answer": NINE})) == [chat(WHEN, NINE)]


@pytest.mark.parametrize(("stage", "read"), [("dpo", "train_prefs"), (None, "train_sft")])
@pytest.mark.parametrize("is_spelled_out", [False, True])
def test_of_the_splits_for_several_stages_one_is_read(inspector, stage, read, is_spelled_out):
    folder = CASES / "splits_by_stage"
    report = inspector.report(
        *(sorted(folder.iterdir()) if is_spelled_out else [folder]), *["--stage", stage] * bool(stage)
    )
    assert [each["file"] for each in report["files"]] == [str(folder / f"{read}.jsonl")]
    assert "another stage" in report["skipped_files"][str(folder / "train_gen.jsonl")]


def test_training_files_that_differ_in_anything_else_are_all_read(inspector, tmp_path):
    for name in ("train_en", "train_zh", "train_sft"):
        write_jsonl(tmp_path / f"{name}.jsonl", [{"question": name, "answer": NINE}])
    assert inspector.report(tmp_path)["rows"] == 3


ASKED, SAID = say("user", WHEN), say("assistant", NINE)
PAIR = {"prompt": WHEN, "chosen": NINE, "rejected": FREE}
# Each is some rows, and the flags with which they are refused.
REFUSED = [
    ([{"ask": WHEN, "said": NINE}], ""),
    ([{"they asked": WHEN, "it's said": NINE, "note": "Or ten."}], "--stage sft"),
    ([{"question": WHEN, "said": NINE}], "--stage sft"),
    ([{"ask": WHEN, "said": NINE}], "--stage sft --columns prompt=ask"),
    ([{"ask": WHEN, "good": NINE, "bad": FREE}], "--stage dpo"),
    ([{"data": [WHEN, NINE]}], "--stage sft"),
    ([{"data": {"ask": WHEN, "said": NINE}}], ""),
    ([{"log": [ASKED, SAID]}], ""),
    ([{"text": NINE, "preface": NOTE}], ""),
    ([{"question": WHEN, "answer": NINE, "note": NOTE}], ""),
    ([{"ask": WHEN, "answer": NINE, "more": {"note": NOTE}}], "--columns prompt=ask"),
    ([{"question": WHEN, "answer": NINE, "note": NOTE}], "--stage pretrain --columns prompt=question"),
    ([{"question": "Fish?", "answerA": "otter", "answerB": "pike", "answer": "B"}], ""),
    ([{"question": "Fish?", "options": ANIMALS, "label": "B"}], "--stage sft"),
    ([{"ask": "Fish?", "options": "many", "answer": "B"}], "--columns prompt=ask"),
    (exam(1, 2), ""),
    (exam(1, 2, options={"choices": ["1", "2", "3"]}), ""),
    ([{"passage": each, "question": WHEN, "answer": NINE} for each in (NOTE, None)], ""),
    ([{"prompt": [WHEN, DOG], "output": NINE}], ""),
    ([{"prompt": WHEN, "output": [NINE, FREE]}], "--stage sft"),
    ([{"questions": [WHEN, DOG, "Why?"], "answers": [NINE, FREE]}], ""),
    ([{"question": WHEN, "answers": {"text": [NINE, FREE]}}], ""),
    ([{"question": WHEN, "answer": {"words": NINE, "remark": "Or ten."}}], ""),
    ([{"question": WHEN, "answers": [{"words": NINE}, {"words": FREE}]}], ""),
    ([[say("guest", WHEN), say("crew", NINE)]], ""),
    ([[ASKED, say("crew", NINE)]], ""),
    ([[{"role": "user", "words": WHEN}, {"role": "assistant", "words": NINE}]], ""),
    ([{"dialog": [WHEN, NINE], "mood": [0, 3]}], ""),
    ([[ASKED, say("assistant", f"<think>One.</think>{NINE}", reasoning="Two.")]], ""),
    ([{"ask": WHEN, "answer": NINE, "label": False}], "--columns prompt=ask"),
    ([PAIR], "--stage sft"),
    ([{"messages": [ASKED, SAID]}], "--stage pretrain"),
    ([{"question": WHEN, "answer": NINE}], "--columns prompt=qestion"),
]


@pytest.mark.parametrize(("rows", "flags"), REFUSED, ids=lambda value: json.dumps(value)[:60])
def test_every_cure_works_as_it_is_printed(inspector, file, rows, flags):
    path, stage = file(*rows, *rows), re.findall(r"--stage \w+", flags)
    message = inspector.refusal(path, *flags.split())
    word = r"""(?:\w+=[^\s,;]*|'(?:[^']|'"'"')*')"""
    cures = re.findall(rf"--columns(?: {word})+", message)
    assert cures, message
    for cure in cures:
        report = inspector.report(path, *" ".join(stage).split(), *shlex.split(cure))
        assert report["examples"] and not report["bad_rows"], cure


def test_no_refusal_of_a_row_has_a_placeholder_for_a_key():
    files = [*(ROOT / "train" / "data").rglob("*.py"), ROOT / "train" / "rollout" / "rewards.py"]
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))]
    texts = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    assert [text for text in texts if re.search(r"[=.](KEY|NAME)\b", text)] == []
