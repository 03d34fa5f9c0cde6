"""Settings as they are given, and whole runs with those that are left open. test_recipe.py has the rules."""

import re
from dataclasses import asdict

import pytest
from runs import assert_same_run, column
from support import mindling, write_jsonl

from mindling.model.config import EXPERT_FLAGS, SHAPE_FLAGS
from mindling.train.options import STAGE_OPTIONS
from mindling.train.options.settings import KEPT_ON_RESUME, parse_options, read_toml, with_settings

NO_SIZE = {"batch_size": None, "accumulation_steps": None}


def test_a_new_flag_cannot_change_on_resume_unless_it_is_allowed_to():
    """Each of these goes into a checkpoint's identity. If a new flag is harmless, add it to MAY_CHANGE_ON_RESUME."""
    examples = {"seed", "max_seq_len", "batch_size", "text_key", "columns", "data_weights", "fresh_windows"}
    examples |= {"packing", "prompt_noise"}
    state = {"optimizer", "lora_rank", "lora_alpha", "lora_targets", "rope_scaling_factor", "preset", "architecture"}
    assert {*examples, *state, *SHAPE_FLAGS, *EXPERT_FLAGS} == KEPT_ON_RESUME


@pytest.mark.parametrize("stage", STAGE_OPTIONS)
def test_help_has_every_flag_with_the_main_ones_first(stage):
    kind = STAGE_OPTIONS[stage]
    listed = re.findall(r"^\W{1,2} ?--(\w+)", mindling(stage, "--help").out, flags=re.MULTILINE)
    assert tuple(listed[: len(kind.main_flags)]) == kind.main_flags
    assert sorted(listed) == sorted(asdict(kind()))


def test_merging_parsed_options_again_changes_nothing():
    options = parse_options(STAGE_OPTIONS["sft"], ["--config", "fast", "--batch_size", "16"])
    assert (with_settings(options), with_settings(options).given) == (options, options.given)


@pytest.mark.parametrize("stage", ["pretrain", "sft", "dpo"])
def test_the_fast_recipe_serves_every_stage_and_its_config_repeats_the_run(tmp_path, command, stage):
    mindling(*command(tmp_path / "a", stage, config="fast", epochs=0.2, val_fraction=0.05, **NO_SIZE))
    losses, saved = [loss for _, loss in column(tmp_path / "a", "val_loss")], read_toml(tmp_path / "a/config.toml")
    assert losses[-1] < losses[0]
    assert (saved["optimizer"], saved["schedule"]) == ("muon", "flat")
    mindling(stage, "--config", tmp_path / "a/config.toml", "--out_dir", tmp_path / "b")
    assert_same_run(tmp_path / "a", tmp_path / "b")


def test_a_time_limit_gives_the_fast_recipe_a_length(tmp_path, command):
    mindling(*command(tmp_path, config="fast", max_minutes=0.001, **NO_SIZE))
    assert read_toml(tmp_path / "config.toml")["accumulation_steps"] == 1


@pytest.mark.parametrize("stage", ["pretrain", "sft", "dpo"])
def test_with_no_size_given_a_small_file_gets_small_updates(tmp_path, command, stage):
    mindling(*command(tmp_path / "fitted", stage, epochs=0.3, **NO_SIZE))
    mindling(*command(tmp_path / "given", stage, epochs=0.3, **NO_SIZE | {"batch_size": 16}))
    fitted, given = (column(tmp_path / name, "loss")[-1][0] for name in ("fitted", "given"))
    assert fitted > 2 * given


@pytest.mark.parametrize("recipe", [None, "fast"])
def test_the_default_batch_size_is_a_change_too_once_it_is_typed(tmp_path, command, recipe):
    words = command(tmp_path, config=recipe, epochs=0.02, **NO_SIZE)
    mindling(*words)
    assert ", and is now 16" in mindling(*words, "--resume", "--batch_size", 16, code=2).err
    mindling(*words, "--resume", "--epochs", 0.03)


def test_the_advice_on_too_few_updates_can_be_followed(tmp_path, command):
    rows = [{"prompt": f"the dog {number}", "completion": "the cat"} for number in range(20)]
    words = command(tmp_path / "run", "sft", data_path=write_jsonl(tmp_path / "d.jsonl", rows), lora_rank=2, **NO_SIZE)
    assert "with a higher --epochs" in mindling(*words, "--epochs", 1).err
    mindling(*words, "--resume", "--epochs", 2)
    assert column(tmp_path / "run", "epoch")[-1][1] == 2
