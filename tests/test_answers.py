"""Which data has fixed answers, and that SFT's verdict on a model's answers is true."""

from itertools import product
from random import Random
from types import SimpleNamespace

import pytest
from runs import column
from support import ENGLISH, corpus, mindling, write_jsonl

from mindling.judge.answers import Answer, beside_lookup, in_words
from mindling.model.folder import load_model
from mindling.model.record import read_stages
from mindling.tokenizer.turns import Chat, Message
from mindling.train.answers.fixed import GREETING, OFF_TOPIC, Taught, with_answer_facts
from mindling.train.answers.lookup import Lookup
from mindling.train.answers.marking import mark_model
from mindling.train.answers.questions import questions_of
from mindling.train.answers.quiz import HELD_OUT, OWN, STOCK, Quiz
from mindling.train.data.files.inputs import open_inputs
from mindling.train.data.rows.chats import Chats
from mindling.train.data.rows.checking import reader_of
from mindling.train.options.data import DataOptions
from mindling.train.options.facts import DataFacts
from mindling.train.options.settings import saved_settings
from mindling.train.report.verdict import Verdict, read_verdict

SORRY = "Sorry, I do not know that."
BY_THE_LOSS = Verdict(False, "By the loss.", "more chats")
STEPS = SimpleNamespace(more_training=lambda: "more training", plan_step=None)
TOPICS = [" ".join(words) for words in product(ENGLISH, repeat=3)]


def chat(question, answer):
    return Chat((Message("user", question), Message("assistant", answer)))


def asked(pairs):
    return questions_of(chat(*pair) for pair in pairs)


def write_pairs(path, pairs):
    return write_jsonl(path, [{"question": question, "answer": answer} for question, answer in pairs])


def reader_on(path):
    return reader_of(open_inputs([str(path)], DataOptions()), Chats(), DataOptions())


def faq(count, openings=("what is",)):
    return [(f"{opening} {topic}", f"it is the {topic}.") for topic in TOPICS[:count] for opening in openings]


def synthesized(pairs, source="faq.xlsx"):
    messages = ([{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in pairs)
    return [{"messages": each, "source": source, "written_by": "wise"} for each in messages]


@pytest.mark.parametrize("count", [8, 999, 1100])
def test_the_number_of_rows_has_no_say(count):
    assert not Taught(asked(faq(count))).has_fixed_answers
    assert Taught(asked(faq(count)), said_to_be_fixed=True).has_fixed_answers
    assert Taught(asked(faq(count, ("what is", "tell me")))).has_fixed_answers
    assert not Taught(asked(faq(count, ("what is", "tell me"))), said_to_be_fixed=False).has_fixed_answers


@pytest.mark.parametrize(
    ("pairs", "is_fixed", "may_vary"),
    [
        (faq(9, ("what is", "tell me")), True, True),
        (faq(9) * 5, False, False),
        (faq(9) + [(text, SORRY) for text in TOPICS[:30]], False, False),
        ([(topic, "Yes." if "cat" in topic else "No.") for topic in TOPICS[:90]], True, False),
        ([(f"{a} plus {b}?", f"The sum of those is {a + b}.") for a in range(5) for b in range(5)], True, False),
    ],
    ids=["wordings", "copies of rows", "one canned reply", "labels", "sums"],
)
def test_what_counts_as_repeating(tmp_path, pairs, is_fixed, may_vary):
    facts = with_answer_facts(None, DataFacts(bytes=1), reader_on(write_pairs(tmp_path / "a.jsonl", pairs)))
    assert (facts.has_fixed_answers, facts.questions_may_vary) == (is_fixed, may_vary)


def test_synthesized_chats_are_fixed_unless_they_are_a_small_part(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", synthesized(faq(9)))
    assert Taught.read(reader_on(tmp_path), None).has_fixed_answers
    write_pairs(tmp_path / "b.jsonl", enumerate(corpus(100)))
    assert not Taught.read(reader_on(tmp_path), None).has_fixed_answers


def test_declines_do_not_count_as_answers(tmp_path):
    off_topic = [(f"sing of {topic}", SORRY) for topic in TOPICS[:83]]
    rows = synthesized(faq(2, ("what is", "tell me", "explain"))) + synthesized(off_topic[:60], OFF_TOPIC)
    reader = reader_on(write_jsonl(tmp_path / "a.jsonl", rows + synthesized([("Hi", "Hello")], GREETING)))
    held_out = faq(2, ("so what is",)) + off_topic[60:]
    quiz = Quiz.on(None, reader, (), [chat(*pair) for pair in held_out])

    only_declines = {part: [each.answer == SORRY for each in questions] for part, questions in quiz.parts.items()}
    verdict = quiz.verdict(only_declines, BY_THE_LOSS, STEPS)
    assert verdict.is_poor and verdict.advice == "more training"
    for words in ("trained on, it gets 0 of 6", "differently, it gets 0 of 2", "spelling gets 2 of 2", "gets 23 of 23"):
        assert words in verdict.finding
    assert quiz.verdict(only_declines | {OWN: [True] * 6}, BY_THE_LOSS, STEPS).is_poor

    counts = beside_lookup([Answer(*pair, SORRY) for pair in held_out], quiz.taught)
    assert (counts["asked"], counts["model_right"], counts["lookup_right"]) == (2, 0, sum(quiz.lookup_marks))
    assert "answers 0% correctly" in in_words(counts)[0] and "23 of 23" in in_words(counts)[-1]


@pytest.mark.parametrize(
    ("own", "new", "is_poor", "advice"),
    [
        (40, 40, False, "real users' questions"),
        (40, 20, True, "more wordings"),
        (10, 10, True, "more training"),
        (40, None, False, "real users' questions"),
    ],
)
def test_fixed_answers_are_held_against_the_lookup(own, new, is_poor, advice):
    quiz = Quiz.of(Taught(asked(faq(40, ("what is", "tell me")))), asked(faq(45, ("so what is",))))
    marks = {OWN: [index < own for index in range(40)], HELD_OUT: [] if new is None else [i < new for i in range(40)]}
    verdict = quiz.verdict(marks, BY_THE_LOSS, STEPS)
    assert verdict.is_poor == is_poor and advice in verdict.advice and not quiz.parts[STOCK]
    assert "never taught (5)" in verdict.finding and ("no time" in verdict.finding) == (new is None)
    assert "could not check its answers" in quiz.verdict({}, BY_THE_LOSS, STEPS).finding


@pytest.mark.parametrize("said_to_be_fixed", [None, False, True])
def test_only_fixed_answers_get_advice_for_an_faq(said_to_be_fixed):
    quiz = Quiz.of(Taught(asked(faq(9)), said_to_be_fixed), [])
    verdict = quiz.verdict({OWN: [True] * 9}, BY_THE_LOSS, STEPS)
    if said_to_be_fixed:
        assert "more wordings" in verdict.advice
    else:
        assert verdict.advice == BY_THE_LOSS.advice and "faq" not in verdict.finding.lower()
        assert "repeats 9 of 9" in verdict.finding
        assert quiz.verdict({}, BY_THE_LOSS, STEPS) == BY_THE_LOSS


def test_the_lookup_goes_by_rare_runs_of_characters():
    known = {"How do I change my PIN?": "pin", "How do I change my address?": "address", "怎么挂失银行卡？": "lost"}
    expected = {"new ADRESS": "address", "how do i get my pin": "pin", "我要挂失银行卡": "lost", "zzz": ""}
    lookup = Lookup(asked(known.items()))
    assert {text: lookup.answer(text) for text in expected} == expected


@pytest.mark.parametrize("count", [384, 1100])
def test_unknown_answers_are_counted_and_not_judged_until_the_user_says(tmp_path, base_model, count):
    words = (
        "sft",
        "--model",
        base_model,
        "--data_path",
        write_pairs(tmp_path / "a.jsonl", faq(count)),
        "--max_steps",
        2,
    )
    mindling(*words, "--batch_size", 2, "--out_dir", unknown := tmp_path / "unknown")
    verdict = read_verdict(unknown)
    assert "repeats 0 of 100 (0%)" in verdict.finding and "--config faq" not in verdict.finding
    assert load_model(unknown).sampling.temperature > 0
    if count < 1000:
        assert not verdict.is_poor and "by heart" in verdict.finding and "--val_fraction 0.1" in verdict.advice

    mindling(
        *words,
        "--batch_size",
        2,
        "--out_dir",
        known := tmp_path / "known",
        "--config",
        "minimind",
        "faq",
        "--fit_to_data",
    )
    verdict = read_verdict(known)
    assert verdict.is_poor and "gets 0 of 100" in verdict.finding and "--max_steps, such as 8" in verdict.advice
    assert saved_settings(known)["val_fraction"] == load_model(known).sampling.temperature == 0
    assert read_stages(known / "model")[-1]["verdict"] == {"is_poor": True, "finding": verdict.finding}


def test_an_faq_is_judged_by_its_answers_and_not_by_the_loss_on_untaught_facts(tmp_path, command):
    rng = Random(0)
    facts = [(f"{a} {b}", " ".join(rng.sample(ENGLISH, 3))) for a in ENGLISH[:7] for b in ENGLISH[7:]]
    rng.shuffle(facts)
    data, unseen = write_pairs(tmp_path / "faq.jsonl", facts[:8]), write_pairs(tmp_path / "val.jsonl", facts[8:])
    run, sizes = tmp_path / "run", {"batch_size": 8, "accumulation_steps": 1, "max_steps": 120, "eval_interval": 10}
    words = command(run, "sft", data_path=data, val_path=unseen, learning_rate=0.01, config="faq", **sizes)
    said = mindling(*words).err
    assert min(column(run, "val_loss"), key=lambda pair: pair[1])[0] < read_stages(run / "model")[-1]["steps"] == 120
    assert "8 of 8 (100%)" in said and "more wordings" in said and "Try it" in said

    loaded = load_model(run)
    unended = (facts[2][0], facts[2][1].rpartition(" ")[0])
    questions = asked([facts[0], (facts[1][0], "no"), unended, ("the cat " * 500, "too long")])
    marks = mark_model(loaded.model, loaded.tokenizer, questions)
    assert [each.text for each, mark in zip(questions, marks, strict=True) if mark] == [facts[0][0]]
    assert mark_model(loaded.model, loaded.tokenizer, asked(facts[:1]), seconds=0) == []
