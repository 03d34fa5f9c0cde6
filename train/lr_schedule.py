"""The learning rate as a function of how far the run has come."""

import math

from mindling.train.options import TrainOptions


def share_of_run(options: TrainOptions, steps: int, epochs: float, seconds: float) -> float:
    """From 0 to 1. The first limit that is reached ends the run."""
    limits = [(steps, options.max_steps), (epochs, options.epoch_limit), (seconds / 60, options.max_minutes)]
    return min(1.0, max(done / limit for done, limit in limits if limit is not None))


def rate_factor(options: TrainOptions, step: int, progress: float) -> float:
    """The share of the peak rate for update number `step`, which brings the run to `progress`."""
    if options.warmup_steps and step <= options.warmup_steps:
        return step / options.warmup_steps
    warmup = options.warmup_fraction if options.warmup_steps is None else progress * options.warmup_steps / step
    if warmup and progress <= warmup:
        return progress / warmup
    if options.schedule == "cosine":
        height = (1 + math.cos(math.pi * (progress - warmup) / (1 - warmup))) / 2
    else:
        height = min(1.0, (1 - progress) / min(options.decay_fraction, 1 - warmup))
    return options.final_lr_fraction + (1 - options.final_lr_fraction) * height
