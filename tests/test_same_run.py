"""The same command on the same data is the same run, whatever the clock does. These runs take the default path."""

import json
import random
import signal
import time
from itertools import count
from threading import get_ident

import pytest
import tomli_w
from runs import Process, assert_same_run, column, events, rows, saved_steps, train_with_faults
from support import ENGLISH, corpus, mindling, write_jsonl

from mindling import clock
from mindling.model import function
from mindling.train import progress
from mindling.train.checkpoint import checkpointer
from mindling.train.data.rows.documents import Documents
from mindling.train.hardware import speed
from mindling.train.options import PretrainOptions
from mindling.train.options.settings import saved_settings
from mindling.train.run.data import RunData
from mindling.train.update import WeightUpdater


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    """No flag but the data, and a length that keeps the test short."""
    data = write_jsonl(tmp_path_factory.mktemp("text") / "text.jsonl", [{"text": text} for text in corpus(200)])
    return lambda run, *more: ["pretrain", "--data_path", data, "--epochs", 1, "--out_dir", run, *more]


@pytest.fixture(scope="module")
def plain(tmp_path_factory, words):
    said = mindling(*words(run := tmp_path_factory.mktemp("plain"))).err
    return run, said


def sleep_at(monkeypatch, update_number, seconds=900):
    """Every clock jumps ahead during that update, as it does when a laptop's lid is closed."""
    slept, updates, update = [0], count(1), WeightUpdater.update

    def sleepy_update(*args):
        slept[0] += seconds * (next(updates) == update_number)
        return update(*args)

    for real in (time.time, time.monotonic, time.perf_counter):
        monkeypatch.setattr(time, real.__name__, lambda real=real: real() + slept[0])
    monkeypatch.setattr(WeightUpdater, "update", sleepy_update)
    own_clock = clock.WakingClock()  # The process's own would go on seeing the jump after this test.
    monkeypatch.setattr(clock, "_clock_of", lambda _: own_clock)


def test_a_run_prints_and_keeps_each_choice_with_its_reason(plain):
    run, said = plain
    kept, saved = json.loads((run / "recipe.json").read_text())["settings"], saved_settings(run)
    assert {"hidden_size", "optimizer", "learning_rate", "batch_size", "weight_decay", "dtype"} < kept.keys()
    assert kept["optimizer"]["value"] == "muon" and "--optimizer muon\n" in said
    for name, each in kept.items():
        assert each["value"] == saved[name] and each["reason"] in said.partition("step 1,")[0]


def test_its_config_repeats_it(plain, tmp_path):
    mindling("pretrain", "--config", plain[0] / "config.toml", "--out_dir", tmp_path)
    assert_same_run(plain[0], tmp_path)


def test_a_machine_that_sleeps_makes_the_same_model_and_times_nothing(plain, words, tmp_path, monkeypatch):
    sleep_at(monkeypatch, 22)
    monkeypatch.setattr(speed, "products_per_second", None)
    mindling(*words(tmp_path))
    assert_same_run(plain[0], tmp_path)
    assert column(tmp_path, "train_seconds")[-1][1] < 800


@pytest.mark.parametrize("limit", ["--max_minutes", "--within_minutes"])
def test_sleep_is_no_part_of_a_time_limit(words, tmp_path, monkeypatch, limit):
    sleep_at(monkeypatch, 22)
    assert "ended the run early" not in mindling(*words(tmp_path, limit, 14)).err
    assert column(tmp_path, "epoch")[-1][1] == 1


def test_only_end_by_counts_sleep_and_the_run_says_how_much_it_read(words, tmp_path, monkeypatch):
    end = time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(time.time() + 14 * 60))
    sleep_at(monkeypatch, 22)
    said = mindling(*words(tmp_path, "--end_by", end)).err
    read = f"It had read {100 * column(tmp_path, 'epoch')[-1][1]:.2g}% of the data."
    assert column(tmp_path, "loss")[-1][0] == 23
    assert all(read in text for text in (said, *((tmp_path / n).read_text() for n in ("verdict.json", "report.html"))))


def test_a_stage_that_its_end_by_cut_short_has_not_finished_in_its_plan(words, tmp_path):
    def run_plan(**more):
        stage = {"data_path": str(words(None)[2]), "epochs": 1} | more
        (tmp_path / "plan.toml").write_text(tomli_w.dumps({"num_processes": 1, "pretrain": stage}))
        return Process(["run", tmp_path / "plan.toml"]).wait().err

    said = run_plan(end_by=time.strftime("%Y-%m-%dT%H:%M:%S"))
    assert "Its end_by ended [pretrain] early, when it had read" in said and "The plan has finished" not in said
    said = run_plan()
    assert "finished already" not in said and "The plan has finished" in said
    assert column(tmp_path / "out/pretrain", "epoch")[-1][1] == 1


def test_a_kill_and_a_resume_change_nothing(plain, words, tmp_path):
    Process(words(tmp_path), kill_at=30).wait(-signal.SIGKILL)
    assert "The recipe" not in mindling(*words(tmp_path), "--resume").err
    assert_same_run(plain[0], tmp_path)
    assert (tmp_path / "recipe.json").read_text() == (plain[0] / "recipe.json").read_text()


def test_checkpoints_that_the_clock_asks_for_change_neither_a_rollback_nor_the_result(words, tmp_path, monkeypatch):
    train_with_faults(words(tmp_path / "quick"), nan_at=[34])
    monkeypatch.setattr(checkpointer, "LONGEST_UNSAVED_SECONDS", 0)
    train_with_faults(words(tmp_path / "slow"), nan_at=[34])
    assert events(tmp_path / "quick") == ["rollback"]
    assert rows(tmp_path / "quick", "event") == rows(tmp_path / "slow", "event")
    assert saved_steps(tmp_path / "quick") == saved_steps(tmp_path / "slow")
    assert_same_run(tmp_path / "quick", tmp_path / "slow")


def test_a_checkpoint_in_the_background_leaves_torchs_random_numbers_alone(words, tmp_path, monkeypatch):
    """Or dropout would depend on which thread was quicker."""
    threads, measure = set(), function._measure
    function._edit_of.cache_clear()
    monkeypatch.setattr(function, "_measure", lambda *args, **more: threads.add(get_ident()) or measure(*args, **more))
    mindling(*words(tmp_path, "--max_steps", 2))
    assert threads == {get_ident()}


def test_a_slow_machine_evaluates_at_the_same_steps(plain, words, tmp_path, monkeypatch):
    readings = count(step=7)
    monkeypatch.setattr(progress, "waking_seconds", lambda: next(readings))
    said = mindling(*words(tmp_path, "--epochs", 1)).err
    assert_same_run(plain[0], tmp_path)
    assert "At this speed, the run will take about" in said and "--max_minutes" not in said


def test_a_long_run_says_early_which_flag_shortens_it(words, tmp_path, monkeypatch):
    readings = count(step=2000)
    monkeypatch.setattr(progress, "waking_seconds", lambda: next(readings))
    before_step_ten = mindling(*words(tmp_path)).err.partition("step 10,")[0]
    assert "hours more. For a shorter run" in before_step_ten and "--max_minutes" in before_step_ten


def test_max_tokens_ends_the_run_and_the_rate_follows_them(words, tmp_path):
    mindling(*words(tmp_path, "--max_tokens", 1500, "--log_interval", 1))
    (_, before), (_, last) = column(tmp_path, "tokens")[-2:]
    rates = [rate for _, rate in column(tmp_path, "lr")]
    assert before < 1500 <= last and rates[-1] == pytest.approx(0.02 * max(rates))


@pytest.fixture(scope="module")
def book(tmp_path_factory):
    rng = random.Random(0)
    text = " ".join(f"{rng.choice(ENGLISH)}{rng.randrange(1000)}" for _ in range(60_000))
    return write_jsonl(tmp_path_factory.mktemp("book") / "book.jsonl", [{"text": text}]), text


def test_the_held_out_text_is_the_same_for_any_context_and_none_of_it_is_trained_on(book):
    path, text = book
    held_out = []
    for context in (128, 512, 4096):
        data = RunData.read(PretrainOptions(data_path=(str(path),)), Documents()).prepared(0.2, context)
        held_out.append((data.held_out_records, data.curve_sample()))
        read = data.reader.read(data.reader.blocks.in_order()).records
        trained = [
            piece for (piece,) in (each for each in read if not data.reader.is_held_out(each, data.held_out_hashes))
        ]
        pieces = [*trained, *(piece for (piece,) in data.held_out_records)]
        assert "".join(sorted(pieces, key=text.index)) == text
        assert max(map(len, trained)) > min(8000, 6 * context)
    assert held_out[0] == held_out[1] == held_out[2] and held_out[0][1][1] < 1


def test_the_curve_is_measured_on_the_same_text_for_any_seed_and_context(book, tmp_path, command):
    """With a rate of nearly zero and a shared start, a figure depends only on the text that it is measured on."""
    mindling(*command(tmp_path / "start", max_steps=1))
    curves = []
    for name, changes in {"a": {}, "b": {"seed": 1, "max_seq_len": 64}}.items():
        still = {"model": tmp_path / "start", "learning_rate": 1e-30, "max_steps": 4, "val_fraction": 0.2}
        sizes = {"batch_size": 256, "accumulation_steps": 4, "eval_interval": None}
        mindling(*command(tmp_path / name, data_path=book[0], **still | sizes | changes))
        curves.append([(row["val_share"], row["val_bits_per_byte"]) for row in rows(tmp_path / name, "val_share")])
    assert curves[0] and curves[0][0][0] == curves[1][0][0] < 1
    assert curves[0][0][1] == pytest.approx(curves[1][0][1], abs=2e-4)
