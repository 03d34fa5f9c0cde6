"""Checking that weights survive the number type they are about to be stored in."""

import torch

from mindling.errors import MindlingError
from mindling.model.gpt import GPT


def check_weights_fit(model: GPT, dtype: torch.dtype) -> None:
    for name, weight in model.state_dict().items():
        if not weight.isfinite().all():
            raise MindlingError(f"{name} holds NaN or infinity: the training diverged. Use an earlier checkpoint.")
        if (largest := weight.abs().max().item()) > torch.finfo(dtype).max:
            raise MindlingError(f"{name} reaches {largest:.3g}, which is too large for {dtype}. Use --dtype fp32.")
