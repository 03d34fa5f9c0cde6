"""Choosing the number format, and steering the loss scale that fp16 needs."""

import os
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn

from mindling.errors import MindlingError
from mindling.train.hardware import cpu
from mindling.train.hardware.deepspeed import parallelism_of
from mindling.train.options.groups import PrecisionOptions

MIXED_PRECISION = {"float16": "fp16", "bfloat16": "bf16", "float32": "no"}
FALLBACK_SCALE = 1024.0
# Every CUDA card has float16. Intel's cards may lack the float64 that the loss scaler uses, and bfloat16 needs no
# scaler. torch uses Apple's GPUs from macOS 14 on, and that is the version that brought them bfloat16.
SUITED_DTYPES = {"cuda": "float16", "xpu": "bfloat16", "mps": "bfloat16", "cpu": "float32"}
# In a narrower model, the matrix products are too small a part of the work to repay converting for them.
NARROWEST_FOR_CPU_BF16 = 96


def choose_dtype(requested: str, device: torch.device, width: int = 0) -> str:
    """`width` is the model's hidden size."""
    launcher = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if requested == "auto" and launcher == "fp8":
        raise MindlingError("The launcher asks for fp8, which is not supported. Pass --dtype float16 or bfloat16.")
    dtype = requested
    if requested == "auto":
        dtype = {"fp16": "float16", "bf16": "bfloat16"}.get(launcher) or _suited_dtype(device, width)
    if dtype == "bfloat16" and device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        raise MindlingError("This GPU has no bfloat16, which came with the RTX 30 series. Pass --dtype float16.")
    return dtype


def _suited_dtype(device: torch.device, width: int) -> str:
    # The instructions may be there, and torch's build still have no kernels that use them.
    if device.type == "cpu" and width >= NARROWEST_FOR_CPU_BF16 and cpu.has_native_bf16() and _has_bf16_kernels():
        return "bfloat16"
    return SUITED_DTYPES[device.type]


def _has_bf16_kernels() -> bool:
    return bool(torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def scaler_settings(options: PrecisionOptions) -> dict[str, Any]:
    return {
        "init_scale": options.loss_scale,
        "growth_interval": options.loss_scale_interval,
        "growth_factor": options.loss_scale_growth,
        "backoff_factor": options.loss_scale_backoff,
    }


class Precision:
    """The precision that a run is in now, which the guard may have changed from the one it began in."""

    def __init__(self, accelerator: Accelerator, prepared: nn.Module, options: PrecisionOptions, dtype: str) -> None:
        self.accelerator, self.prepared, self.dtype = accelerator, prepared, dtype
        self.parallelism, self.scale_is_fixed = parallelism_of(accelerator), False
        if options.fixed_loss_scale is not None:
            self.fix_scale(options.fixed_loss_scale)

    @property
    def loss_scale(self) -> float | None:
        if self.dtype != "float16":
            return None
        return self.parallelism.read_loss_scale(self.accelerator, self.prepared)

    def fix_scale(self, scale: float) -> None:
        """The scaler stays in place, since it is also what skips an update that overflowed."""
        self.scale_is_fixed = True
        if (scaler := self.accelerator.scaler) is not None:
            scaler.load_state_dict(scaler.state_dict() | {"scale": scale, "growth_factor": 1.0, "backoff_factor": 1.0})

    def fall_back(self, fallback: str | None) -> None:
        if self.parallelism.is_sharded:
            return
        if fallback == "fixed scale" and self.dtype == "float16" and not self.scale_is_fixed:
            self.fix_scale(FALLBACK_SCALE)
        elif fallback == "float32":
            # `prepare` wrapped `forward` in autocast, and this takes the wrapper off.
            self.accelerator.unwrap_model(self.prepared, keep_fp32_wrapper=False)
            self.fix_scale(1.0)
            self.dtype = "float32"

    def state(self) -> dict[str, Any]:
        if self.scale_is_fixed:
            return {}
        return self.parallelism.scaler_state(self.accelerator, self.prepared)

    def restore(self, state: dict[str, Any]) -> None:
        if state and not self.scale_is_fixed:
            self.parallelism.restore_scaler(self.accelerator, self.prepared, **state)
