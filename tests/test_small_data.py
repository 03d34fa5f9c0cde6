"""What a run chooses for small data, and the levers that keep a model from reciting it."""

import shutil

import numpy as np
import pytest
import torch
from runs import ROUNDING, SHAPE, Process, assert_same_run, column, events, run_ranks, weights
from support import corpus, mindling, tiny_model, write_jsonl
from updates import recipe_of

from mindling.model import gpt
from mindling.train.augment import Augmenter, rename_tokens, split_tokens
from mindling.train.data.batching.batches import Batch
from mindling.train.data.batching.source import GlobalBatch
from mindling.train.data.rows.documents import Documents
from mindling.train.data.rows.examples import Tokens
from mindling.train.options import STAGE_OPTIONS
from mindling.train.options.settings import parse_options, saved_settings
from mindling.train.run.data import RunData

LEVERS = {"dropout": 0.2, "token_splitting": 0.3, "token_renaming": 0.5, "fresh_windows": True, "embedding_decay": 0.1}
OPEN = dict.fromkeys(["max_seq_len", "batch_size", "accumulation_steps"])


def test_a_fitted_run_says_what_it_chose_and_keeps_it_when_resumed_or_repeated(tmp_path, command):
    data = write_jsonl(tmp_path / "text.jsonl", [{"text": text} for text in corpus(30, longest=6)])
    left_open = OPEN | dict.fromkeys([*SHAPE, "tokenizer"]) | {"data_path": data, "epochs": 12, "save_interval": 2}
    said = mindling(*command(whole := tmp_path / "whole", dtype="float32", **left_open)).err
    saved = saved_settings(whole)
    assert "2 layers of width 96" in said.partition("step 1,")[0]
    assert (saved["optimizer"], saved["dropout"] > 0) == ("muon", True)
    assert "dropout" not in (whole / "model" / "config.json").read_text()

    resumed = shutil.copytree(whole, tmp_path / "resumed")
    for later in (resumed / "model", max((resumed / "checkpoints").glob("step-*"))):
        shutil.rmtree(later)
    assert "The recipe" not in mindling(*command(resumed, **left_open), "--resume").err
    mindling("pretrain", "--config", whole / "config.toml", "--out_dir", tmp_path / "repeated")
    other = parse_options(STAGE_OPTIONS["pretrain"], ["--config", str(whole / "config.toml"), "--preset", "26m"])
    assert recipe_of(other).shape.hidden_size == 512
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


def test_a_new_name_is_a_target_only_where_it_can_be_copied():
    row = Tokens(np.array([1, 70, 5, 70, 6, 80, 70, 7], dtype=np.int32), np.arange(8) > 0)
    renamed = rename_tokens(row, {70: [11, 12]})
    assert renamed.ids.tolist() == [1, 11, 12, 5, 11, 12, 6, 80]
    assert renamed.ids[renamed.trained].tolist() == [5, 11, 12, 6, 80]


def test_only_rare_tokens_that_a_row_repeats_are_renamed_and_the_loss_counts_what_is_left(tokenizer):
    start, common, once, twice = tokenizer.start_id, 40, tokenizer.vocab_size - 10, tokenizer.vocab_size - 11
    ids = np.array([start, common, once, common, start, twice, common, twice, *[common] * 8], dtype=np.int32)
    micro_batch = Batch.of([(Tokens(ids, ids != start),)], 15)
    batch = GlobalBatch(0, [micro_batch], 14, 14, 15, 15, None, 0)
    augmenter = Augmenter(tokenizer, seed=0, dropout=0, token_splitting=0, token_renaming=0.999)

    varied = augmenter.vary(batch, share_of_run=0.5)
    read, length = varied.micro_batches[0].ids[0].tolist(), 14 - varied.count
    name = read[5 : 5 + length]
    assert 2 <= length <= 4 and start not in name
    assert read == [*ids[:5], *name, common, *name, *[common] * 8][:15]
    assert varied.count == len(varied.micro_batches[0].targets)
    assert augmenter.vary(batch, share_of_run=0.9).micro_batches[0].ids.equal(micro_batch.ids)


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
    torch.testing.assert_close(weights(tmp_path), weights(levered), atol=ROUNDING, rtol=0)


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
