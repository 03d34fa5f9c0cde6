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
    # Decay would pull embeddings and norms toward zero, where they mean nothing.
    groups: list[dict[str, Any]] = [
        {"params": [w for name, w in trained.items() if name in in_blocks], "weight_decay": options.weight_decay},
        {"params": [w for name, w in trained.items() if name not in in_blocks], "weight_decay": 0.0},
    ]
    groups[0] |= {"peak_lr": options.peak_rate, "block_matrices": True}
    groups[1] |= {"peak_lr": options.peak_rate * options.embedding_lr_factor, "block_matrices": False}
    groups = [group | {"lr": group["peak_lr"]} for group in groups if group["params"]]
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
