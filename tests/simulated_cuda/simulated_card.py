"""The Python half of the simulated card: `torch.cuda`, and the few operations that differ between CUDA and a CPU.

It poses as an RTX 3090, or with SIMULATED_CAPABILITY=75 as a T4. docs/machines.md says what it can show.
"""

import ctypes
import os
import warnings
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import building

# Before torch, which looks for CUDA's hooks only once.
CARD = ctypes.CDLL(building.library())
CARD.end_log.restype = ctypes.c_char_p

import torch  # noqa: E402

OVERRIDES = torch.library.Library("aten", "IMPL")
PROPERTIES = SimpleNamespace(
    name="Simulated card",
    major=8,
    minor=6,
    total_memory=24 << 30,
    multi_processor_count=82,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=1536,
    max_threads_per_block=1024,
    warp_size=32,
    gcnArchName="",
    L2_cache_size=6 << 20,
    shared_memory_per_block=49152,
    shared_memory_per_block_optin=101376,
    shared_memory_per_multiprocessor=102400,
)


@contextmanager
def counting():
    """Afterwards, `.launches` and `.waits` say how often each operation did that inside the block."""
    counts = SimpleNamespace(launches=Counter(), waits=Counter())
    CARD.start_log()
    yield counts
    for kind, name in map(str.split, CARD.end_log().decode().splitlines()):
        (counts.waits if kind == "wait" else counts.launches)[name] += 1


def pose_as(capability):
    PROPERTIES.major, PROPERTIES.minor = divmod(capability, 10)


def install():
    CARD.install()
    pose_as(int(os.environ.get("SIMULATED_CAPABILITY", "86")))
    _answer_for_the_driver()
    torch.cuda.CUDAGraph, torch.cuda.graph = _Graph, _capturing
    torch.cuda.Stream = type("Stream", (torch.cuda.Stream,), {"__new__": lambda *_: None})
    torch.Tensor.pin_memory = lambda self: self.clone()
    torch.Tensor.__deepcopy__ = lambda self, _: self.detach().clone().requires_grad_(self.requires_grad)
    # Triton's kernels cannot run here. Both passes are still traced, and the traced operations are what runs.
    torch.compile = partial(torch.compile, backend="aot_eager")
    for key in ("AutogradCUDA", "CUDA"):
        OVERRIDES.impl("scaled_dot_product_attention", _attention, key)
    with warnings.catch_warnings(action="ignore"):  # That these are overridden.
        for name in ("_softmax", "_log_softmax"):
            OVERRIDES.impl(name, partial(_softmax, getattr(torch.ops.aten, name)), "CUDA", allow_override=True)


def _answer_for_the_driver():
    ignored = ("init", "_lazy_init", "set_device", "empty_cache", "manual_seed", "manual_seed_all", "set_rng_state")
    zero = ("current_device", "_exchange_device", "_maybe_exchange_device", "max_memory_allocated")
    constants = {
        **dict.fromkeys((*ignored, "current_stream", "graph_pool_handle")),
        **dict.fromkeys((*zero, "max_memory_reserved"), 0),
        "is_available": True,
        "is_initialized": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "get_device_name": PROPERTIES.name,
        "get_device_properties": PROPERTIES,
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        "stream": nullcontext(),
    }
    for name, value in constants.items():
        setattr(torch.cuda, name, lambda *_, answer=value, **__: answer)
    torch.cuda.get_device_capability = lambda *_: (PROPERTIES.major, PROPERTIES.minor)
    torch.cuda.is_bf16_supported = lambda including_emulation=True: including_emulation or PROPERTIES.major >= 8
    torch.cuda.set_sync_debug_mode = lambda mode: CARD.refuse_waits(mode == "error")
    torch.cuda.synchronize = lambda *_: CARD.add_to_log(b"wait synchronize")


class _Graph:
    def replay(self):
        CARD.replay(self.number)


@contextmanager
def _capturing(graph, *_, **__):
    graph.number = CARD.begin_capture()
    try:
        yield
    finally:
        CARD.end_capture()


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """Refuses what would send some card to its slow attention kernel."""
    assert query.shape[1] == key.shape[1], "shared heads"
    assert query.dtype == key.dtype == value.dtype, "mixed types"
    assert query.stride(3) == key.stride(3) == value.stride(3) == 1, "a head that is not contiguous"
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype)
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return flash(query, key, value, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)[0]


def _softmax(operation, x, dim, half_to_float):
    """Only CUDA's kernels read fp16 and write fp32."""
    x = x.float() if half_to_float else x
    return operation.out(x, dim, False, out=torch.empty(x.shape, dtype=x.dtype, device=x.device))
