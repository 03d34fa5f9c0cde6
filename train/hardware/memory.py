"""How much memory a run uses and may use, and recognising that it has run out."""

import gc
import os
import platform

import psutil
import torch

from mindling.model.config import ModelConfig

# For the desktop, and for what CUDA's libraries allocate behind torch's back.
SPARE_CARD_BYTES = 2**29
# A laptop's memory also holds the system and a browser, and a backward pass needs more than the forward pass keeps.
USABLE_SHARE = 0.4


def refuse_to_swap(device: torch.device) -> None:
    """On a Mac and on Windows a full GPU spills into slower memory, and the run crawls. An error can be cured."""
    is_windows = platform.system() == "Windows" or "microsoft" in platform.release().lower()  # The second is WSL.
    if device.type == "mps" and "PYTORCH_MPS_HIGH_WATERMARK_RATIO" not in os.environ:
        torch.mps.set_per_process_memory_fraction(1.0)  # Of what macOS recommends. torch would allow 1.7.
    elif device.type == "cuda" and is_windows:
        free, total = torch.cuda.mem_get_info(device)
        usable = max(free + torch.cuda.memory_reserved(device) - SPARE_CARD_BYTES, free / 2)
        torch.cuda.set_per_process_memory_fraction(usable / total, device)


def usable_bytes(device: torch.device) -> float | None:
    """What training may take of a memory that it shares with the system. None for a card that has its own."""
    return USABLE_SHARE * psutil.virtual_memory().total if device.type in ("cpu", "mps") else None


def activation_bytes(config: ModelConfig, half_precision: bool, checkpointing: bool) -> int:
    """About what the forward pass keeps for the backward pass, for each position of a micro-batch."""
    size = 2 if half_precision else 4
    wide = 4 * config.intermediate_size * (config.num_experts_per_tok if config.num_experts else 1)
    block = size * (wide + 7 * config.num_attention_heads * config.head_size) + 4 * 4 * config.hidden_size
    layers = config.num_hidden_layers
    return (block + layers * 4 * config.hidden_size if checkpointing else layers * block) + size * config.vocab_size


def memory_gb(device: torch.device, with_graphs: bool = False) -> float:
    """The peak on a GPU; on a CPU or an Apple chip, what the process holds now."""
    if with_graphs and device.type == "cuda":  # Between replays, the graphs' memory does not count as allocated.
        used = torch.cuda.max_memory_reserved(device)
    elif device.type in ("cuda", "xpu"):
        used = torch.get_device_module(device).max_memory_allocated(device)
    else:
        used = torch.mps.driver_allocated_memory() if device.type == "mps" else psutil.Process().memory_info().rss
    return float(used) / 2**30


def memory_share(device: torch.device) -> float:
    if device.type not in ("cuda", "xpu"):
        return 0.0
    return memory_gb(device) * 2**30 / float(torch.get_device_module(device).get_device_properties(device).total_memory)


def free_cached_memory(device: torch.device) -> None:
    gc.collect()
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


def is_out_of_memory(error: Exception) -> bool:
    signs = ("out of memory", "can't allocate memory", "not enough memory", "_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in str(error) for sign in signs)
