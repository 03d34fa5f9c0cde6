"""Settings that follow the data, the length of the run and the model's width."""

import re
from dataclasses import asdict, replace

import pytest
from runs import Process, assert_same_run, column
from support import corpus, mindling, write_jsonl

from mindling.model.config import EXPERT_FLAGS, PRESETS, SHAPE_FLAGS
from mindling.train.options import STAGE_OPTIONS
from mindling.train.options.facts import DataFacts, MachineFacts
from mindling.train.options.resolve import Resumed, UpdateSize, resolve
from mindling.train.options.settings import KEPT_ON_RESUME, parse_options, read_toml, with_settings

NO_SIZE = {"batch_size": None, "accumulation_steps": None}


def resolved(*flags, stage="pretrain", tokens=1e9, width=512, processes=1, device="cpu", dtype="float32", resumed=None):
    options = parse_options(STAGE_OPTIONS[stage], ["--data_path", "x", "--no_fit_to_data", *map(str, flags)])
    machine = MachineFacts(device, processes, dtype, 2, 2, 1e11, options.max_minutes and 60 * options.max_minutes)
    shape = replace(PRESETS["26m"], hidden_size=width)
    return resolve(options, DataFacts(4 * tokens, tokens=tokens), shape, machine, resumed)


def fast(*flags, **facts):
    return resolved("--config", "fast", *flags, **facts)


@pytest.mark.parametrize(
    ("stage", "flags", "rate"),
    [
        ("pretrain", [], 1e-3),
        ("pretrain", ["--optimizer", "muon"], 1e-2),
        ("sft", [], 1e-4),
        ("sft", ["--lora_rank", 8, "--optimizer", "lion"], 3e-4),
        ("sft", ["--lora_rank", 8, "--learning_rate", 0.5], 0.5),
        ("dpo", [], 2e-5),
        ("distill", [], 1e-3),
        ("distill", ["--model", "student"], 1e-4),
    ],
)
def test_the_rate_is_the_given_one_or_else_suits_the_stage_and_the_optimizer(stage, flags, rate):
    assert resolved(*flags, stage=stage).options.learning_rate == rate


@pytest.mark.parametrize(
    ("flags", "beta2"),
    [
        ([], 0.95),
        (["--accumulation_steps", 32], 0.95),
        (["--batch_size", 1, "--accumulation_steps", 64], 0.95),
        (["--accumulation_steps", 2], 0.9747),
        (["--batch_size", 1, "--accumulation_steps", 1, "--max_seq_len", 64], 0.999),
        (["--batch_size", 1, "--accumulation_steps", 1, "--optimizer", "lion"], 0.95),
        (["--batch_size", 1, "--accumulation_steps", 1, "--beta2", 0], 0.0),
    ],
)
def test_small_adamw_updates_get_a_higher_beta2(flags, beta2):
    assert resolved(*flags).options.beta2 == beta2


@pytest.mark.parametrize(
    ("flags", "tokens", "compiles"),
    [([], 1e9, True), ([], 1e6, False), (["--max_steps", 2000], 1e6, True), (["--max_minutes", 4], 1e9, False)],
)
def test_a_card_compiles_a_long_run(flags, tokens, compiles):
    assert resolved(*flags, tokens=tokens, device="cuda").options.compile is compiles


@pytest.mark.parametrize(
    ("width", "minutes", "compiles"), [(256, 4, False), (256, 6, True), (512, 6, False), (512, 21, True)]
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_wide_model_on_a_cpu_needs_longer_to_repay_compiling(width, minutes, compiles, dtype):
    assert resolved("--max_minutes", minutes, width=width, dtype=dtype).options.compile is compiles


def test_resolving_says_nothing_itself_and_returns_its_notes(capsys):
    (note,) = resolved(tokens=1e6).notes
    assert "shrinks its updates to 10 full-length rows" in note
    assert not capsys.readouterr().err


def test_a_resumed_run_keeps_its_micro_batches_on_more_processes():
    options, micro_batches, _ = resolved(processes=2, resumed=Resumed(UpdateSize(3, 5), 5, compile=False))
    assert (micro_batches, options.accumulation_steps, options.batch_size, options.compile) == (3, 2, 5, False)


def test_a_new_flag_cannot_change_on_resume_unless_it_is_allowed_to():
    """Each of these goes into a checkpoint's identity. If a new flag is harmless, add it to MAY_CHANGE_ON_RESUME."""
    examples = {"seed", "max_seq_len", "batch_size", "text_key", "columns", "data_weights", "fresh_windows"}
    examples |= {"prompt_noise"}
    state = {"optimizer", "lora_rank", "lora_alpha", "lora_targets", "rope_scaling_factor", "preset"}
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


@pytest.mark.parametrize(
    ("flags", "tokens", "width", "processes", "size"),
    [
        ([], 6e5, 128, 1, (1, 4)),
        (["--max_seq_len", "128"], 6e5, 128, 1, (1, 10)),
        ([], 6e5, 512, 1, (1, 7)),
        ([], 4e8, 512, 1, (6, 16)),
        ([], 4e8, 512, 8, (8, 12)),
        (["--batch-size=16"], 6e5, 128, 1, (1, 16)),
        (["--accumulation_steps", "4"], 1e8, 512, 1, (4, 12)),
    ],
)
def test_the_fast_recipes_updates_grow_with_the_run_and_the_width(flags, tokens, width, processes, size):
    options, micro_batches, _ = fast(*flags, "--min_updates", 0, tokens=tokens, width=width, processes=processes)
    assert (micro_batches, options.batch_size) == size


def test_its_other_settings_follow_the_updates_unless_a_flag_names_them():
    short, long = (asdict(fast("--max_steps", n, width=width).options) for n, width in ((200, 128), (16_000, 512)))
    expected = {
        "learning_rate": (0.012, 0.004),
        "muon_momentum": (0.85, 0.95),
        "weight_decay": (0.01, 0.05),
        "embedding_lr_factor": (2, 0.75),
        "warmup_fraction": (0.02, 0.02),
    }
    assert {name: (short[name], long[name]) for name in expected} == expected
    assert fast("--max_steps", 100).options.warmup_fraction == 0.128
    named = asdict(fast("--max_steps", 200, "--muon_momentum", 0.95, "--learning_rate", 1, width=128).options)
    assert named == short | {"muon_momentum": 0.95, "learning_rate": 1}


@pytest.mark.parametrize("stage", ["pretrain", "sft", "dpo"])
def test_the_fast_recipe_serves_every_stage_and_its_config_repeats_the_run(tmp_path, command, stage):
    mindling(*command(tmp_path / "a", stage, config="fast", epochs=0.2, **NO_SIZE))
    losses, saved = [loss for _, loss in column(tmp_path / "a", "val_loss")], read_toml(tmp_path / "a/config.toml")
    assert losses[-1] < losses[0]
    assert (saved["optimizer"], saved["fit"], saved["muon_momentum"]) == ("muon", [], 0.85)
    mindling(stage, "--config", tmp_path / "a/config.toml", "--out_dir", tmp_path / "b")
    assert_same_run(tmp_path / "a", tmp_path / "b")


def test_a_time_limit_gives_the_fast_recipe_a_length(tmp_path, command):
    mindling(*command(tmp_path, config="fast", max_minutes=0.001, **NO_SIZE))
    assert read_toml(tmp_path / "config.toml")["accumulation_steps"] == 1


def test_a_fitted_run_resumes_with_its_first_command_and_refuses_another_batch_size(tmp_path, command):
    whole, broken = (command(tmp_path / n, config="fast", epochs=0.2, save_interval=5, batch_size=16) for n in "ab")
    mindling(*whole)
    Process(broken, kill_at=8).wait(code=-9)
    assert "--batch_size was 1, and is now 8" in mindling(*broken, "--resume", "--batch_size", 8, code=2).err
    mindling(*broken, "--resume")
    assert_same_run(tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize("stage", ["pretrain", "sft", "dpo"])
def test_with_no_size_given_a_small_file_gets_small_updates(tmp_path, command, stage):
    mindling(*command(tmp_path / "fitted", stage, epochs=0.3, **NO_SIZE))
    mindling(*command(tmp_path / "given", stage, epochs=0.3, **NO_SIZE | {"batch_size": 16}))
    fitted, given = (column(tmp_path / name, "loss")[-1][0] for name in ("fitted", "given"))
    assert fitted > 20 > 5 > given


@pytest.mark.parametrize("recipe", [None, "fast"])
def test_the_default_batch_size_is_a_change_too_once_it_is_typed(tmp_path, command, recipe):
    words = command(tmp_path, config=recipe, epochs=0.02, **NO_SIZE)
    mindling(*words)
    assert "--batch_size was 1, and is now 16" in mindling(*words, "--resume", "--batch_size", 16, code=2).err
    mindling(*words, "--resume", "--epochs", 0.03)


def test_the_advice_on_too_few_updates_can_be_followed(tmp_path, command):
    rows = [{"prompt": text, "completion": "the cat"} for text in corpus(20, longest=4)]
    words = command(tmp_path / "run", "sft", data_path=write_jsonl(tmp_path / "d.jsonl", rows), lora_rank=2, **NO_SIZE)
    assert "with a higher --epochs" in mindling(*words, "--epochs", 1).err
    mindling(*words, "--resume", "--epochs", 2)
    assert column(tmp_path / "run", "epoch")[-1][1] == 2
