"""A project as commit e1dcdfc stored it, in the folder /project. Every later version must go on with it.

`format_2_e1dcdfc/` holds an fp16 pretraining run on a folder and a LoRA run on top of it, both killed after their
checkpoint of step 5, and a plan that was killed at step 4 of its second stage. Each `NAME-unbroken.json` has the
figures of the same run left alone. Never write these again.
"""

import json
import shutil
from pathlib import Path

import gguf
import pytest
from runs import Process, column, rows
from support import ROOT, contents, mindling


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(project := shutil.copytree(ROOT / "tests" / "format_2_e1dcdfc", tmp_path / "project"))
    for config in project.rglob("config.toml"):
        config.write_text(config.read_text().replace("/project", project.as_posix()))


def assert_went_on_as_if_unbroken(run, name, from_step):
    assert [(row["event"], row["step"]) for row in rows(Path(run), "event")][-1] == ("resume", from_step)
    for key, expected in json.loads(Path(f"{name}-unbroken.json").read_text()).items():
        # Other processors round differently. Losing the optimizer's state moves the loss by far more than this.
        assert [value for _, value in column(Path(run), key)] == pytest.approx(expected, abs=2e-3), key


def test_a_stored_run_resumes():
    mindling("sft", "--out_dir", "sft", "--resume")
    assert_went_on_as_if_unbroken("sft", "sft", from_step=5)


def test_a_stored_run_on_lines_of_text_goes_on_in_a_new_order():
    assert "小猫.txt. The run keeps its weights" in mindling("pretrain", "--out_dir", "pretrain", "--resume").err
    unbroken, losses = json.loads(Path("pretrain-unbroken.json").read_text())["loss"], column(Path("pretrain"), "loss")
    assert [loss for _, loss in losses[:5]] == unbroken[:5]
    assert [loss for _, loss in losses[5:]] == pytest.approx(unbroken[5:], abs=0.3)


@pytest.mark.parametrize("cold_steps", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_stored_plan_keeps_its_finished_step_and_does_the_rest(cold_steps):
    pretrained = contents(Path("out/pretrain"))
    Path("random.py").write_text("raise SystemExit('A file beside the plan must not be imported.')")
    Process(["run", Path("plan.toml").absolute()], cold_steps=cold_steps).wait(seconds=600)
    assert contents(Path("out/pretrain")) == pretrained
    assert_went_on_as_if_unbroken("out/sft", "plan", from_step=4)
    assert gguf.GGUFReader("out/model.gguf").get_field("tokenizer.chat_template")
