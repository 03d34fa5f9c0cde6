"""Building the optimizer, and deciding which weights each setting applies to."""

from typing import Any

import torch
from torch.optim import Optimizer

from mindling.model.gpt import GPT
from mindling.train.optim.adafactor import Adafactor
from mindling.train.optim.lion import Lion
from mindling.train.optim.muon import Muon
from mindling.train.optim.normed import EMBEDDING_RATE_FACTOR, norm_embedding
from mindling.train.optim.normuon import NorMuon
from mindling.train.recipe import Recipe


def build_optimizer(model: GPT, recipe: Recipe) -> Optimizer:
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    in_blocks = {name for name, weight in trained.items() if name.startswith("layers.") and weight.ndim == 2}
    normed = trained.keys() & {"embed_tokens.weight"} if recipe.architecture == "normed" else set()
    outer = trained.keys() - in_blocks - normed
    # Decay would pull the norms' weights toward zero, where they mean nothing.
    decayed = {name for name in outer if recipe.embedding_decay and trained[name].ndim == 2}
    outer_rate = recipe.learning_rate * recipe.embedding_lr_factor
    groups: list[dict[str, Any]] = [
        {
            "params": [weight for name, weight in trained.items() if name in names],
            "lr": rate,
            "peak_lr": rate,
            "weight_decay": decay,
            "block_matrices": names is in_blocks,
        }
        for names, rate, decay in (
            (in_blocks, recipe.learning_rate, recipe.weight_decay),
            (outer - decayed, outer_rate, 0.0),
            (decayed, outer_rate, recipe.embedding_decay),
            (normed, outer_rate * EMBEDDING_RATE_FACTOR, 0.0),
        )
        if names
    ]
    optimizer = _optimizer(groups, recipe)
    if normed:
        optimizer.register_step_post_hook(lambda *_: norm_embedding(model))
    if model.device.type == "mps":
        # Apple's fused kernels take no word of an overflow, so there the loss scaler skips the step itself.
        vars(optimizer)["_step_supports_amp_scaling"] = False
    return optimizer


def _optimizer(groups: list[dict[str, Any]], recipe: Recipe) -> Optimizer:
    betas = (recipe.beta1, recipe.beta2)
    match recipe.optimizer:
        case "adamw":
            # AdamW divides each weight's mean gradient by the root of its mean squared gradient, so every weight
            # moves by about the learning rate. Fused, all the weights take one kernel.
            return torch.optim.AdamW(groups, betas=betas, eps=recipe.eps, fused=True)
        case "muon":
            settings = {"betas": betas, "eps": recipe.eps, "momentum": recipe.muon_momentum, "foreach": True}
            kind = NorMuon if recipe.normuon else Muon
            return kind(groups, settings, cpu_dtype=torch.bfloat16 if recipe.dtype == "bfloat16" else torch.float32)
        case "lion":
            return Lion(groups, {"betas": betas, "foreach": True})
        case "adafactor":
            return Adafactor(groups, {"foreach": True})
