"""One update, through a real Accelerator."""

import copy
import math
from dataclasses import fields
from typing import get_args, get_type_hints

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from recorder import NoReads
from support import tiny_model
from torch.utils._python_dispatch import TorchDispatchMode
from updates import COUNT, GROUPS, MICRO_BATCHES, standard, updater_for

from mindling.errors import MindlingError
from mindling.model.config import EXPERT_FLAGS, SHAPE_FLAGS
from mindling.train.hardware.precision import choose_dtype
from mindling.train.objectives import Preference
from mindling.train.objectives.base import Totals
from mindling.train.objectives.cross_entropy import cross_entropy
from mindling.train.optim.build import build_optimizer
from mindling.train.optim.lion import Lion
from mindling.train.optim.muon import orthogonalise
from mindling.train.optim.schedule import rate_factor
from mindling.train.options import STAGE_OPTIONS
from mindling.train.options.bounds import bounds_of


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.append((function.__name__.split(".")[0], getattr(args[0], "dtype", None) if args else None))
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(("pieces", "clip"), [(1, 1e9), (2, 1e9), (1, 0.1)])
def test_uneven_micro_batches_give_the_gradient_of_one_batch(pieces, clip):
    model = tiny_model()
    reference, ids, labels = copy.deepcopy(model), torch.zeros(6, 64, dtype=torch.long), torch.full((6, 64), -100)
    for row, (tokens,) in enumerate(each for group in GROUPS for each in group):
        ids[row, : len(tokens.ids)] = torch.tensor(tokens.ids)
        labels[row, : len(tokens.ids)] = torch.tensor(np.where(tokens.trained, tokens.ids, -100))
    loss = F.cross_entropy(reference(ids)[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), clip)

    with updater_for(model, torch.optim.SGD(model.parameters(), lr=1), grad_clip=clip) as (updater, _):
        updater.runner.pieces = pieces
        result = updater.update(MICRO_BATCHES, COUNT)
    assert result.sums["loss"] / COUNT == pytest.approx(loss.item(), abs=1e-5)
    assert result.grad_norm == pytest.approx(float(norm), rel=1e-5)
    for after, before in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(before - after, before.grad, atol=1e-6, rtol=0)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_matrix_products_run_in_the_chosen_precision(dtype):
    model = tiny_model()
    with updater_for(model, dtype=dtype, loss_scale=1024) as (updater, _), Operations() as operations:
        updater.update(MICRO_BATCHES, COUNT)
    assert {kind for name, kind in operations.seen if name == "mm"} == {getattr(torch, dtype)}
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}


def test_falling_back_really_gives_float32():
    with updater_for(tiny_model(), dtype="float16") as (updater, precision), Operations() as operations:
        precision.fall_back("float32")
        assert math.isfinite(updater.update(MICRO_BATCHES, COUNT).grad_norm)
    assert {kind for name, kind in operations.seen if name == "mm"} == {torch.float32}


def test_no_micro_batch_waits_for_the_device():
    with updater_for(tiny_model(), dtype="float16") as (updater, _), NoReads(), Operations() as operations:
        updater.accumulate_gradient(MICRO_BATCHES, COUNT)
    names = [name for name, _ in operations.seen]
    assert names.count("embedding") == len(MICRO_BATCHES)
    assert not {"_local_scalar_dense", "item", "nonzero", "masked_select"} & set(names)


@pytest.mark.parametrize("optimizer", ["adamw", "muon", "lion", "adafactor"])
def test_an_overflow_skips_the_update_and_halves_the_scale(optimizer):
    model = tiny_model()
    before = copy.deepcopy(model.state_dict())
    options = standard(optimizer=optimizer)
    with updater_for(model, build_optimizer(model, options), dtype="float16", loss_scale=2.0**40) as (
        updater,
        precision,
    ):
        assert not math.isfinite(updater.update(MICRO_BATCHES, COUNT).grad_norm)
        assert precision.loss_scale == 2.0**39
        torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
        assert all(value.isfinite().all() for state in updater.optimizer.state.values() for value in state.values())
        precision.fix_scale(1024)
        losses = [updater.update(MICRO_BATCHES, COUNT).sums["loss"] for _ in range(3)]
    assert losses[2] < losses[0]


def test_the_norm_does_not_depend_on_the_scale():
    norms = []
    for settings in ({}, {"dtype": "float16", "loss_scale": 256}, {"dtype": "float16", "loss_scale": 16384}):
        with updater_for(tiny_model(), **settings) as (updater, _):
            norms.append(updater.update(MICRO_BATCHES, COUNT).grad_norm)
    assert norms[1:] == pytest.approx([norms[0]] * 2, rel=2e-3)


@pytest.mark.parametrize(("fixed", "scales"), [(None, [64, 256, 256, 1024]), (32, [32] * 4)])
def test_the_scale_grows_unless_it_is_fixed(fixed, scales):
    settings = {"loss_scale": 64, "loss_scale_interval": 2, "loss_scale_growth": 4, "fixed_loss_scale": fixed}
    with updater_for(tiny_model(), dtype="float16", **settings) as (updater, precision):
        assert [updater.update(MICRO_BATCHES, COUNT) and precision.loss_scale for _ in range(4)] == scales


def test_the_environment_cannot_change_the_accumulation(monkeypatch):
    monkeypatch.setenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "7")
    with updater_for(tiny_model()) as (updater, _):
        assert updater.accelerator.gradient_accumulation_steps == len(MICRO_BATCHES)


def test_choosing_the_dtype(monkeypatch):
    cpu, gpu = torch.device("cpu"), torch.device("cuda")
    assert (choose_dtype("auto", cpu), choose_dtype("auto", gpu)) == ("float32", "float16")
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    assert (choose_dtype("auto", cpu), choose_dtype("float32", cpu)) == ("bfloat16", "float32")
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    with pytest.raises(MindlingError, match="--dtype float16"):
        choose_dtype("bfloat16", gpu)


def test_adamw_is_fused_and_spares_embeddings_and_norms():
    model = tiny_model(qk_norm=True)
    optimizer = build_optimizer(model, standard())
    decay = {weight: group["weight_decay"] for group in optimizer.param_groups for weight in group["params"]}
    assert all(decay[weight] == (0.1 if "_proj" in name else 0) for name, weight in model.named_parameters())
    assert (optimizer.defaults["fused"], optimizer.defaults["betas"]) == (True, (0.9, 0.95))


def test_muon_agrees_with_torch():
    model = tiny_model()
    theirs = copy.deepcopy(model)
    start = copy.deepcopy(model.state_dict())
    matrices = [weight for name, weight in theirs.named_parameters() if "_proj" in name]
    rest = [weight for name, weight in theirs.named_parameters() if "_proj" not in name]
    as_theirs = {"learning_rate": 0.01, "embedding_lr_factor": 1, "weight_decay": 0.1, "beta1": 0.9}
    optimizers = [
        build_optimizer(model, standard(optimizer="muon", **as_theirs)),
        torch.optim.Muon(matrices, lr=0.01, weight_decay=0.1),
        torch.optim.AdamW(rest, lr=0.01, betas=(0.9, 0.95), weight_decay=0),
    ]
    for _ in range(3):
        for ours, other in zip(model.parameters(), theirs.parameters(), strict=True):
            ours.grad = torch.randn_like(ours)
            other.grad = ours.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for name, other in theirs.state_dict().items():
        # torch orthogonalises in bf16.
        assert (model.state_dict()[name] - other).norm() < 0.05 * (other - start[name]).norm()
    assert torch.equal(orthogonalise(torch.zeros(1, 4, 3)), torch.zeros(1, 4, 3))


def test_adafactor_agrees_with_torch_and_goes_on_from_its_state():
    model = tiny_model()
    ours, other = build_optimizer(model, standard(optimizer="adafactor")), copy.deepcopy(model)
    twins = dict(zip(model.parameters(), other.parameters(), strict=True))
    groups = [{**group, "params": [twins[weight] for weight in group["params"]]} for group in ours.param_groups]
    theirs = torch.optim.Adafactor(groups)
    for step in range(6):
        for weight, twin in twins.items():
            weight.grad = torch.randn_like(weight) * 10.0 ** (step % 3 - 4)
            twin.grad = weight.grad.clone()
        ours.step(), theirs.step()
        torch.testing.assert_close(model.state_dict(), other.state_dict(), atol=1e-6, rtol=0)
        if step == 2:  # As when a stored run is resumed.
            ours.load_state_dict(ours.state_dict() | {"state": copy.deepcopy(theirs.state_dict()["state"])})


def test_lion_takes_the_steps_that_are_worked_out_by_hand():
    weight = torch.nn.Parameter(torch.tensor([1.0, 1.0, -2.0]))
    lion = Lion([weight], {"lr": 0.1, "betas": (0.9, 0.5), "weight_decay": 0.5})
    # The second gradient turns the first weight round, but is too small to outweigh the second one's momentum.
    for gradient, expected in (([4.0, 4.0, -0.01], [0.85, 0.85, -1.8]), ([-30.0, -10.0, 0.0], [0.9075, 0.7075, -1.61])):
        weight.grad = torch.tensor(gradient)
        lion.step()
        assert weight.tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("settings", "factors"),
    [
        ({}, {1: 0.1, 10: 1, 55: 0.55, 100: 0.1}),
        ({"warmup_steps": 20}, {5: 0.25, 20: 1, 60: 0.55, 100: 0.1}),
        ({"warmup_steps": 500}, {100: 0.2}),
        (
            {"schedule": "flat", "warmup_fraction": 0, "decay_fraction": 0.5, "final_lr_fraction": 0},
            {1: 1, 50: 1, 75: 0.5, 100: 0},
        ),
    ],
)
def test_the_schedule(settings, factors):
    options = standard(**settings)
    assert {step: rate_factor(options, step, step / 100) for step in factors} == pytest.approx(factors)


def test_the_first_limit_ends_the_run():
    assert standard().share_of_run(tokens=0, steps=9, epochs=0.25, seconds=9) == 0.25
    assert standard(max_steps=10).share_of_run(tokens=0, steps=5, epochs=7, seconds=9) == 0.5
    assert standard(max_steps=10, max_minutes=1, epochs=2).share_of_run(tokens=0, steps=5, epochs=1, seconds=45) == 0.75


def test_a_warm_up_in_steps_needs_no_clock():
    assert rate_factor(standard(warmup_steps=100, max_minutes=5), step=1, progress=0.0) == 0.01


@pytest.mark.parametrize("rows", [0, 700])
def test_the_chunked_loss_is_torchs_cross_entropy(rows):
    torch.manual_seed(0)
    inputs = torch.randn(rows, 8, requires_grad=True), torch.randn(9000, 8, requires_grad=True)
    targets, scales = torch.randint(0, 9000, (rows,)), torch.randn(rows)
    ours, theirs = cross_entropy(*inputs, targets), F.cross_entropy(F.linear(*inputs), targets, reduction="none")
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        *(torch.autograd.grad(each, inputs, scales) for each in (ours, theirs)), atol=1e-4, rtol=0
    )


def test_totals_keep_a_figure_that_only_one_side_has():
    total = Totals({"loss": 2.0, "kl": 1.0}, count=2).add(Totals({"loss": 4.0, "reward": 8.0}, count=2)).add(Totals())
    assert total.means == {"loss": 1.5, "kl": 0.25, "reward": 2.0}


def test_the_best_evaluation_follows_the_declared_figure():
    class ByAccuracy(Preference):
        ranked_by = "reward_accuracy"

    evaluations = [{"val_loss": 0.5, "val_reward_accuracy": 0.6}, {"val_loss": 0.6, "val_reward_accuracy": 0.7}]
    assert [min(evaluations, key=kind(tiny_model(), 0.1).score) for kind in (Preference, ByAccuracy)] == evaluations


@pytest.mark.parametrize("kind", STAGE_OPTIONS.values())
def test_every_number_option_has_bounds(kind):
    hints = get_type_hints(kind)
    numbers = {each.name for each in fields(kind) if {int, float} & {hints[each.name], *get_args(hints[each.name])}}
    checked_elsewhere = {"data_weights", "reward_weights", *SHAPE_FLAGS, *EXPERT_FLAGS}
    assert numbers - bounds_of(kind).keys() <= checked_elsewhere
