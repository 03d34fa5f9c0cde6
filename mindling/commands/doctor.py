"""`mindling doctor`: what this machine and its build of torch can do, and how to cure what they cannot."""

import platform
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mindling.devices import device_label, nvidia_cards, usable_device
from mindling.program import parse_flags

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, kw_only=True)
class Options:
    """Show what this machine can train with. It exits with code 1 if there is a GPU that torch cannot use."""


def main(args: Sequence[str]) -> None:
    parse_flags(Options, args, "mindling doctor")

    import psutil
    import torch

    from mindling.model.config import PRESETS
    from mindling.train.hardware import cpu
    from mindling.train.hardware.precision import choose_dtype

    name, problem = usable_device()
    device, version = torch.device(name), torch.version
    builds = {"CUDA": version.cuda, "ROCm": version.hip, "XPU": getattr(version, "xpu", None)}
    build = next((f"{kind} {number}" for kind, number in builds.items() if number), None)
    cards = [
        f"{card.name} (compute capability {card.capability / 10}, driver {card.driver})" for card in nvidia_cards()
    ]
    torch.set_num_threads(cpu.default_threads())
    build = build or ("MPS" if torch.backends.mps.is_built() else "the CPU alone")
    bfloat16 = "native" if cpu.has_native_bf16() else "emulated"
    lines = {
        "System": f"{platform.system()} {platform.machine()}, Python {platform.python_version()}",
        "Processor": f"cores: {cpu.cores_per_process()}, bfloat16: {bfloat16}",
        "Memory": f"{psutil.virtual_memory().total / 2**30:.0f} GB",
        "torch": f"{torch.__version__}, built for {build}",
        "NVIDIA cards": "; ".join(cards) or "none found",
        "Trains on": device_label(device),
        "Precision": f"{choose_dtype('auto', device, PRESETS['26m'].hidden_size)}, for the 26m model",
        "CUDA graphs": "can be tried with --cuda_graphs" if name == "cuda" else "need an NVIDIA or AMD GPU",
    }
    for label, value in lines.items():
        print(f"{label:<13} {value}", flush=True)
    print(f"{'Compiling':<13} {try_compiling(device)}")
    print(f"\nProblem: {problem}" if problem else "\nNo problem was found.")
    if problem:
        sys.exit(1)


def try_compiling(device: "torch.device") -> str:
    import torch

    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except Exception as error:  # A missing compiler, Triton or header each raises something else.
        return f"does not work, so training goes without it ({str(error).strip().splitlines()[0]})"
    return "works"
