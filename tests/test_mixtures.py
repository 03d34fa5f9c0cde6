"""`--data_weights`, and the figures of each source."""

import shutil
from collections import Counter

import pytest
from runs import ROUNDING, assert_same_run, column, plotted, rows, run_ranks
from support import corpus, mindling, write_jsonl

from mindling.train.data.batching.mixture import Mixture
from mindling.train.data.files.blocks import Blocks
from mindling.train.data.files.inputs import open_inputs
from mindling.train.options.data import DataOptions
from mindling.train.report.curves import panels_of


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    """Sources that differ in size, in the length of their rows, and in their tokens for each byte."""
    folder = tmp_path_factory.mktemp("mixture")
    short = [{"text": f"龘{number}", "id": "x" * 60} for number in range(150)]
    return [
        write_jsonl(folder / "long.jsonl", [{"text": text} for text in corpus(900)]),
        write_jsonl(folder / "short.jsonl", short),
    ]


def share(tokens):
    return tokens[1] / sum(tokens)


@pytest.mark.parametrize("weights", [[1, 1], [9, 1]])
def test_each_source_has_its_share_from_the_first_updates_on(command, tmp_path, paths, weights):
    said = mindling(*command(tmp_path, data_path=paths, data_weights=weights, max_steps=60)).err
    logged = rows(tmp_path, "tokens_by_source")
    assert all(sum(row["tokens_by_source"]) == row["tokens"] for row in logged)
    for step, tolerance in ((5, 0.1), (20, 0.04), (60, 0.02)):
        assert share(logged[step - 1]["tokens_by_source"]) == pytest.approx(share(weights), abs=tolerance)
    assert f"short.jsonl: {share(weights):.1%} of the trained tokens, read " in said
    assert {"tokens_by_source", "val_loss_by_source"} <= set(panels_of(rows(tmp_path, "step"), ()))


def test_in_sft_the_share_is_of_the_replies(command, tmp_path):
    wordy = [{"prompt": f"the cat sees the old dog {n}", "response": "dog"} for n in range(300)]
    terse = [{"prompt": str(n), "response": "the small green bird likes the river"} for n in range(300)]
    paths = [write_jsonl(tmp_path / f"{n}.jsonl", each) for n, each in enumerate((wordy, terse))]
    mindling(*command(tmp_path / "run", "sft", data_path=paths, data_weights=[1, 1], max_steps=30))
    assert share(column(tmp_path / "run", "tokens_by_source")[-1][1]) == pytest.approx(0.5, abs=0.03)


def test_an_epoch_is_as_long_with_weights_as_without_and_the_repeats_are_as_said(command, tmp_path, paths):
    plain = command(tmp_path / "plain", data_path=paths, epochs=1, batch_size=16)
    mindling(*plain)
    said = mindling(*command(tmp_path / "mixed", data_path=paths, epochs=1, batch_size=16, data_weights=[1, 1])).err
    once, mixed = (column(tmp_path / name, "tokens_by_source")[-1][1] for name in ("plain", "mixed"))
    assert sum(mixed) == pytest.approx(sum(once), rel=0.03)
    repeats = [float(line.split(" read ")[1].split()[0]) for line in said.splitlines() if line.startswith("Source")]
    assert repeats == pytest.approx([b / a for a, b in zip(once, mixed, strict=True)], rel=0.05)


def test_the_next_epoch_goes_on_with_what_has_not_been_read(paths):
    blocks = Blocks(open_inputs(list(map(str, paths)), DataOptions()).sources)
    mixture = Mixture([0.5, 0.5], [0.25, 2.5])
    seen = Counter(int(block) for epoch in range(4) for lane in mixture.deal(blocks, 7, epoch, 3) for block in lane)
    assert [{seen[block] for block in blocks.in_order(entry)} for entry in (0, 1)] == [{1}, {10}]


def test_the_held_out_loss_of_each_source_is_its_own(command, tmp_path, paths):
    for number, path in enumerate(paths):
        (folder := tmp_path / str(number)).mkdir()
        shutil.copy(path, folder / "train.jsonl")
        write_jsonl(folder / "validation.jsonl", [{"text": ("the cat sees the river", "龘龘 7")[number]}])
    mindling(*command(tmp_path / "run", data_path=[tmp_path / "0", tmp_path / "1"], max_steps=5))
    alone = [
        mindling(
            "eval", "--model", tmp_path / "run", "--json", "--data_path", tmp_path / n / "validation.jsonl"
        ).json()["loss"]
        for n in "01"
    ]
    assert column(tmp_path / "run", "val_loss_by_source")[-1][1] == pytest.approx(alone, abs=1e-5)
    picture = plotted(tmp_path / "run")
    assert "Held-out loss by source" in picture and "source 2" not in picture


def test_a_mixture_resumes_exactly_and_is_the_same_on_two_processes(command, tmp_path, paths):
    settings = {"data_path": paths, "data_weights": [1, 2], "max_steps": 12, "save_interval": 4}
    for name in ("whole", "stopped"):
        mindling(*command(tmp_path / name, **settings))
    for later in ("model", "checkpoints/step-000012"):
        shutil.rmtree(tmp_path / "stopped" / later)
    resume = ["pretrain", "--out_dir", tmp_path / "stopped", "--resume"]
    assert "--data_weights was [1.0, 2.0]" in mindling(*resume, "--data_weights", 1, 3, code=2).err
    mindling(*resume)
    assert_same_run(tmp_path / "stopped", tmp_path / "whole")
    run_ranks(command(tmp_path / "two", **settings, accumulation_steps=1))
    assert_same_run(tmp_path / "two", tmp_path / "whole", tolerance=ROUNDING)
    for name in ("stopped", "two"):
        assert column(tmp_path / name, "tokens_by_source") == column(tmp_path / "whole", "tokens_by_source")


@pytest.mark.parametrize(
    ("weights", "message"), [([1], "it has 1 for 2"), ([1, 0], "above 0"), ([1, "nan"], "above 0")]
)
def test_wrong_weights_are_refused(command, inspector, tmp_path, paths, weights, message):
    assert message in mindling(*command(tmp_path, data_path=paths, data_weights=weights), code=2).err
    assert message in inspector.refusal(*paths, "--data_weights", *weights)
