"""Compile the fast path's real Triton kernels for a T4 and an RTX 3090, and count a micro-batch's launches.

No kernel runs. This needs Triton, and so is not among the tests; docs/machines.md has the command.
"""

import argparse
import re
import runpy
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import simulated_card
import torch
import triton
from torch._dynamo.utils import counters
from torch._inductor import config, graph
from torch._inductor.runtime import triton_helpers, triton_heuristics
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from mindling.model.config import PRESETS
from mindling.model.gpt import GPT
from mindling.model.lora import add_lora
from mindling.train.hardware.compiling import Compiled
from mindling.train.hardware.graphs import FixedBatches, Shapes
from mindling.train.objectives import NextToken, Preference
from mindling.train.options import SFTOptions

CARDS = {"T4": 75, "RTX 3090": 86}
KERNEL = re.compile(r"async_compile\.triton\('(\w+)', '''(.*?)''', device_str", re.DOTALL)
LAUNCH = re.compile(r"^ +(?:(triton)_\w+\.run\(|extern_kernels\.(\w+)\(|\w+ = torch\.ops\.aten\.(\w+))", re.MULTILINE)


def generate_without_running(sources, lowering):
    """Takes the place of loading the compiler's code. Its results have the right shapes, and no values."""
    sources.append(code := lowering.codegen()[0].value)
    lowering.cache_key, lowering.cache_path, lowering.cache_linemap = "", "", []
    traced, launches = lowering.orig_gm.graph, ["".join(names) for names in LAUNCH.findall(code)]
    inputs = [node.meta.get("val") for node in traced.find_nodes(op="placeholder")]
    outputs = [each.meta["val"] if isinstance(each, torch.fx.Node) else each for each in traced.output_node().args[0]]

    def call(arguments):
        sizes = {s.node.expr: n for s, n in zip(inputs, arguments, strict=True) if isinstance(s, torch.SymInt)}

        def made(value):
            if isinstance(value, torch.Tensor):
                shape, strides = [*map(made, value.shape)], [*map(made, value.stride())]
                return torch.empty_strided(shape, strides, dtype=value.dtype, device=value.device)
            return int(value.node.expr.xreplace(sizes)) if isinstance(value, torch.SymInt) else value

        for name in launches:
            simulated_card.CARD.add_to_log(f"launch {name}".encode())
        return [*map(made, outputs)]

    return SimpleNamespace(call=call, __file__="", key="")


def trace(case, preset):
    """The compiler's code for every width of a run, and the launches of one micro-batch."""
    torch.compiler.reset()
    model, sources = GPT(PRESETS[preset]).to("cuda"), []
    model.gradient_checkpointing = case == "checkpointing"
    if case == "lora":
        add_lora(model, 16, 32, SFTOptions.lora_targets)
    objective, compiled = Preference(model, 0.1) if case == "dpo" else NextToken(model), Compiled()
    batches = FixedBatches(Shapes(16, 512, 2 if case == "dpo" else 1), model.device).batches

    def run(batch):
        with compiled.in_use():
            with torch.autocast("cuda", torch.float16):
                loss = objective(batch)[0]
            loss.backward()

    loading = patch.object(graph.GraphLowering, "compile_to_module", lambda it: generate_without_running(sources, it))
    with loading, compiled.warming_up():
        for batch in batches.values():
            run(batch)
    with simulated_card.counting() as counts:
        run(batches[256])
    return sources, counts


def compile_kernel(name, source, capability):
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "kernel.py")).write_text(source)  # Triton reads a kernel's source from its file.
        kernel, (setting, *_), meta = runpy.run_path(str(file))[name]
        constants = meta["constants"] | {key: each for key, each in setting.kwargs.items() if key in kernel.arg_names}
        tree = ASTSource(kernel, meta["signature"], constants, meta["configs"][0])
        options = {"num_warps": setting.num_warps, "num_stages": setting.num_stages}
        return triton.compile(tree, GPUTarget("cuda", capability, 32), options).asm["cubin"]


def pose_for_triton(capability):
    simulated_card.pose_as(capability)
    limits = {"max_shared_mem": 101376, "mem_clock_rate": 9751000, "mem_bus_width": 384, "multiprocessor_count": 82}
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: 0,
        utils=SimpleNamespace(get_device_properties=lambda _: limits),
    )
    triton.runtime.driver.set_active(driver)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", default="pretrain", choices=["pretrain", "lora", "dpo", "checkpointing"])
    parser.add_argument("--preset", default="26m", choices=PRESETS)
    parser.add_argument("--cards", nargs="+", default=CARDS, choices=CARDS)
    flags = parser.parse_args()
    torch.compile, config.force_disable_caches = partial(torch.compile, backend="inductor"), True
    torch.utils._triton.triton_hash_with_backend = lambda: "simulated"
    triton_helpers.set_driver_to_gpu = lambda: None
    triton_heuristics.cached_autotune = lambda _, configs, triton_meta, *__, **___: lambda f: (f, configs, triton_meta)
    for card in flags.cards:
        pose_for_triton(CARDS[card])
        sources, counts = trace(flags.case, flags.preset)
        cubins = [compile_kernel(*found, CARDS[card]) for source in sources for found in KERNEL.findall(source)]
        print(f"{card}: {len(cubins)} kernels compiled, in {len(sources)} graphs.")
        print(f"  A micro-batch has {counts.launches.total()} launches: {dict(counts.launches.most_common())}")
        if counts.waits or counters["graph_break"] or not cubins:
            sys.exit(f"Waits: {dict(counts.waits)}; graph breaks: {dict(counters['graph_break'])}")


if __name__ == "__main__":
    main()
