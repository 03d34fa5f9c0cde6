"""A few uneven micro-batches, and a real Accelerator to update a model with them."""

from contextlib import contextmanager

import numpy as np

from mindling.train.data.batching.batches import Batch
from mindling.train.data.rows.examples import Tokens
from mindling.train.hardware.precision import Precision
from mindling.train.hardware.processes import build_accelerator, joined
from mindling.train.objectives import NextToken
from mindling.train.optim.build import build_optimizer
from mindling.train.options import PretrainOptions
from mindling.train.options.facts import DataFacts, MachineKind, Origin
from mindling.train.recipe import choose
from mindling.train.update import WeightUpdater


def example(length, untrained=1):
    return (Tokens(np.random.RandomState(length).randint(3, 300, length), np.arange(length) >= untrained),)


GROUPS = [[example(3)], [example(64), example(61), example(50, untrained=20)], [], [example(9), example(2)]]
MICRO_BATCHES = [Batch.of(group, 64) for group in GROUPS]
COUNT = sum(len(batch.targets) for batch in MICRO_BATCHES)


def recipe_of(options):
    """What the standard recipe makes of these flags, on a large corpus."""
    machine = MachineKind(dtype="float32" if options.dtype == "auto" else options.dtype)
    return choose(options.filled(fit_to_data=False), DataFacts(bytes=1e9), machine, Origin())


def standard(**settings):
    return recipe_of(PretrainOptions(**settings))


@contextmanager
def updater_for(model, optimizer=None, optimizer_name="adamw", **settings):
    options = PretrainOptions(
        **{"accumulation_steps": len(MICRO_BATCHES), "dtype": "float32", "optimizer": optimizer_name} | settings
    )
    recipe = recipe_of(options)
    with joined() as processes:
        accelerator = build_accelerator(options, recipe, processes.device, [])
        updater = WeightUpdater(
            accelerator, NextToken(model), optimizer or build_optimizer(model, recipe), options.grad_clip
        )
        yield updater, Precision(accelerator, updater.prepared, options, recipe.dtype)
