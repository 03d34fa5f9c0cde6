"""Building the optimizer, and deciding which weights each setting applies to."""

from typing import Any

import torch
from torch.optim import Optimizer

from mindling.model.gpt import GPT
from mindling.train.optim.adafactor import Adafactor
from mindling.train.optim.lion import Lion
from mindling.train.optim.muon import Muon
from mindling.train.options.groups import OptimizerOptions
from mindling.train.options.resolve import USUAL_BETA2


def build_optimizer(model: GPT, options: OptimizerOptions, dtype: str = "float32") -> Optimizer:
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    in_blocks = {name for name, weight in trained.items() if name.startswith("layers.") and weight.ndim == 2}
    # Decay would pull the norms' weights toward zero, where they mean nothing.
    decayed = {name for name in trained.keys() - in_blocks if options.embedding_decay and trained[name].ndim == 2}
    outer_rate = options.peak_rate * options.embedding_lr_factor
    groups: list[dict[str, Any]] = [
        {
            "params": [weight for name, weight in trained.items() if name in names],
            "lr": rate,
            "peak_lr": rate,
            "weight_decay": decay,
            "block_matrices": names is in_blocks,
        }
        for names, rate, decay in (
            (in_blocks, options.peak_rate, options.weight_decay),
            (trained.keys() - in_blocks - decayed, outer_rate, 0.0),
            (decayed, outer_rate, options.embedding_decay),
        )
        if names
    ]
    optimizer = _optimizer(groups, options, dtype)
    if model.device.type == "mps":
        # Apple's fused kernels take no word of an overflow, so there the loss scaler skips the step itself.
        vars(optimizer)["_step_supports_amp_scaling"] = False
    return optimizer


def _optimizer(groups: list[dict[str, Any]], options: OptimizerOptions, dtype: str) -> Optimizer:
    betas = (options.beta1, USUAL_BETA2 if options.beta2 is None else options.beta2)
    match options.optimizer:
        case "adamw":
            # AdamW divides each weight's mean gradient by the root of its mean squared gradient, so every weight
            # moves by about the learning rate. Fused, all the weights take one kernel.
            return torch.optim.AdamW(groups, betas=betas, eps=options.eps, fused=True)
        case "muon":
            settings = {"betas": betas, "eps": options.eps, "momentum": options.muon_momentum, "foreach": True}
            return Muon(groups, settings, cpu_dtype=torch.bfloat16 if dtype == "bfloat16" else torch.float32)
        case "lion":
            return Lion(groups, {"betas": betas, "foreach": True})
        case "adafactor":
            return Adafactor(groups, {"foreach": True})
