"""What the simulated card catches, and what it counts."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from cards import has_real_card, why_no_card
from simulated_cuda import building
from support import mindling, tiny_model
from updates import MICRO_BATCHES, updater_for

from mindling.model import gpt
from mindling.model.config import PRESETS
from mindling.train.checkpoint.average import WeightAverage
from mindling.train.optim.muon import orthogonalise
from mindling.train.options import PretrainOptions


@pytest.fixture
def simulated(card):
    if has_real_card():
        pytest.skip("this machine has a real card")
    return card


def train_with_angles_left_on_the_cpu(words):
    angles = gpt.rotary_angles
    gpt.rotary_angles = lambda config, positions: angles(config, torch.arange(len(positions)))
    mindling(*words)


@pytest.mark.gpu
def test_a_tensor_left_on_the_cpu_fails_on_the_card_alone(tmp_path, command, card):
    card.call(train_with_angles_left_on_the_cpu, command(tmp_path / "cpu", max_steps=1, device="cpu"))
    with pytest.raises(AssertionError, match="Expected all tensors to be on the same device"):
        card.call(train_with_angles_left_on_the_cpu, command(tmp_path / "card", max_steps=1, device="cuda"))


def replayed():
    x, y, factor = torch.ones(2, device="cuda"), torch.zeros(2, device="cuda"), torch.tensor(2.0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y.copy_(x * factor + 1)
    x.fill_(5), factor.fill_(3)
    graph.replay()
    with pytest.raises(RuntimeError, match="synchronizing"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.sum().item()
    return y.tolist()


@pytest.mark.gpu
def test_a_graph_sees_new_values_on_the_card_but_not_on_the_cpu_and_cannot_wait(simulated):
    assert simulated.call(replayed) == [11, 11]


def counts_of_an_update(optimizer, cuda_graphs):
    """The model has the layers and the proportions of `26m`, which decide the counts, at a sixteenth of its width."""
    import simulated_card

    model = gpt.GPT(replace(PRESETS["26m"], hidden_size=32, intermediate_size=88, vocab_size=300)).to("cuda")
    with updater_for(model, optimizer_name=optimizer, dtype="float16", loss_scale=64) as (updater, _):
        if cuda_graphs:
            sizes = PretrainOptions(batch_size=3, max_seq_len=64)
            updater.runner.speed_up(MICRO_BATCHES[1], sizes, compile=False, cuda_graphs=True)
        updater.update(MICRO_BATCHES, 200)  # The first also makes the optimizer's state.
        with simulated_card.counting() as counts:
            assert updater.update(MICRO_BATCHES, 200).applied
    return counts.launches, counts.waits


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("optimizer", "cuda_graphs", "most_launches", "waits"),
    [
        ("adamw", False, 5100, 2),
        ("adamw", True, 45, 2),
        ("lion", True, 45, 2),
        ("muon", True, 110, 2),
        ("adafactor", True, 200, 3),
    ],
)
def test_the_launches_and_waits_of_an_update(simulated, optimizer, cuda_graphs, most_launches, waits):
    launched, waited = simulated.call(counts_of_an_update, optimizer, cuda_graphs)
    assert waited.total() == waits, waited
    assert 0.8 * most_launches < launched.total() <= most_launches, launched
    assert launched["graph"] == cuda_graphs * len(MICRO_BATCHES)


def counts_of_averaging():
    import simulated_card

    progress = SimpleNamespace(now=SimpleNamespace(averaged_share=0.0), share=0.1, stepped=True)
    average = WeightAverage(tiny_model().to("cuda"), progress, is_wanted=True)
    with simulated_card.counting() as counts:
        average.update()
    return counts.launches.total(), counts.waits.total()


@pytest.mark.gpu
def test_averaging_the_weights_is_one_launch_and_no_wait(simulated):
    assert simulated.call(counts_of_averaging) == (1, 0)


def orthogonalised_on(capability, matrices):
    import simulated_card

    simulated_card.pose_as(capability)
    bmm, seen = torch.bmm, set()
    torch.bmm = lambda left, right: seen.add(str(left.dtype)) or bmm(left, right)
    return orthogonalise(torch.tensor(matrices, device="cuda")).tolist(), seen


@pytest.mark.gpu
@pytest.mark.parametrize(("capability", "dtype"), [(86, "bfloat16"), (75, "float16"), (61, "float32")])
def test_muon_uses_the_fastest_format_that_a_card_has(simulated, capability, dtype):
    # As a gradient is: tiny, and dominated by a few directions.
    matrices = 1e-7 * torch.randn(2, 64, 176, generator=torch.Generator().manual_seed(0)) / torch.arange(1, 65)[:, None]
    found, seen = simulated.call(orthogonalised_on, capability, matrices.tolist())
    assert seen == {f"torch.{dtype}"}
    assert torch.dist(torch.tensor(found), exact := orthogonalise(matrices)) < 0.05 * exact.norm()


@pytest.mark.gpu
def test_without_a_compiler_the_tests_say_why_they_are_skipped(simulated, monkeypatch):
    monkeypatch.setattr(building, "COMPILER", "no-such-compiler")
    assert "needs the C++ compiler no-such-compiler" in why_no_card()
