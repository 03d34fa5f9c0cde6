"""What a run chooses for small data, and the levers that keep a model from reciting it."""

import shutil
from dataclasses import asdict
from itertools import pairwise

import numpy as np
import pytest
import torch
from runs import SHAPE, Process, assert_same_run, column, events, run_ranks, weights
from support import corpus, mindling, tiny_model, write_jsonl

from mindling.model import gpt
from mindling.model.config import PRESETS
from mindling.train.augment import split_tokens
from mindling.train.data.rows.documents import Documents
from mindling.train.options import STAGE_OPTIONS
from mindling.train.options.facts import DataFacts, MachineFacts, tokens_per_second
from mindling.train.options.fitting import fit_to_data
from mindling.train.options.resolve import resolve
from mindling.train.options.settings import parse_options, saved_settings
from mindling.train.run.data import RunData

LAPTOP, CARD = 2e11, 6e13
LEVERS = {"dropout": 0.2, "token_splitting": 0.3, "fresh_windows": True, "embedding_decay": 0.1}
OPEN = dict.fromkeys(["fit_to_data", "max_seq_len", "batch_size", "accumulation_steps"])


def fitted(*flags, size=1e6, speed=LAPTOP, stage="pretrain", shape=None, rows=1, has_split=False, can_use_muon=True):
    options = parse_options(STAGE_OPTIONS[stage], ["--data_path", "x", *map(str, flags)])
    seconds = options.max_minutes and 60 * options.max_minutes
    machine = MachineFacts("cpu", 1, "float32", 2, 2, speed, seconds, can_use_muon)
    data = DataFacts(size, rows, size / 3 if shape else None, has_split)
    return fit_to_data(options, data, shape or options.shape(), machine)


def changes(result, *flags, stage="pretrain"):
    before = asdict(parse_options(STAGE_OPTIONS[stage], ["--data_path", "x", *map(str, flags)]))
    return {name for name, value in asdict(result.options).items() if value != before[name]} - {"fit_to_data"}


@pytest.mark.parametrize(
    ("flags", "facts"),
    [
        ([], {"size": 2e8}),
        (["--max_steps", 10], {"size": 2e8}),
        (["--max_minutes", 60], {"size": 2e9, "speed": CARD}),
        (["--config", "minimind"], {"size": 1e5}),
    ],
)
def test_enough_text_or_the_minimind_recipe_leaves_the_standard_as_it_is(flags, facts):
    result = fitted(*flags, **facts)
    assert (changes(result, *flags), result.notes, result.seconds_at_most) == (set(), [], None)
    assert (result.options.shape(), result.options.optimizer) == (PRESETS["26m"], "adamw")


@pytest.mark.parametrize(
    ("minutes_a_pass", "reworded_share", "passes"), [(1, 1, 3), (8, 1, 3), (20, 1, 2), (90, 1, 1), (8, 0, 1)]
)
def test_a_bot_gets_its_three_passes_on_a_slow_machine_too(minutes_a_pass, reworded_share, passes):
    options, shape = parse_options(STAGE_OPTIONS["sft"], ["--data_path", "x"]), PRESETS["104m"]
    machine = MachineFacts("cpu", 1, "float32", 2, 2, LAPTOP, None)
    tokens = 60 * minutes_a_pass * tokens_per_second(shape, machine)
    result = fit_to_data(options, DataFacts(1e5, 945, tokens, True, reworded_share=reworded_share), shape, machine)
    assert result.options.epochs == passes
    assert passes == 1 or 60 * minutes_a_pass * passes < result.seconds_at_most < 3600


def test_the_model_and_its_vocabulary_grow_with_the_data_and_with_the_machine():
    shapes = [fitted(size=size, speed=CARD).options.shape() for size in np.geomspace(1e3, 1.9e8, 40)]
    assert all(a.block_weights <= b.block_weights and a.vocab_size <= b.vocab_size for a, b in pairwise(shapes))
    assert (shapes[0].hidden_size, shapes[-1].hidden_size) == (96, 512)
    assert all(shape.head_size % 16 == 0 and shape.head_size <= 96 for shape in shapes)
    assert fitted(size=2e7).options.hidden_size < fitted(size=2e7, speed=CARD).options.hidden_size
    assert fitted("--max_minutes", 5, size=2e9).options.hidden_size < 512


def test_more_passes_get_more_regularisation_and_one_pass_none():
    options = [fitted("--epochs", epochs).options for epochs in (1, 4, 30)]
    assert 0 == options[0].token_splitting < options[1].token_splitting < options[2].token_splitting
    assert 0 == options[0].dropout == options[1].dropout < options[2].dropout


def test_only_a_run_with_no_limit_gets_a_deadline_and_a_long_limit_is_not_used_up():
    assert fitted().seconds_at_most < 15 * 60
    assert "More time would buy more passes and a wider model" in fitted(size=5e6).notes[-1]
    assert fitted("--epochs", 100).seconds_at_most is fitted("--max_minutes", 60).seconds_at_most is None
    assert fitted("--max_minutes", 600, size=1e5).options.epochs == 30
    assert fitted("--max_minutes", 1, size=1e7).options.epochs is None


def test_given_steps_keep_their_size_unless_that_would_pass_over_the_text_too_often():
    few, many = (fitted("--max_steps", steps, size=1e5).options for steps in (10, 1000))
    assert (few.batch_size, many.batch_size, many.epochs) == (16, 1, None)
    with_time = fitted("--max_steps", 1000, "--max_minutes", 1000, size=1e5).options
    assert with_time.batch_size == 1 and not {"batch_size", "accumulation_steps"} & set(with_time.fit)


def test_a_cautious_rate_gets_no_more_decay_than_the_usual_one_could_bear():
    def decay(rate):
        options, machine = fitted("--learning_rate", rate).options, MachineFacts("cpu", 1, "float32", 2, 2, LAPTOP)
        return resolve(options, DataFacts(1e6, tokens=4e5), options.shape(), machine).options.weight_decay

    assert decay(1e-5) == decay(1e-4) < 3 * decay(1e-3)


@pytest.mark.parametrize(
    "given",
    [
        {"dropout": 0.0, "token_splitting": 0.0, "max_seq_len": 512, "weight_decay": 0.1, "batch_size": 16},
        {"optimizer": "adamw", "vocab_size": 6400, "hidden_size": 208, "epochs": 1.0},
        {"num_hidden_layers": 5, "schedule": "cosine", "max_steps": 7, "min_updates": 9},
    ],
)
def test_a_flag_wins_even_at_its_default_value(given):
    options = fitted(*(word for name, value in given.items() for word in (f"--{name}", value))).options
    assert {name: getattr(options, name) for name in given} == given
    assert not given.keys() & set(options.fit)


def test_a_preset_keeps_its_shape_and_a_rate_alone_stays_adamws():
    shape = fitted("--preset", "tiny").options.shape()
    assert (shape.block_weights, shape.vocab_size < 6400) == (PRESETS["tiny"].block_weights, True)
    assert fitted().options.optimizer == "muon"
    assert fitted("--learning_rate", 1e-3).options.optimizer == fitted(can_use_muon=False).options.optimizer == "adamw"


def test_tuning_suits_its_passes_and_its_rate_to_the_rows_and_the_model():
    def tuned(rows, preset, *flags, stage="sft"):
        return fitted(*flags, stage=stage, rows=rows, size=200 * rows, shape=PRESETS[preset], speed=CARD).options

    assert tuned(50, "tiny").epochs > tuned(50, "26m").epochs > tuned(5000, "26m").epochs > 1
    assert tuned(50, "tiny").learning_rate > tuned(50, "26m").learning_rate > tuned(50, "104m").learning_rate
    assert (tuned(200_000, "26m").epochs, tuned(200_000, "26m").learning_rate) == (1, 1e-4)
    assert tuned(50, "26m", "--lora_rank", 8).learning_rate == 1e-3
    assert tuned(50, "tiny", stage="dpo").epochs < tuned(50, "tiny").epochs
    assert tuned(50, "tiny", stage="grpo").epochs is None


def test_tuning_in_little_time_makes_smaller_updates():
    def rows_an_update(*flags):
        options = fitted(*flags, stage="sft", rows=3000, size=3e6, shape=PRESETS["tiny"]).options
        machine = MachineFacts("cpu", 1, "float32", 2, 2, LAPTOP, options.max_minutes and 60 * options.max_minutes)
        options = resolve(options, DataFacts(3e6, tokens=1e6), PRESETS["tiny"], machine).options
        return options.batch_size * options.accumulation_steps

    assert 4 * rows_an_update("--max_minutes", 1) < rows_an_update()


@pytest.mark.parametrize(
    ("flags", "facts", "fraction"),
    [
        ([], {}, 0),
        ([], {"rows": 1000}, 0.02),
        ([], {"has_split": True}, 0.02),
        (["--val_fraction", 0.02], {}, 0.02),
        (["--patience", 2], {}, 0.02),
    ],
)
def test_few_chats_are_all_taught_unless_the_user_wants_some_held_out(flags, facts, fraction):
    facts = {"rows": 50, "size": 1e4} | facts
    assert fitted(*flags, stage="sft", shape=PRESETS["tiny"], **facts).options.val_fraction == fraction


def test_a_fitted_run_says_what_it_chose_and_keeps_it_when_resumed_or_repeated(tmp_path, command):
    data = write_jsonl(tmp_path / "text.jsonl", [{"text": text} for text in corpus(30, longest=6)])
    left_open = OPEN | dict.fromkeys([*SHAPE, "tokenizer"]) | {"data_path": data, "epochs": 12, "save_interval": 2}
    said = mindling(*command(whole := tmp_path / "whole", dtype="float32", **left_open)).err
    saved = saved_settings(whole)
    assert "2 layers of width 96" in said.partition("step 1,")[0]
    assert (saved["optimizer"], saved["fit_to_data"], saved["dropout"] > 0) == ("muon", False, True)
    assert "dropout" not in (whole / "model" / "config.json").read_text()

    resumed = shutil.copytree(whole, tmp_path / "resumed")
    for later in (resumed / "model", max((resumed / "checkpoints").glob("step-*"))):
        shutil.rmtree(later)
    assert "left open" not in mindling(*command(resumed, **left_open), "--resume").err
    mindling("pretrain", "--config", whole / "config.toml", "--out_dir", tmp_path / "repeated")
    other = parse_options(STAGE_OPTIONS["pretrain"], ["--config", str(whole / "config.toml"), "--preset", "26m"])
    assert other.shape().hidden_size == 512
    assert_same_run(whole, resumed)
    assert_same_run(whole, tmp_path / "repeated")


@pytest.mark.parametrize("books", [1, 2, 400])
def test_the_amount_of_text_is_known_however_long_its_rows_are(tmp_path, books):
    text = "河水 flows. " * (160_000 // books)
    data = write_jsonl(tmp_path / "books.jsonl", [{"text": text}] * books)
    facts = RunData.read(STAGE_OPTIONS["pretrain"](data_path=(str(data),)), Documents()).facts(None, 512)
    assert (facts.bytes, facts.wide_characters) == (pytest.approx(books * len(text.encode()), rel=0.01), 2)


def test_split_tokens_spell_the_same_text(tokenizer):
    text = " ".join(corpus(30))
    ids, random = np.array(tokenizer.encode(text), dtype=np.int32), np.random.default_rng(0)
    some, every = (split_tokens(ids, tokenizer.halves, chance, random) for chance in (0.2, 1))
    assert tokenizer.decode(some.tolist()) == tokenizer.decode(every.tolist()) == text
    assert len(ids) < len(some) < len(every) == len(text.encode())


def test_fresh_windows_cut_elsewhere_and_still_predict_every_token_once(tokenizer):
    text, cuts = " ".join(corpus(30)), set()
    for seed in range(3):
        windows = [
            row.ids for (row,) in Documents().encode([[text]], tokenizer, 32, np.random.RandomState(seed)).examples
        ]
        assert np.concatenate([ids[1:] for ids in windows]).tolist() == [*tokenizer.encode(text), tokenizer.end_id]
        assert max(map(len, windows)) == 32
        cuts.add(len(windows[0]))
    assert len(cuts) == 3


@pytest.mark.parametrize("experts", [0, 2])
def test_dropout_acts_only_in_training(command, tmp_path, experts):
    for name, dropout in (("plain", 0), ("dropped", 0.5)):
        mindling(*command(tmp_path / name, max_steps=1, dropout=dropout, num_experts=experts or None))
    assert column(tmp_path / "plain", "val_loss")[0] == column(tmp_path / "dropped", "val_loss")[0]
    assert column(tmp_path / "plain", "loss") != column(tmp_path / "dropped", "loss")


def test_a_mask_keeps_the_mean():
    model = tiny_model(300)
    model.dropout = torch.tensor(0.25)
    mask = model.dropout_mask(torch.ones(100_000))
    assert (float((mask == 0).float().mean()), float(mask.mean())) == pytest.approx((0.25, 1), abs=0.01)


@pytest.fixture(scope="module")
def levered(tmp_path_factory, command):
    mindling(*command(run := tmp_path_factory.mktemp("levered"), max_steps=12, save_interval=4, **LEVERS))
    return run


def test_splitting_keeps_the_count_of_targets_and_ends_before_the_run(tmp_path, command):
    still = {"max_steps": 10, "learning_rate": 1e-30}  # So that a loss depends on its batch alone.
    mindling(*command(tmp_path / "plain", **still))
    mindling(*command(tmp_path / "split", token_splitting=0.3, **still))
    plain, split = (column(tmp_path / name, "loss") for name in ("plain", "split"))
    assert [a == b for a, b in zip(plain, split, strict=True)] == [False] * 9 + [True]
    assert column(tmp_path / "plain", "tokens") == column(tmp_path / "split", "tokens")


def test_the_levers_survive_a_kill_and_gradient_checkpointing_exactly(tmp_path, command, levered):
    words = command(tmp_path, max_steps=12, save_interval=4, **LEVERS)
    Process(words, kill_at=7).wait(code=-9)
    mindling(*words, "--resume", "--gradient_checkpointing")
    assert_same_run(tmp_path, levered)


def test_two_processes_draw_what_one_does(tmp_path, command, levered):
    run_ranks(command(tmp_path, max_steps=12, accumulation_steps=1, **LEVERS))
    torch.testing.assert_close(weights(tmp_path), weights(levered), atol=2e-5, rtol=0)


def test_the_guard_takes_no_lever_for_damage_even_when_a_finished_run_is_extended(tmp_path, command):
    words = command(tmp_path, learning_rate=1e-2, **LEVERS)
    mindling(*words, "--max_steps", 100)
    mindling(*words, "--max_steps", 130, "--resume")
    assert events(tmp_path) == ["resume"]


def test_spelled_out_attention_matches_torchs(monkeypatch):
    torch.manual_seed(0)
    queries, keys, values = torch.randn(2, 4, 140, 16), torch.randn(2, 2, 140, 16), torch.randn(2, 2, 140, 16)
    expected = torch.nn.functional.scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=True)
    monkeypatch.setattr(gpt, "LONGEST_SPELLED_OUT", 1024)
    found = gpt.attend(queries.bfloat16(), keys.bfloat16(), values.bfloat16())
    torch.testing.assert_close(found.float(), expected, atol=0.05, rtol=0)
