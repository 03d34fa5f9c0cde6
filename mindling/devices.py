"""Choosing the device that a model runs on, and telling why torch cannot use a card that the machine has."""

import os
import platform
import shutil
import subprocess
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, get_args

from mindling.console import shell_command, warn
from mindling.errors import MindlingError

if TYPE_CHECKING:
    import torch

DeviceName = Literal["auto", "cpu", "cuda", "mps", "xpu"]
# torch's CUDA builds, newest first, with the compute capabilities that each serves.
BUILDS = {"cu130": range(75, 130), "cu126": range(50, 100)}
# For each major version of CUDA.
OLDEST_DRIVERS = {13: 580, 12: 525, 11: 450}
OTHER_BUILDS_PAGE = "https://pytorch.org/get-started/locally/"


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


@dataclass(frozen=True)
class NvidiaCard:
    name: str
    capability: int
    """86 for compute capability 8.6."""
    driver: int


def card_problem(found: str) -> str | None:
    """`found` is the device that torch offers. It may offer a card for which it has no kernels."""
    import torch

    if found == "cuda" and torch.version.cuda:
        major, minor = torch.cuda.get_device_capability()
        # `sm_86` is machine code for the 8.x cards from 8.6 on. `compute_86` is compiled for any later card.
        targets = [
            (kind, int(number.rstrip("af"))) for kind, number in (a.split("_") for a in torch.cuda.get_arch_list())
        ]
        if not targets or any(
            at <= 10 * major + minor and (kind == "compute" or at // 10 == major) for kind, at in targets
        ):
            return None
        driver = min((card.driver for card in nvidia_cards()), default=0) or OLDEST_DRIVERS[12]
        card = NvidiaCard(torch.cuda.get_device_name(), 10 * major + minor, driver)
        return f"This build of torch has no kernels for the {card.name}. {_cure(card)}"
    if found != "cpu" or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):  # The user has hidden the cards.
        return None
    if cards := nvidia_cards():
        return _nvidia_problem(cards[0], torch.version.cuda)
    return _other_problem()


def nvidia_cards() -> list[NvidiaCard]:
    """From the driver's own tool, which sees the cards that torch does not."""
    query = ["nvidia-smi", "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"]
    try:
        lines = subprocess.run(query, capture_output=True, text=True, errors="replace", timeout=20, check=True).stdout
        rows = [line.rsplit(", ", 2) for line in lines.splitlines()]
        return [
            NvidiaCard(name, round(10 * float(level)), int(driver.partition(".")[0])) for name, level, driver in rows
        ]
    except (OSError, subprocess.SubprocessError, ValueError):
        return []


def _nvidia_problem(card: NvidiaCard, cuda: str | None) -> str:
    if cuda is None:
        return f"This build of torch has no CUDA, so it cannot use the {card.name}. {_cure(card)}"
    if card.driver < (needed := OLDEST_DRIVERS.get(int(cuda.partition(".")[0]), 0)):
        return (
            f"The {card.name} has driver {card.driver}, and this build of torch needs {needed} or newer. {_cure(card)}"
        )
    return (
        f"torch has CUDA {cuda}, but does not see the {card.name}. "
        "Check CUDA_VISIBLE_DEVICES, and if the driver has just been updated, restart the machine."
    )


def _cure(card: NvidiaCard) -> str:
    builds = {name: OLDEST_DRIVERS[int(name[2:4])] for name, serves in BUILDS.items() if card.capability in serves}
    if not builds:
        return f"No build that Mindling knows serves compute capability {card.capability / 10}. See {OTHER_BUILDS_PAGE}"
    if fitting := [name for name, driver in builds.items() if card.driver >= driver]:
        return f"Run:\n  {_install(fitting[0])}"
    name, driver = next(iter(builds.items()))
    return f"Update NVIDIA's driver to {driver} or newer, and then run:\n  {_install(name)}"


def _other_problem() -> str | None:
    if shutil.which("nvidia-smi"):
        return "NVIDIA's driver is installed, but lists no card. Run `nvidia-smi` to see why, and update the driver."
    if shutil.which("rocm-smi") or shutil.which("amd-smi"):
        return (
            f"ROCm is installed, but torch sees no AMD card. Install the ROCm build of torch from {OTHER_BUILDS_PAGE}"
        )
    if shutil.which("xpu-smi"):
        return f"Intel's GPU tools are installed, but torch sees no Intel card. Run:\n  {_install('xpu')}"
    if platform.system() == "Darwin" and platform.machine() == "arm64":
        return "torch cannot use this Mac's GPU. Update macOS to 14 or newer."
    return None


def _install(build: str) -> str:
    import torch

    # With the build in the version, pip does not take the installed one for good enough.
    version, index = torch.__version__.partition("+")[0], f"https://download.pytorch.org/whl/{build}"
    return shell_command([sys.executable, "-m", "pip", "install", f"torch=={version}+{build}", "--index-url", index])
