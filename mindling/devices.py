"""Choosing the device that a model runs on."""

import os
from typing import TYPE_CHECKING, Literal, get_args

from mindling.cards import card_problem
from mindling.console import warn
from mindling.errors import MindlingError

if TYPE_CHECKING:
    import torch

DeviceName = Literal["auto", "cpu", "cuda", "mps", "xpu"]


def choose_device(name: str = "auto") -> "torch.device":
    """`auto` follows the launcher's `use_cpu`, then $MINDLING_DEVICE, and otherwise takes a GPU that torch can use."""
    import torch

    if name == "auto":
        launched_on_cpu = os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("true", "1")
        name = "cpu" if launched_on_cpu else os.environ.get("MINDLING_DEVICE") or name
    if name not in get_args(DeviceName):
        raise MindlingError(f"There is no device {name!r}. Choose one of {', '.join(get_args(DeviceName))}.")
    if name == "cpu":
        return torch.device("cpu")
    found, problem = usable_device()
    if name not in ("auto", found):
        advice = problem or f"The device that torch can use here is {found}. `mindling doctor` tells more."
        raise MindlingError(f"--device {name} cannot be used. {advice}")
    if problem:
        warn(f"Using the CPU. {problem}")
    return torch.device(found)


def usable_device() -> tuple[str, str | None]:
    """The best device that works, and if that is the CPU although there is a GPU, the cause and the cure."""
    import torch
    from accelerate import utils

    # ROCm's builds of torch answer as CUDA. Accelerate only counts the cards; torch also sees whether CUDA can start.
    checks = {
        "cuda": lambda: utils.is_cuda_available() and torch.cuda.is_available(),
        "mps": utils.is_mps_available,
        "xpu": utils.is_xpu_available,
    }
    found = next((name for name, is_available in checks.items() if is_available()), "cpu")
    problem = card_problem(found)
    return "cpu" if problem else found, problem


def caches_every_shape(device: "torch.device") -> bool:
    """Apple's GPU builds a program for each new shape of a tensor and never frees it, so shapes have to recur."""
    return device.type == "mps"


def device_label(device: "torch.device") -> str:
    import torch

    if device.type in ("cuda", "xpu"):
        return str(torch.get_device_module(device).get_device_name(device))
    return "Apple GPU (MPS)" if device.type == "mps" else f"CPU, threads: {torch.get_num_threads()}"
