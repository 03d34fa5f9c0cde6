"""The rules that choose a run's settings. They are pure, so these tests train nothing."""

import math
import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT

from mindling.model.config import PRESETS, ModelConfig
from mindling.train.options import STAGE_OPTIONS
from mindling.train.options.facts import DataFacts, MachineKind, Origin, TimeLimit
from mindling.train.options.settings import parse_options
from mindling.train.recipe import CPU_BUDGET, GIVEN, choose, cost_of_a_token, text_tokens

LAPTOP, CARD = 2e11, 6e13
SMOLLM2 = ModelConfig(576, 30, 3, 1536, 9, 49152, max_position_embeddings=8192)
PROPERTY = settings(max_examples=150, deadline=None, derandomize=True, database=None)
SIZES = st.floats(4, 10).map(lambda exponent: 10**exponent)
DEVICES = st.sampled_from(["cpu", "mps", "cuda"])
MINUTES = st.floats(-1, 3.5).map(lambda exponent: 10**exponent)


def chosen(*flags, size=1e6, stage="pretrain", origin=None, speed=LAPTOP, data=None, **machine):
    options = parse_options(STAGE_OPTIONS[stage], ["--data_path", "x", *map(str, flags)])
    return chosen_for(options, size, origin, speed, data, **machine)


def chosen_for(options, size, origin=None, speed=LAPTOP, data=None, **machine):
    time = options.max_minutes and TimeLimit(60 * options.max_minutes, speed)
    return choose(options, DataFacts(size, **data or {}), MachineKind(**machine), origin or Origin(), time)


def pretraining(size, device="cpu", wide=0, **flags):
    """Quicker than `chosen`, which parses a command line."""
    options = STAGE_OPTIONS["pretrain"](data_path=("x",), **flags)
    return chosen_for(options, size, data={"wide_characters": wide}, device=device)


def tuned(rows, preset, *flags, stage="sft", tokens_a_row=60, device="cuda", **data):
    data |= {"rows": rows, "tokens": tokens_a_row * rows}
    origin = Origin(PRESETS[preset])
    return chosen(*flags, stage=stage, size=200 * rows, origin=origin, data=data, device=device)


def work(recipe, size):
    return recipe.epochs * text_tokens(DataFacts(size), recipe.shape) * cost_of_a_token(recipe.shape)


def differences(first, second):
    return {name for name, value in first.settings().items() if value != second.settings()[name]}


@PROPERTY
@given(SIZES, st.floats(1, 30), DEVICES)
def test_more_text_never_gets_less_work_and_all_of_it_is_read(size, factor, device):
    less, more = pretraining(size, device), pretraining(size * factor, device)
    assert min(less.epochs, more.epochs) >= 1
    unlimited = pretraining(size * factor, device, architecture="standard")
    assert work(unlimited, size * factor) >= 0.91 * work(less, size)  # Each of the two is rounded to two digits.
    tokens_a_weight = text_tokens(DataFacts(size * factor), more.shape) / more.shape.block_weights
    limit = 12 * max(1, tokens_a_weight) if more.architecture == "normed" else math.inf
    assert more.epochs == pytest.approx(min(unlimited.epochs, limit), rel=0.05)
    assert more.shape.block_weights <= PRESETS["26m"].block_weights and more.shape.vocab_size <= 6400


@pytest.mark.parametrize("device", ["cpu", "mps", "cuda"])
def test_nothing_jumps_from_10_kb_to_10_gb(device):
    sizes = [1e4 * 1.02**step for step in range(700)]
    recipes = [pretraining(size, device) for size in sizes]
    for size, before, after in zip(sizes, recipes, recipes[1:], strict=False):
        assert work(after, 1.02 * size) < 1.8 * work(before, size)  # The first step of the shapes is the largest.
        if after.architecture == before.architecture:
            assert 0.7 < after.learning_rate / before.learning_rate < 1.4
        assert (after.optimizer, after.schedule) == ("muon", "flat")
        assert after.shape.head_size >= min(64, after.shape.hidden_size // 2)
        assert after.shape.head_size % 16 == 0 and after.shape.hidden_size % 32 == 0


@PROPERTY
@given(SIZES, MINUTES, st.floats(1, 30), DEVICES, st.sampled_from([0, 3000]))
def test_more_time_or_more_tokens_never_get_a_smaller_model(size, minutes, factor, device, wide):
    for name, limit in (("max_minutes", minutes), ("max_tokens", 1e5 * minutes), ("epochs", minutes / 50)):
        rounded = math.ceil if name == "max_tokens" else float
        less, more = (pretraining(size, device, wide, **{name: rounded(each)}) for each in (limit, limit * factor))
        assert less.shape.block_weights <= more.shape.block_weights


@PROPERTY
@given(SIZES, DEVICES, st.sampled_from([{}, {"max_steps": 300}, {"max_tokens": 10**7}, {"max_minutes": 5.0}]))
def test_a_recipe_is_complete_and_giving_it_again_repeats_it(size, device, limit):
    recipe = pretraining(size, device, **limit)
    values = recipe.settings()
    may_be_absent = {"epochs", "max_steps", "max_tokens", "max_minutes", "warmup_steps"}
    assert {name for name, value in values.items() if value is None} < may_be_absent
    assert all(recipe.reasons[name] for name in values.keys() - {"micro_batches"} if values[name])
    del values["micro_batches"], values["prompt_noise"]
    assert pretraining(size, device, **values) == recipe


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_199_and_201_mb_get_nearly_the_same_run(device):
    first, second = pretraining(199e6, device), pretraining(201e6, device)
    assert first.shape == second.shape
    assert differences(first, second) <= {"epochs", "learning_rate", "weight_decay", "embedding_decay"}
    assert (first.epochs, first.learning_rate) == pytest.approx((second.epochs, second.learning_rate), rel=0.08)


@pytest.mark.parametrize("size", [1.2e9, 1e10])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_miniminds_text_gets_its_shape_and_one_pass_with_muon(size, device):
    recipe = pretraining(size, device)
    assert (recipe.shape.hidden_size, recipe.shape.num_hidden_layers, recipe.shape.vocab_size) == (512, 8, 6400)
    assert (recipe.epochs, recipe.optimizer, recipe.max_seq_len, recipe.dropout) == (1, "muon", 512, 0)


@pytest.mark.parametrize(("size", "flags"), [(1e6, {"architecture": "standard"}), (3e6, {}), (5e6, {}), (2e7, {})])
def test_a_small_text_gets_the_budget(size, flags):
    assert work(pretraining(size, **flags), size) == pytest.approx(CPU_BUDGET, rel=0.05)


@pytest.mark.parametrize("size", [1e5, 2e9])
def test_the_minimind_recipe_is_the_standard_one_on_any_data(size):
    recipe = chosen("--config", "minimind", size=size)
    assert recipe.shape == PRESETS["26m"]
    standard = {"optimizer": "adamw", "learning_rate": 1e-3, "beta1": 0.9, "beta2": 0.95, "weight_decay": 0.1}
    standard |= {"schedule": "cosine", "warmup_fraction": 0.1, "final_lr_fraction": 0.1, "epochs": 1}
    standard |= {"batch_size": 16, "accumulation_steps": 4, "max_seq_len": 512, "embedding_lr_factor": 1}
    standard |= dict.fromkeys(["dropout", "token_splitting", "token_renaming"], 0)
    standard |= dict.fromkeys(["embedding_decay", "zero_init", "fresh_windows"], 0)
    standard |= {"architecture": "standard", "normuon": False, "packing": False}
    assert {name: recipe.settings()[name] for name in standard} == standard
    assert chosen("--config", "minimind", size=size, processes=2).micro_batches == 4


@pytest.mark.parametrize("size", [1e6, 3e8])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("learning_rate", 0.003),
        ("weight_decay", 0.1),
        ("dropout", 0.3),
        ("beta1", 0.5),
        ("warmup_fraction", 0.3),
        ("muon_momentum", 0.5),
        ("val_fraction", 0.1),
    ],
)
def test_a_flag_changes_only_its_own_setting(size, name, value):
    flagged = pretraining(size, **{name: value})
    assert differences(pretraining(size), flagged) == {name}
    assert (flagged.settings()[name], flagged.reasons[name]) == (value, GIVEN)


@pytest.mark.parametrize("flag", [{"num_attention_heads": 4}, {"intermediate_size": 100}, {"num_experts": 4}])
def test_a_flag_about_the_blocks_leaves_the_width_and_the_depth_to_the_text(flag):
    plain, flagged = pretraining(1e6).shape, pretraining(1e6, **flag).shape
    assert (flagged.hidden_size, flagged.num_hidden_layers) == (plain.hidden_size, plain.num_hidden_layers)
    assert {name: getattr(flagged, name) for name in flag} == flag


def test_another_optimizer_brings_its_own_rate_and_keeps_the_model_and_the_schedule():
    plain, adamw = pretraining(1e6), pretraining(1e6, optimizer="adamw")
    assert (adamw.shape, adamw.epochs, adamw.schedule, adamw.learning_rate) == (plain.shape, plain.epochs, "flat", 1e-3)
    assert chosen(can_use_muon=False).optimizer == "adamw"


def test_a_new_model_is_normed_unless_a_preset_names_the_shape_and_many_passes_rename_its_tokens():
    few, many = (pretraining(1e6, epochs=epochs) for epochs in (6, 7))
    assert (few.architecture, few.packing, few.shape.family) == ("normed", True, "Qwen3")
    assert (many.architecture, many.packing, many.shape.family) == ("normed", True, "Qwen3")
    assert (few.normuon, few.token_renaming) == (True, 0)
    assert not many.normuon and many.token_renaming > 0.2
    assert pretraining(1e6, epochs=7, architecture="standard").token_renaming == 0
    assert pretraining(1e6).epochs == pretraining(1e6).most_passes == 12
    assert chosen("--max_minutes", 600, size=1e6).epochs == 12
    assert [pretraining(1e5, epochs=epochs).architecture for epochs in (6, 7)] == ["normed", "standard"]
    assert pretraining(1e9, preset="26m").shape == PRESETS["26m"]
    assert chosen(size=1e9, can_use_muon=False).architecture == "standard"


def test_a_new_student_learns_as_in_pretraining_and_a_trained_one_as_in_sft():
    def way(*flags, **facts):
        recipe = chosen(*flags, stage="distill", size=1e8, **facts)
        return recipe.architecture, recipe.optimizer, recipe.schedule

    assert way() == way("--hidden_size", 128) == ("normed", "muon", "flat")
    assert way("--preset", "tiny") == way("--epochs", 20) == ("standard", "muon", "flat")
    assert way("--no_fit_to_data") == ("standard", "adamw", "cosine")
    assert way("--model", "student", origin=Origin(PRESETS["tiny"])) == ("standard", "adamw", "cosine")


def test_a_new_students_width_brings_the_depth_and_the_heads_that_it_does_in_pretraining():
    student, alone = (
        chosen("--hidden_size", 256, stage=stage, size=1e8, origin=Origin(vocab_size=6400)).shape
        for stage in ("distill", "pretrain")
    )
    assert replace(student, max_position_embeddings=alone.max_position_embeddings) == alone
    assert (student.num_hidden_layers, student.num_attention_heads, student.intermediate_size) == (4, 4, 768)
    assert chosen("--hidden_size", 256, "--preset", "26m", stage="distill").shape.intermediate_size == 1408


@pytest.mark.parametrize("page", ["training.md", "training.zh-CN.md"])
def test_the_manuals_table_of_choices_is_what_the_rules_choose(page):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    rows = re.findall(r"^\| ([\d.]+) ([kMG])B \| (\d+) × (\d+) \| ([\d,]+) \| ([\d.]+) \|", text, re.MULTILINE)
    assert len(rows) > 5
    for amount, unit, *cells in rows:
        recipe = pretraining(float(amount) * {"k": 1e3, "M": 1e6, "G": 1e9}[unit])
        found = [recipe.shape.num_hidden_layers, recipe.shape.hidden_size, recipe.shape.vocab_size, recipe.epochs]
        assert [float(cell.replace(",", "")) for cell in cells] == found


@pytest.mark.parametrize(("size", "compiles"), [(1e5, False), (1e8, True)])
def test_a_mac_compiles_a_long_run(size, compiles):
    assert pretraining(size, "mps").compile is compiles


def test_a_later_config_wins_and_a_flag_wins_over_all():
    assert chosen("--config", "minimind", "fast").optimizer == "muon"
    assert chosen("--config", "fast", "minimind").optimizer == "adamw"
    assert chosen("--config", "fast", "minimind", "--optimizer", "lion").optimizer == "lion"


@pytest.mark.parametrize(
    ("stage", "flags", "rate"),
    [
        ("pretrain", [], 1e-3),
        ("sft", [], 1e-4),
        ("sft", ["--lora_rank", 8, "--optimizer", "lion"], 3e-4),
        ("sft", ["--lora_rank", 8, "--learning_rate", 0.5], 0.5),
        ("dpo", [], 4e-6),
        ("distill", [], 1e-3),
        ("distill", ["--model", "student"], 1e-4),
    ],
)
def test_the_standard_rate_suits_the_stage_and_the_optimizer(stage, flags, rate):
    origin = None if stage == "pretrain" or (stage, flags) == ("distill", []) else Origin(PRESETS["26m"])
    assert chosen("--no_fit_to_data", *flags, stage=stage, origin=origin).learning_rate == rate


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
    assert chosen("--no_fit_to_data", *flags, size=4e9).beta2 == beta2


@pytest.mark.parametrize(
    ("flags", "size", "compiles"),
    [([], 4e9, True), ([], 4e6, False), (["--max_steps", 2000], 4e6, True), (["--max_minutes", 4], 4e9, False)],
)
def test_a_card_compiles_a_long_run(flags, size, compiles):
    assert chosen("--no_fit_to_data", *flags, size=size, device="cuda", speed=CARD).compile is compiles


@pytest.mark.parametrize(
    ("width", "minutes", "compiles"), [(256, 4, False), (256, 6, True), (512, 6, False), (512, 21, True)]
)
def test_a_wide_model_on_a_cpu_needs_longer_to_repay_compiling(width, minutes, compiles):
    assert chosen("--max_minutes", minutes, "--hidden_size", width, size=4e9).compile is compiles


@pytest.mark.parametrize(
    ("flags", "tokens", "width", "processes", "size"),
    [
        ([], 6e5, 128, 1, (1, 4)),
        (["--max_seq_len", "128"], 6e5, 128, 1, (1, 10)),
        ([], 4e8, 512, 1, (6, 16)),
        ([], 4e8, 512, 8, (8, 12)),
        (["--batch-size=16"], 6e5, 128, 1, (1, 16)),
        (["--accumulation_steps", "4"], 1e8, 512, 1, (4, 12)),
    ],
)
def test_muons_updates_grow_with_the_run_and_the_width(flags, tokens, width, processes, size):
    flags = ["--config", "fast", "--no_fit_to_data", "--hidden_size", width, *flags]
    recipe = chosen(*flags, data={"tokens": tokens}, processes=processes)
    assert (recipe.micro_batches, recipe.batch_size) == size


def test_muons_other_settings_follow_the_number_of_updates_on_the_standard_shape_too():
    short, long = (chosen("--config", "fast", "--no_fit_to_data", "--max_steps", steps) for steps in (100, 16_000))
    assert short.shape == PRESETS["26m"]
    assert short.learning_rate == pytest.approx(3 * long.learning_rate)
    assert short.muon_momentum < long.muon_momentum and short.weight_decay < long.weight_decay
    assert short.warmup_fraction > long.warmup_fraction


def test_more_passes_get_more_regularisation_and_one_pass_none():
    recipes = [chosen("--epochs", epochs) for epochs in (1, 4, 30)]
    assert 0 == recipes[0].token_splitting < recipes[1].token_splitting < recipes[2].token_splitting
    assert 0 == recipes[0].dropout == recipes[1].dropout < recipes[2].dropout


def test_the_clock_ends_a_run_with_a_time_limit_unless_more_passes_would_only_harm():
    assert chosen("--max_minutes", 1, size=1e7).epochs is None
    assert chosen("--max_minutes", 600, size=1e5).epochs == 30


def test_given_steps_keep_their_size_unless_that_would_pass_over_the_text_too_often():
    few, many = (chosen("--max_steps", steps, size=1e5) for steps in (10, 10_000))
    assert (few.batch_size, many.batch_size, many.micro_batches, many.epochs) == (16, 1, 1, None)


def test_a_downloaded_model_gets_a_gentle_rate_and_few_passes():
    recipe = chosen(size=1e5, origin=Origin(SMOLLM2, 49152), data={"tokens": 25_000})
    assert (recipe.optimizer, recipe.epochs, recipe.dropout) == ("adamw", 3, 0)
    assert recipe.learning_rate < 1e-4


def test_going_on_keeps_the_models_recipe_and_lowers_the_rate_for_a_short_run():
    before = {"optimizer": "lion", "learning_rate": 0.004, "max_seq_len": 96, "rows_of_an_update": 6}
    origin = Origin(PRESETS["tiny"], 6400, recipe=before, trained_tokens=10**7)
    long, short = (chosen("--max_tokens", tokens, size=1e9, origin=origin) for tokens in (10**8, 10**5))
    assert (long.optimizer, long.max_seq_len, long.batch_size * long.micro_batches) == ("lion", 96, 6)
    assert (long.learning_rate, short.learning_rate) == (0.004, 0.0004)
    assert chosen(size=1e9, origin=replace(origin, passes=0.3)).epochs == 0.7


def test_tuning_suits_its_passes_and_its_rate_to_the_rows_and_the_model():
    assert tuned(50, "tiny").epochs > tuned(50, "26m").epochs > tuned(5000, "26m").epochs > 1
    assert tuned(50, "tiny").learning_rate > tuned(50, "26m").learning_rate > tuned(50, "104m").learning_rate
    assert (tuned(200_000, "26m").epochs, tuned(200_000, "26m").learning_rate) == (1, 1e-4)
    assert tuned(50, "26m", "--lora_rank", 8).learning_rate == 1e-3
    assert tuned(50, "tiny", stage="dpo").epochs < tuned(50, "tiny").epochs
    assert tuned(50, "tiny", stage="grpo").epochs == 1
    assert not differences(tuned(995_000, "tiny"), tuned(1_005_000, "tiny"))


@pytest.mark.parametrize(
    ("stage", "flags", "factor"),
    [("sft", [], 3), ("sft", ["--lora_rank", 8], 1), ("sft", ["--no_fit_to_data"], 1), ("dpo", [], 1)],
)
def test_sft_of_a_normed_model_takes_a_higher_rate(stage, flags, factor):
    standard, normed = (
        chosen(*flags, stage=stage, origin=Origin(PRESETS["26m"], is_normed=is_normed), data={"rows": 5000})
        for is_normed in (False, True)
    )
    assert normed.learning_rate == pytest.approx(factor * standard.learning_rate)
    assert differences(standard, normed) <= {"learning_rate"}


@pytest.mark.parametrize(
    ("budgets_a_pass", "is_bot", "passes"), [(0.1, 1, 3), (1, 1, 3), (2, 1, 2), (9, 1, 1), (1, 0, 1)]
)
def test_a_bot_gets_its_three_passes_beyond_the_budget(budgets_a_pass, is_bot, passes):
    tokens = budgets_a_pass * CPU_BUDGET / cost_of_a_token(PRESETS["104m"])
    assert tuned(945, "104m", tokens_a_row=tokens / 945, device="cpu", has_fixed_answers=is_bot).epochs == passes


def test_tuning_in_little_time_makes_smaller_updates():
    hurried, plain = (tuned(3000, "tiny", *flags, tokens_a_row=300) for flags in (["--max_minutes", 1], []))
    assert 4 * hurried.batch_size * hurried.micro_batches < plain.batch_size * plain.micro_batches


@pytest.mark.parametrize(
    ("flags", "facts", "fraction"),
    [
        ([], {}, 0),
        ([], {"rows": 1000}, 0.02),
        ([], {"rows": 5000, "has_fixed_answers": True}, 0),
        ([], {"rows": 5000, "has_fixed_answers": True, "answers_repeat": True}, 0.02),
        ([], {"has_split": True}, 0.02),
        (["--val_fraction", 0.02], {}, 0.02),
        (["--patience", 2], {}, 0.02),
    ],
)
def test_few_chats_are_all_taught_unless_the_user_wants_some_held_out(flags, facts, fraction):
    facts = {"rows": 50} | facts
    assert tuned(facts.pop("rows"), "tiny", *flags, **facts).val_fraction == fraction
