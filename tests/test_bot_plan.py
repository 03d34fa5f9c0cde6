"""A plan that goes from an FAQ to a measured bot: [synthesize], [sft] and [eval]."""

import json
import re

import pytest
import tomli_w
from consumers import unavailable
from runs import Process
from support import ROOT, contents, mindling, write_jsonl
from teacher_server import TeacherServer
from test_manual import program
from test_synthesize import FAQ, NOTES, write_faq
from transformers import AutoTokenizer

from mindling.judge.answers import Answer, beside_lookup, worst_of
from mindling.model.folder import load_model
from mindling.tokenizer.turns import Chat, Message
from mindling.train.answers.fixed import Taught
from mindling.train.answers.questions import Question

KEY = "sk-of-the-teacher"


def write_plan(folder, server, model, **changes):
    write_faq(folder)
    asked = {"<b>ferry</b> leave when": FAQ["When does the ferry leave?"], "Where can I park?": "In the sea."}
    write_jsonl(folder / "asked.jsonl", [{"question": key, "answer": value} for key, value in asked.items()])
    plan = {
        "synthesize": {"data_path": "faq.jsonl", "teacher": "wise", "teacher_url": server.url, "decline": ""},
        "sft": {"model": str(model), "max_steps": 2, "batch_size": 2, "max_seq_len": 128},
        "eval": {"data_path": "asked.jsonl", "max_new_tokens": 4},
    }
    (folder / "plan.toml").write_text(tomli_w.dumps(plan | changes))
    return folder / "plan.toml"


def test_the_plan_feeds_sft_reports_the_lookup_and_pays_once(tmp_path, base_model):
    with TeacherServer() as server:
        plan, out = write_plan(tmp_path, server, base_model), tmp_path / "out"
        assert "about 8 requests" in mindling("run", plan, "--dry_run").err and not server.requests
        said = Process(["run", plan], {"MINDLING_TEACHER_KEY": KEY}).wait(seconds=300).err
        assert "0 steps to run" in mindling("run", plan, "--dry_run").err

        finding = "the model answers 0% correctly, word for word. Simply looking up the training question "
        report = (out / "report.html").read_text()
        rest = "with the most similar spelling gets 50%. The training data has 1 of these very questions."
        assert finding + rest in said and finding in report
        assert "the worst answers" in report and "&lt;b&gt;ferry" in report and KEY not in said + str(contents(out))
        card = mindling("push", "--model", out / "sft", "--repo_id", "ada/bot", "--dry_run").out
        assert "model-written chats, by `wise`" in card and "found this model poor" in card and "not sample" in card
        assert "a higher max_steps under [sft], such as 8, and then running the plan again with --redo sft" in said
        assert len(json.loads((out / "eval.json").read_text())["worst"]) == 2

        write_faq(tmp_path, FAQ | {"Is there a cafe?": "On the upper deck."})
        assert "--redo synthesize" in mindling("run", plan, code=2).err
        assert "about 2 requests" in mindling("run", plan, "--redo", "synthesize", "--dry_run").err

        write_faq(tmp_path)
        with (out / "synthesize/train.jsonl").open("a") as file:
            file.write(json.dumps({"question": "Added?", "answer": "By hand."}) + "\n")
        assert "--redo sft" in mindling("run", plan, code=2).err
    assert len(server.requests) == 8


@pytest.mark.parametrize(
    ("changes", "cure"),
    [
        ({"eval": {"data_path": "missing.jsonl"}}, "missing.jsonl"),
        ({"sft": {"model": "missing/"}}, "missing"),
        ({"synthesize": {"data_path": "faq.jsonl"}}, "It needs teacher"),
    ],
)
def test_a_fault_in_any_step_is_found_before_the_first_request(tmp_path, base_model, changes, cure):
    with TeacherServer() as server:
        assert cure in mindling("run", write_plan(tmp_path, server, base_model, **changes), code=2).err
    assert not server.requests


def test_a_bot_replies_as_it_was_scored_unless_a_temperature_is_given(tmp_path, base_model):
    rows = [{"question": opening + key, "answer": value} for key, value in FAQ.items() for opening in ("", "Hi. ")]
    data, run = write_jsonl(tmp_path / "wordings.jsonl", rows), tmp_path / "run"
    mindling("sft", "--model", base_model, "--data_path", data, "--out_dir", run, "--max_steps", 2)

    def reply(*flags):
        return mindling("chat", "--model", run, "--prompt", "Where?", "--max_new_tokens", 12, *flags).out

    assert reply("--seed", 1) == reply("--seed", 2) == reply("--temperature", 0) != reply("--temperature=2", "--seed=1")
    mindling("export", "--model", run, "--format", "gguf", "--out", tmp_path / "bot.gguf")
    assert "PARAMETER temperature 0\n" in (tmp_path / "Modelfile").read_text()
    assert load_model(base_model).sampling.temperature == 0.8


def test_documents_given_to_sft_lead_to_synthesize(tmp_path, base_model):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/ferry.md").write_text(NOTES)
    (plan := tmp_path / "plan.toml").write_text(
        tomli_w.dumps({"sft": {"model": str(base_model), "data_path": "notes"}})
    )
    assert "[synthesize]" in mindling("run", plan, code=2).err


def test_a_reply_in_other_words_is_counted_apart_and_the_worst_are_varied():
    taught = Taught([Question(Chat((Message("user", key),)), [value]) for key, value in FAQ.items()])
    answers = [
        Answer("may i bring a dog?", "Yes, on a lead.", "Yes,  on a lead."),
        Answer("ticket price", "It costs 12 euros.", "The price is 12 euros."),
        Answer("car", "Behind the harbour office.", "zzz"),
        Answer("my van", "Behind the harbour office.", "qqq"),
    ]
    counts = {"model_right": 1, "model_nearest": 2, "trained_on": 1, "asked": 4}
    assert beside_lookup(answers[:2] + answers[3:] * 2, taught).items() >= counts.items()
    assert beside_lookup(answers[1:2], taught)["model_nearest"] == 0  # There is no other answer to be more like.
    assert [each.question for each in worst_of(answers, 4)] == ["car", "ticket price", "my van", "may i bring a dog?"]


@pytest.mark.slow
def test_the_manuals_lookup_and_the_benchmark_go_by_meaning(tmp_path, monkeypatch, capsys):
    try:
        AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    except OSError:
        unavailable("The encoder cannot be downloaded.")
    exec(program("bots.md"), {})
    assert capsys.readouterr().out == "Freeze it in the app.\n"

    monkeypatch.syspath_prepend(ROOT)
    from benchmarks import lookup

    asked = {
        "Are puppies allowed?": FAQ["May I bring a dog?"],
        "When does the boat leave?": FAQ["When does the ferry leave?"],
    }
    questions = write_jsonl(
        tmp_path / "asked.jsonl", [{"question": key, "answer": value} for key, value in asked.items()]
    )
    lookup.main(lookup.Options(faq=str(write_faq(tmp_path)), questions=str(questions)))
    assert re.findall(r"by (meaning|spelling).*?(\d) of 2", capsys.readouterr().out) == [
        ("meaning", "2"),
        ("spelling", "1"),
    ]
