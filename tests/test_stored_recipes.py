"""Runs whose settings commit 7bf411b chose, as it stored them in the folder /project. Never write these again.

`default_run/` was given only its data, a width and --keep_checkpoints, and was killed after its checkpoint of step 39.
`unbroken.json` has the figures of the same run left alone. `fast_plan/` is a finished plan, whose ledger holds the
values of the recipes `fast` and `minimind`.
"""

import json
import shutil
from pathlib import Path

import pytest
from runs import column
from support import ROOT, contents, mindling

from mindling.train.options.settings import saved_settings


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(project := shutil.copytree(ROOT / "tests" / "format_2_7bf411b", tmp_path / "project"))
    for config in project.rglob("config.toml"):
        config.write_text(config.read_text().replace("/project", project.as_posix()))


def assert_as_unbroken(run):
    for key, expected in json.loads(Path("default_run/unbroken.json").read_text()).items():
        # Other processors round differently, and that grows with the steps. Other settings would move it far more.
        assert [value for _, value in column(run, key)][:10] == pytest.approx(expected[:10], abs=5e-3), key
        assert [value for _, value in column(run, key)] == pytest.approx(expected, abs=0.1), key


def test_a_default_run_resumes_with_its_own_settings():
    before = saved_settings(run := Path("default_run/run"))
    mindling("pretrain", "--out_dir", run, "--resume")
    assert_as_unbroken(run)
    after = saved_settings(run)
    assert {name for name in before if before[name] != after.get(name)} <= {"fit", "min_updates", "num_workers"}


def test_its_config_still_opens():
    before = saved_settings(Path("default_run/run"))
    mindling("pretrain", "--config", "default_run/run/config.toml", "--out_dir", "again", "--max_steps", 2)
    after = saved_settings(Path("again"))
    assert {name for name in before if before[name] != after.get(name)} == {"fit", "min_updates"}


def test_a_finished_plan_with_named_recipes_stays_finished():
    stages = {name: contents(Path("fast_plan/out", name)) for name in ("pretrain", "sft")}
    for _ in range(2):
        assert mindling("run", "fast_plan/plan.toml").err.count("which has finished already") == 2
    assert stages == {name: contents(Path("fast_plan/out", name)) for name in stages}


def test_another_recipe_is_still_a_change():
    plan = Path("fast_plan/plan.toml")
    plan.write_text(plan.read_text().replace('config = "minimind"', 'config = "fast"'))
    assert "[sft] has changed since it ran" in mindling("run", plan, code=2).err


def test_a_stage_goes_on_by_its_first_command_although_minimind_now_gives_a_batch_size():
    before = saved_settings(run := Path("fast_plan/out/sft"))
    mindling("sft", "--config", "minimind", "--out_dir", run, "--resume", "--epochs", 1.2)
    assert [saved_settings(run)[name] for name in ("batch_size", "beta2")] == [before["batch_size"], before["beta2"]]


@pytest.mark.parametrize("flag", ["--fit", "--min_updates"])
def test_a_flag_that_is_gone_says_what_to_do(flag):
    assert f"{flag} is gone. Leave it out" in mindling("pretrain", flag, "200", code=2).err
    Path("mine.toml").write_text(f"{flag[2:]} = 200")
    assert "which is gone. Leave it out" in mindling("pretrain", "--config", "mine.toml", code=2).err
