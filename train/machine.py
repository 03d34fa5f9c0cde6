"""Making the most of the machine: its cores, its memory allocator and its compiler."""

import ctypes
import os
import platform
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from mindling.console import say
from mindling.model.gpt import GPT

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # From glibc's malloc.h.


def cores_per_process() -> int:
    cores = psutil.cpu_count(logical=False) or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    # A container sees all of its host's cores, but may use only its quota.
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, -(-quota // period))
    return max(1, int(cores) // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


def default_threads() -> int:
    # The launcher sets OMP_NUM_THREADS to 1 when the user has not, so there the variable tells us nothing.
    launched = "ACCELERATE_MIXED_PRECISION" in os.environ and os.environ.get("OMP_NUM_THREADS") == "1"
    return torch.get_num_threads() if "OMP_NUM_THREADS" in os.environ and not launched else cores_per_process()


def keep_freed_memory() -> None:
    """glibc returns each large tensor to the system, which then has to zero its pages again for the next one."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def compile_blocks(model: GPT) -> bool:
    """All blocks share one graph, with free sizes, so neither depth nor a new batch shape compiles again."""
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=model.device))
    except Exception as error:  # A missing compiler, Triton or header each raises something else.
        say(f"Training without compiling, which does not work here ({str(error).strip().splitlines()[0]}).")
        return False
    for block in model.layers:
        block.compile(dynamic=True)
    return True


def memory_gb(device: torch.device) -> float:
    """The peak on a GPU; on a CPU, what the process holds now."""
    used = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else psutil.Process().memory_info().rss
    return float(used) / 2**30


def memory_share(device: torch.device) -> float:
    if device.type != "cuda":
        return 0.0
    return memory_gb(device) * 2**30 / float(torch.cuda.get_device_properties(device).total_memory)


def is_out_of_memory(error: Exception) -> bool:
    signs = ("out of memory", "can't allocate memory", "not enough memory", "_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in str(error) for sign in signs)
