"""Python and the command line give the same run."""

from dataclasses import replace

import pytest
from runs import SHAPE, assert_same_run, column, flags
from support import mindling

from mindling.train.dpo import dpo
from mindling.train.options import DPOOptions, PretrainOptions
from mindling.train.options.settings import parse_options, saved_settings
from mindling.train.pretrain import pretrain


@pytest.fixture
def small(text_file, base_model):
    return {"data_path": text_file, "tokenizer": base_model, "max_seq_len": 48, "num_threads": 1, **SHAPE}


# beta1 and batch_size are given at their default values, which must still win over the recipe.
@pytest.mark.parametrize("chosen", [{}, {"beta1": 0.9, "batch_size": 16}])
def test_a_recipe_gives_the_same_run(tmp_path, small, chosen):
    values = small | {"config": "fast", "epochs": 0.1} | chosen
    mindling("pretrain", *flags(out_dir=tmp_path / "command", **values))
    run = pretrain(PretrainOptions(out_dir=str(tmp_path / "python"), **values))
    assert_same_run(run, tmp_path / "command")
    saved = saved_settings(run)
    assert saved == saved_settings(tmp_path / "command")
    assert (saved["optimizer"], saved["beta1"]) == ("muon", chosen.get("beta1", 0.8))


def test_a_copy_of_the_options_keeps_its_recipe(tmp_path, text_file, base_model):
    options = PretrainOptions(data_path=(str(text_file),), tokenizer=str(base_model), config="fast", **SHAPE)
    assert saved_settings(pretrain(replace(options, out_dir=tmp_path, max_steps=1)))["optimizer"] == "muon"


def test_parsed_options_are_used_as_they_are(tmp_path, small):
    words = flags(out_dir=tmp_path, config="fast", optimizer="adamw", max_steps=1, **small)
    saved = saved_settings(pretrain(parse_options(PretrainOptions, words)))
    assert (saved["optimizer"], saved["schedule"]) == ("adamw", "flat")


def test_a_resumed_run_has_its_own_settings(tmp_path, command):
    mindling(*command(tmp_path, max_steps=2, seed=7))
    pretrain(PretrainOptions(out_dir=tmp_path, resume=True, max_steps=3))
    assert column(tmp_path, "loss")[-1][0] == 3 and saved_settings(tmp_path)["seed"] == 7


def test_the_built_in_sample_has_its_recipe(tmp_path, base_model):
    run = dpo(DPOOptions(model=str(base_model), out_dir=tmp_path, max_steps=1, val_fraction=0))
    assert saved_settings(run)["learning_rate"] == 1e-4
