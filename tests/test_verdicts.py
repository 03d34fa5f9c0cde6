"""A verdict says what it checked and what it did not, and always names a next step that works."""

import re
import shutil
from dataclasses import replace
from operator import itemgetter
from types import SimpleNamespace

import pytest
import tomli_w
from runs import SHAPE
from support import corpus, mindling, tiny_model, write_jsonl
from updates import standard

from mindling.commands.run import read_plan
from mindling.exchange.model_card import model_card
from mindling.files import write_json
from mindling.model.folder import load_model, save_model
from mindling.plan.report import model_to_try
from mindling.tokenizer.bpe import Tokenizer
from mindling.train.data.batching.source import DataPosition
from mindling.train.progress import ResumeState, RunProgress
from mindling.train.report.baselines import Baselines, copied_share
from mindling.train.report.evaluation import HeldOutSize
from mindling.train.report.verdict import Evidence, Verdict, Yardsticks, read_verdict

OBJECTIVE = SimpleNamespace(ranked_by="loss", declared=(), score=itemgetter("val_loss"))


def verdict_on(after, before=(), passes=5, compressed=2.5, plan_step=None, **limits):
    state = ResumeState(DataPosition([], epochs_done=passes), 900, held_out=after, best_loss=4, seconds=180)
    recipe = replace(standard(), **{"epochs": None} | (limits or {"max_minutes": 3}))
    yardsticks = Yardsticks("text", Baselines(("bzip2", compressed)), plan_step=plan_step)
    size = HeldOutSize(99, 9999)
    return Evidence(RunProgress(recipe, state), OBJECTIVE, yardsticks, size, dict(before), after, {}).verdict()


@pytest.mark.parametrize("compressed", [2.5, 1.5])
@pytest.mark.parametrize(("last_loss", "advice"), [(4.0002, "more training"), (4.1, "more text")])
def test_a_last_loss_a_hair_above_the_best_is_not_overfitting(last_loss, compressed, advice):
    verdict = verdict_on({"val_loss": last_loss, "val_bits_per_byte": 1.9}, compressed=compressed)
    assert verdict.advice.partition(",")[0] == advice and verdict.is_poor == (compressed < 1.9)


@pytest.mark.parametrize(
    ("passes", "most_passes", "advice"), [(12, 12, "more text"), (12, 17, "more training"), (16, 30, "more text")]
)
def test_more_training_is_advised_only_below_the_recipes_limit_of_passes(passes, most_passes, advice):
    verdict = verdict_on(
        {"val_loss": 4, "val_bits_per_byte": 1.9}, passes=passes, epochs=passes, most_passes=most_passes
    )
    assert verdict.advice.partition(",")[0] == advice


@pytest.mark.parametrize(
    ("limit", "plan_step", "advice"),
    [
        ({"max_minutes": 3}, None, "a higher --max_minutes, such as 12"),
        ({"max_steps": 900}, None, "a higher --max_steps, such as 3600"),
        (
            {"max_steps": 900},
            "base",
            "max_steps under [base], such as 3600, and then running the plan again with --redo base",
        ),
        ({"max_minutes": 3}, "base", "a higher max_minutes in the plan"),
    ],
)
def test_a_model_that_has_read_little_is_told_to_read_on(limit, plan_step, advice):
    verdict = verdict_on({"val_loss": 4, "val_bits_per_byte": 1.9}, passes=0.04, plan_step=plan_step, **limit)
    assert "read only 4% of the data" in verdict.finding and "Nothing has checked whether" in verdict.finding
    assert advice in verdict.advice and ("--max" in verdict.advice) == (plan_step is None)


@pytest.mark.parametrize(
    ("loss", "chosen_loss", "is_harmful"), [(0.5, 3.02, False), (0.5, 3.4, True), (0.86, 3.04, True)]
)
def test_dpo_that_wins_its_pairs_may_still_do_harm(loss, chosen_loss, is_harmful):
    after = {"val_loss": loss, "val_reward_accuracy": 0.8, "val_reward_margin": 1, "val_chosen_loss": chosen_loss}
    verdict = verdict_on(after, before={"val_loss": 0.69, "val_chosen_loss": 3})
    assert (
        verdict.is_harmful
        == verdict.is_poor
        == ("the model that this run started from" in verdict.advice)
        == is_harmful
    )


def test_a_second_edition_is_told_from_a_poor_model(tmp_path, command):
    texts = corpus(150, longest=60)
    second = [text.title().replace(" ", ",\n") for text in texts]
    assert copied_share(texts, second) == 1 and copied_share(texts, corpus(150, seed=1, longest=60)) == 0
    data = write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in texts + second])
    mindling(*command(tmp_path / "run", data_path=data, max_steps=50, val_fraction=0.1))
    verdict = read_verdict(tmp_path / "run")
    assert not verdict.is_poor and "is in the training text too" in verdict.finding and "one copy" in verdict.advice


@pytest.mark.parametrize("is_foreign", [False, True])
def test_sft_tells_of_lengths_and_of_a_script_that_the_model_never_met(tmp_path, is_foreign):
    english = [text for text in corpus(200, longest=60) if text.isascii()]
    tokenizer = Tokenizer.train(english, 300, quiet=True)
    stages = [] if is_foreign else [{"stage": "pretrain", "max_seq_len": 32}]
    save_model(tmp_path / "base", tiny_model(tokenizer.vocab_size, max_position_embeddings=32), tokenizer, stages)

    def tune(name, answers):
        data = write_jsonl(tmp_path / f"{name}.jsonl", [{"question": "a", "answer": text} for text in answers])
        flags = ("--data_path", data, "--out_dir", tmp_path / name, "--max_steps", 1, "--batch_size", 1)
        return mindling("sft", "--model", tmp_path / "base", *flags).err, read_verdict(tmp_path / name)

    said, verdict = tune("mixed", corpus(20, longest=60))
    for words in ("pretrained on at most 32 tokens", "little or none of Chinese"):
        assert words in said.partition("step 1")[0] and words in verdict.finding
    assert "pretraining had Chinese" in verdict.advice
    assert "| Context | 32 in pretraining" in model_card(load_model(tmp_path / "mixed"), "ada/a", has_curves=False)
    assert "Warning" not in tune("plain", ["the cat", "the dog"])[0]


def test_a_distillation_resumes_when_its_teacher_has_gone(tmp_path, command, text_file):
    mindling(*command(tmp_path / "big", max_steps=2))
    teacher = tmp_path / "big/checkpoints/step-000002"
    flags = ("--data_path", text_file, "--hidden_size", 32, "--num_hidden_layers", 1, "--batch_size", 2)
    mindling("distill", "--teacher", teacher, "--out_dir", run := tmp_path / "run", "--max_steps", 2, *flags)
    shutil.rmtree(tmp_path / "big")
    mindling("distill", "--out_dir", run, "--resume", "--max_steps", 3)
    loaded = load_model(run)
    assert loaded.stages[-1]["last_step"] == 3
    assert "distilled from `big`" in model_card(loaded, "ada/a", has_curves=False)


def write_plan(folder, command, **steps):
    def data_of(stage):
        words = command("unused", stage)
        return words[words.index("--data_path") + 1]

    plan = {"max_steps": 2, "batch_size": 1, "pretrain": {"data_path": data_of("pretrain"), "max_seq_len": 64} | SHAPE}
    plan |= {stage: {"data_path": data_of("dpo" if stage == "dpo" else "sft")} | own for stage, own in steps.items()}
    (folder / "plan.toml").write_text(tomli_w.dumps(plan))
    return folder / "plan.toml"


@pytest.mark.parametrize(
    ("steps", "refusal"),
    [
        ({"sft": {"max_seq_len": 12}}, r"\[sft\]: .* within the first 12 tokens"),
        ({"sft": {}, "dpo": {"max_seq_len": 12}}, r"\[dpo\]: .* within the first 12 tokens"),
        ({"distill": {"teacher": "pretrain"}}, r"\[distill\]: .* has not learned to chat"),
    ],
)
def test_a_plan_meets_a_late_stages_refusal_before_its_first_stage(tmp_path, command, steps, refusal):
    assert re.search(refusal, mindling("run", write_plan(tmp_path, command, **steps), code=2).err)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("is_harmful", "chosen"), [(False, "dpo"), (True, "sft")])
def test_a_plan_offers_the_model_from_before_a_harmful_stage(tmp_path, is_harmful, chosen):
    plan = read_plan("plan", {"out_dir": str(tmp_path), "pretrain": {}, "sft": {}, "dpo": {}})
    for name, verdict in {"sft": Verdict(False, ""), "dpo": Verdict(is_harmful, "", is_harmful=is_harmful)}.items():
        (tmp_path / name).mkdir()
        write_json(tmp_path / name / "verdict.json", verdict._asdict())
    assert model_to_try(plan) == tmp_path / chosen
