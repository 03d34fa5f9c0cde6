"""The learning rate as a function of how far the run has come."""

import math

from torch.optim import Optimizer

from mindling.train.recipe import Recipe


def rate_factor(recipe: Recipe, step: int, progress: float) -> float:
    """The share of the peak rate for update number `step`, which brings the run to `progress`.

    The rate rises at first, because the optimizer's averages are still poor and large steps would blow the run up.
    It falls at the end, so that the noise of single batches settles out of the weights.
    """
    if recipe.warmup_steps and step <= recipe.warmup_steps:
        return step / recipe.warmup_steps
    warmup = recipe.warmup_fraction if recipe.warmup_steps is None else progress * recipe.warmup_steps / step
    if warmup and progress <= warmup:
        return progress / warmup
    if recipe.schedule == "cosine":
        height = (1 + math.cos(math.pi * (progress - warmup) / (1 - warmup))) / 2
    else:
        height = min(1.0, (1 - progress) / min(recipe.decay_fraction, 1 - warmup))
    return recipe.final_lr_fraction + (1 - recipe.final_lr_fraction) * height


def set_rate(optimizer: Optimizer, factor: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = group["peak_lr"] * factor
