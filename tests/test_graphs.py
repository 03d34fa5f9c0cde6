"""The fast path's graphs, with `recorder.py` standing in for CUDA. `test_gpu.py` has the same on a card."""

import faults
import numpy as np
import pytest
import torch
from recorder import READS, CpuRecorder, NoReads, Tape
from runs import ROUNDING, Process, assert_same_run, events, run_ranks
from support import mindling, tiny_model
from updates import example

from mindling.model.lora import add_lora
from mindling.train.data.batching.batches import Batch
from mindling.train.data.batching.padding import group_examples
from mindling.train.hardware import graphs
from mindling.train.hardware.graphs import FixedBatches, Shapes
from mindling.train.objectives import NextToken, Preference, next_token

RECORDED = "Recorded CUDA graphs"


@pytest.fixture
def both(tmp_path, command):
    """Trains plainly and with graphs, under the same faults, and checks that the results agree."""

    def run(plan=None, tolerance=ROUNDING, **options):
        for name, graphs_on in (("plain", None), ("graphs", True)):
            with pytest.MonkeyPatch.context() as patch:
                faults.inject(patch, cpu_graphs=True, **plan or {})
                CpuRecorder.replayed = 0
                said = mindling(*command(tmp_path / name, cuda_graphs=graphs_on, **{"max_steps": 8} | options)).err
        assert_same_run(tmp_path / "graphs", tmp_path / "plain", tolerance)
        return said

    return run


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "muon", "max_steps": None, "epochs": 1.2, "batch_size": 12},
        {"gradient_checkpointing": True, "max_seq_len": 40},
        {"stage": "sft"},
        {"stage": "sft", "lora_rank": 2},
        {"stage": "dpo", "batch_size": 5},
        {"stage": "dpo", "lora_rank": 2},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_every_stage_replays_to_the_plain_result(both, options):
    assert RECORDED in both(tolerance=1e-4 if "stage" in options else ROUNDING, **options)
    assert CpuRecorder.replayed > 16


def test_a_rollback_loads_into_the_recorded_weights(both, tmp_path):
    assert both({"nan_at": [5]}, save_interval=3).count(RECORDED) == 1
    assert events(tmp_path / "graphs") == ["rollback"]


def test_a_replay_follows_the_loss_scale_and_is_recorded_again_down_the_ladder(both, tmp_path):
    plan = {"overflow_at": [2], "nan_in_fp16_from": 6}
    said = both(plan, architecture="standard", dtype="float16", loss_scale=4096, loss_scale_interval=2, save_interval=2)
    assert events(tmp_path / "graphs") == events(tmp_path / "plain")
    assert events(tmp_path / "graphs").count("precision_fallback") == 2
    assert RECORDED in said.partition("training in float32")[2]


def test_out_of_memory_records_smaller_pieces(both):
    said = both({"most_rows": 2, "needs_checkpointing": True}, packing=False)
    assert said.index("2 pieces") < said.index("gradient checkpointing") < said.index(RECORDED)


def test_two_processes_exchange_their_replayed_gradients(tmp_path, command):
    options = {"epochs": 1, "batch_size": 16, "grad_clip": 0.3, "eps": 0.01, "learning_rate": 0.02}
    options["optimizer"] = "adamw"  # With so large an eps it follows the gradient's size, which Muon does not.
    mindling(*command(tmp_path / "one", accumulation_steps=4, **options))
    first, _ = run_ranks(command(tmp_path / "two", accumulation_steps=2, cuda_graphs=True, **options), cpu_graphs=True)
    assert RECORDED in first.err
    assert_same_run(tmp_path / "two", tmp_path / "one", tolerance=1e-4)


def test_a_killed_run_resumes_bit_for_bit(tmp_path, command):
    whole, broken = (command(tmp_path / n, cuda_graphs=True, max_steps=8, save_interval=3, resume=True) for n in "ab")
    Process(broken, cpu_graphs=True, kill_at=5).wait(code=-9)
    for words in (whole, broken):
        Process(words, cpu_graphs=True).wait()
    assert_same_run(tmp_path / "a", tmp_path / "b")


def stale_inputs(monkeypatch):
    monkeypatch.setattr(FixedBatches, "load", lambda self, batch: self.batches[batch.ids.shape[1]])


def lost_gradient(monkeypatch):
    replay = graphs.Graphs.replay

    def lossy(self, *args):
        sums = replay(self, *args)
        self.gradient[-32:] = 0
        return sums

    monkeypatch.setattr(graphs.Graphs, "replay", lossy)


def read_in_the_objective(monkeypatch):
    losses = next_token.token_losses
    monkeypatch.setattr(next_token, "token_losses", lambda model, batch: batch.ids.tolist() and losses(model, batch))


@pytest.mark.parametrize(
    ("sabotage", "reason"),
    [
        (stale_inputs, "the loss came out as 0"),
        (lost_gradient, "the gradient of norm.weight"),
        (read_in_the_objective, "tolist"),
    ],
)
def test_a_fast_path_that_is_wrong_or_fails_is_named_and_left(both, monkeypatch, sabotage, reason):
    sabotage(monkeypatch)
    assert f"Training without CUDA graphs: {reason}" in both(tolerance=0, architecture="standard")


def test_the_proof_sees_behind_matrices_that_start_at_zero(both, monkeypatch, tokenizer):
    replay, start = graphs.Graphs.replay, (tokenizer.vocab_size + 1) * 32  # After the embedding and one norm.

    def wrong_queries(self, *args):
        sums = replay(self, *args)
        self.gradient[start : start + 32 * 32].neg_()
        return sums

    monkeypatch.setattr(graphs.Graphs, "replay", wrong_queries)
    assert "the gradient of layers.0.self_attn.q_proj.weight came out wrong" in both(tolerance=0, zero_init=True)


def test_without_a_card_the_run_goes_on(tmp_path, command):
    assert "without CUDA graphs: they need" in mindling(*command(tmp_path, cuda_graphs=True, max_steps=1)).err


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("rows_each", [1, 2])
def test_two_micro_batches_of_one_width_issue_the_same_operations(rows_each, lora):
    model, outlines = tiny_model(), []
    if lora:
        add_lora(model, 2, 4, ["q_proj"])
    objective = NextToken(model) if rows_each == 1 else Preference(model, 0.1)
    fixed = FixedBatches(Shapes(4, 64, rows_each), torch.device("cpu"))
    for group in ([example(30)], [example(33, untrained=9), example(20), example(5)]):
        batch = fixed.load(Batch.of([each * rows_each for each in group], 64))
        model.zero_grad()
        with NoReads(), Tape() as tape:
            objective(batch)[0].backward()
        outlines.append(tape.outline())
        assert not READS & set(tape.names)
    assert outlines[0] == outlines[1]


@pytest.mark.parametrize(
    ("batch_size", "max_seq_len", "rows_each", "pieces"), [(16, 512, 1, 1), (3, 100, 2, 1), (1, 7, 2, 1), (5, 90, 1, 4)]
)
def test_every_micro_batch_fits_the_shape_of_its_width(batch_size, max_seq_len, rows_each, pieces):
    shapes, lengths = (
        Shapes(batch_size, max_seq_len, rows_each, pieces),
        np.random.RandomState(0).randint(2, max_seq_len + 1, 900),
    )
    groups = group_examples([example(length) * rows_each for length in lengths], batch_size, max_seq_len)
    spare = [
        shapes.rows(piece.ids.shape[1]) - len(piece.ids)
        for group in groups
        for piece in Batch.of(group, max_seq_len).pieces(pieces)
        if piece.ids.shape[1] in shapes.widths or pytest.fail("an unforeseen width")
    ]
    assert min(spare) == 0
