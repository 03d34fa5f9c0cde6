"""`mindling compare` on runs' own records, and `mindling plot` by tokens and seconds."""

import json
import re
import shutil
from statistics import fmean, stdev

import pytest
from runs import rows
from support import corpus, mindling, write_jsonl

from mindling.judge.statistics import difference_of_means
from mindling.model.record import read_stages, write_stages
from mindling.train.report import curves


@pytest.fixture(scope="module")
def runs(tmp_path_factory, command):
    folder = tmp_path_factory.mktemp("experiment")
    for name, rate in {"quick": 1e-2, "slow": 1e-4}.items():
        for seed in (1, 2):
            mindling(*command(folder / f"{name}-{seed}", seed=seed, learning_rate=rate, max_steps=12))
    return folder


def compared(*runs):
    return mindling("compare", "--json", "--model", *runs).json()


def finding(*runs):
    return compared(*runs)["variants"][1]["against_first"]


def copy_with(run, target, **facts):
    """A copy of a run, whose record says something else."""
    stages = read_stages(shutil.copytree(run, target) / "model")
    write_stages(target / "model", [stages[-1] | facts])
    return target


def test_seeds_are_grouped_and_a_real_difference_is_beyond_their_spread(runs, tmp_path):
    names = [runs / name for name in ("quick-1", "slow-1", "quick-2", "slow-2")]
    quick, slow = compared(*names)["variants"]
    assert (quick["settings"], slow["settings"]) == ({"learning_rate": 1e-2}, {"learning_rate": 1e-4})
    losses = [read_stages(run / "model")[-1]["held_out"]["val_loss"] for run in names[::2]]
    assert (quick["mean"]["loss"], quick["spread"]["loss"]) == pytest.approx((fmean(losses), stdev(losses)))
    last = rows(names[0], "tokens")[-1]
    assert (quick["runs"][0]["tokens"], quick["runs"][0]["seconds"]) == (last["tokens"], last["train_seconds"])
    assert slow["against_first"]["verdict"] == "worse"
    assert finding(*reversed(names))["verdict"] == "better"
    said = mindling("compare", "--model", *names, "--out", tmp_path / "page.html").out
    for text in (said, (tmp_path / "page.html").read_text()):
        assert "[2] against [1]: worse." in text and f"{stdev(losses):.4f}" in text


def test_the_interval_is_students():
    """`t.test(extra ~ group, data = sleep, var.equal = TRUE)` in R, on Student's own data."""
    first = [0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0]
    second = [1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4]
    change, interval = difference_of_means(second, first)
    assert (change, *interval) == pytest.approx((-1.58, -3.363874, 0.203874), abs=1e-3)


def test_a_difference_within_the_spread_is_not_called_one(runs, tmp_path):
    losses = {"quick-1": 5.0, "quick-2": 5.1, "slow-1": 5.11, "slow-2": 5.2}
    copies = [copy_with(runs / name, tmp_path / name, held_out={"val_loss": loss}) for name, loss in losses.items()]
    assert finding(*copies)["verdict"] == "no clear difference"


def test_one_seed_proves_nothing_even_if_it_is_run_twice(runs, tmp_path):
    assert finding(runs / "quick-1", runs / "slow-1")["verdict"] == "too few seeds"
    again = [shutil.copytree(runs / name, tmp_path / name) for name in ("quick-1", "slow-1")]
    assert finding(runs / "quick-1", runs / "slow-1", *again)["verdict"] == "too few seeds"


def test_an_edit_outside_the_model_makes_a_variant_if_seeds_are_run_again(runs, tmp_path):
    sources = [{"model": "a", "train/optim": "b"}, {"model": "a", "train/optim": "c"}]
    old, new = (
        [copy_with(runs / f"quick-{seed}", tmp_path / f"{number}-{seed}", source=source) for seed in (1, 2)]
        for number, source in enumerate(sources)
    )
    assert compared(*old, *new)["variants"][1]["settings"] == {"source": "version 2 of train/optim/"}
    repeats = compared(old[0], new[1])
    assert len(repeats["variants"]) == 1 and "train/optim/ changed" in repeats["notes"][0]


def test_data_goes_by_what_it_holds_and_other_held_out_rows_cannot_be_compared(runs, tmp_path, command, text_file):
    same = {"learning_rate": 1e-2, "max_steps": 12, "seed": 3}
    mindling(*command(tmp_path / "copy", data_path=shutil.copy(text_file, tmp_path / "copy.jsonl"), **same))
    assert len(compared(runs / "quick-1", tmp_path / "copy")["variants"]) == 1
    other = write_jsonl(tmp_path / text_file.name, [{"text": text} for text in corpus(400, seed=5)])
    mindling(*command(tmp_path / "other", data_path=other, **same))
    variant = compared(runs / "quick-1", runs / "quick-2", tmp_path / "other")["variants"][1]
    assert variant["settings"] == {"data_path": "text.jsonl (version 2)"}
    assert "different held-out rows" in variant["against_first"]["sentence"]
    assert variant["against_first"]["change"] is None


def test_another_tokenizer_is_judged_by_bits_per_byte(runs, tmp_path, command):
    mindling(*command(tmp_path, tokenizer=None, vocab_size=300, max_steps=1))
    found = finding(runs / "quick-1", runs / "quick-2", tmp_path)
    assert found["figure"] == "bits_per_byte" and "times as many tokens" in found["sentence"]


def test_losses_that_mean_different_things_are_not_compared(runs, tmp_path, command):
    for beta in (0.1, 0.5):
        mindling(*command(tmp_path / str(beta), "dpo", dpo_beta=beta, max_steps=1))
    assert "--dpo_beta changes what the figure measures" in finding(tmp_path / "0.1", tmp_path / "0.5")["sentence"]
    assert "different stages" in finding(runs / "quick-1", tmp_path / "0.1")["sentence"]


def test_a_run_that_has_not_finished_is_left_out(runs, tmp_path):
    shutil.copytree(runs / "slow-1", begun := tmp_path / "begun", ignore=shutil.ignore_patterns("model"))
    with (shutil.copytree(runs / "slow-1", tmp_path / "extended") / "metrics.jsonl").open("a") as file:
        file.write(json.dumps(rows(begun, "tokens")[-1] | {"step": 13}) + "\n")
    found = compared(runs / "quick-1", begun, tmp_path / "extended")
    assert len(found["variants"]) == 1 and sum("has not finished" in note for note in found["notes"]) == 2
    assert "None of these runs" in mindling("compare", "--model", begun, code=2).err


@pytest.mark.parametrize(("axis", "key"), [("tokens", "tokens"), ("seconds", "train_seconds")])
def test_curves_by_tokens_and_by_seconds(runs, tmp_path, monkeypatch, axis, key):
    drawn = []
    monkeypatch.setattr(curves, "_draw_run", lambda axes, lines, *_: drawn.append([x for x, _ in lines[0].points]))
    mindling("plot", runs / "quick-1", "--by", axis, "--out", tmp_path / "curves.svg")
    training, held_out = drawn[:2]
    assert training == [row[key] for row in rows(runs / "quick-1", key)]
    assert (held_out[0], held_out[-1]) == (0, training[-1])
    assert re.search(f"<!-- {axis} -->", (tmp_path / "curves.svg").read_text())
