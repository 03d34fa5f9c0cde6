"""Making the most of the processor: its cores and its memory allocator."""

import ctypes
import os
import platform
from contextlib import suppress

import loky
import psutil
import torch

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # From glibc's malloc.h.
LAUNCHER_MARK = "ACCELERATE_MIXED_PRECISION"  # `accelerate launch` always sets this.


def cores_per_process() -> int:
    """A container sees all of its host's cores but may use only its quota, which loky allows for."""
    return max(1, int(loky.cpu_count(only_physical_cores=True)) // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


def default_threads() -> int:
    chosen = os.environ.get("OMP_NUM_THREADS")
    if chosen == "1" and LAUNCHER_MARK in os.environ:  # The launcher sets it to 1 when the user has not.
        chosen = _environment_before_the_launcher().get("OMP_NUM_THREADS")
    return torch.get_num_threads() if chosen else cores_per_process()


def _environment_before_the_launcher() -> dict[str, str]:
    with suppress(psutil.Error):
        for process in psutil.Process().parents():
            if LAUNCHER_MARK not in (environment := dict(process.environ())):
                return environment
    return {}


def use_cores(threads: int | None, device: torch.device) -> None:
    torch.set_num_threads(threads or default_threads())
    if device.type == "cpu":
        keep_freed_memory()


def tokenizer_threads(num_workers: int | None) -> int:
    return cores_per_process() if num_workers is None else max(1, num_workers)


def keep_freed_memory() -> None:
    """glibc returns each large tensor to the system, which then has to zero its pages again for the next one."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def return_unused_memory() -> None:
    """Small blocks settle in the memory that was kept, and leave gaps too short for a tensor. Those would pile up."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def has_native_bf16() -> bool:
    """Without these instructions torch emulates bf16, many times more slowly than fp32."""
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
