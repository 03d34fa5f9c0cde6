"""One process or many: joining them, keeping their decisions alike, and building the Accelerator."""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from accelerate import Accelerator, PartialState
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import (
    DistributedDataParallelKwargs,
    GradientAccumulationPlugin,
    GradScalerKwargs,
    broadcast_object_list,
)

from mindling.devices import choose_device
from mindling.errors import MindlingError
from mindling.train.hardware.deepspeed import OTHER_CONFIGS, refuse_unsupported_zero, zero2_plugin
from mindling.train.hardware.precision import MIXED_PRECISION, scaler_settings
from mindling.train.options import TrainOptions
from mindling.train.recipe import Recipe

Result = TypeVar("Result")


def refuse_unsupported(options: TrainOptions) -> None:
    """Accelerate would quietly run some of these as plain DDP."""
    for name in ("FSDP", "MEGATRON_LM", "PARALLELISM_CONFIG"):
        if launched_with(name):
            raise MindlingError(f"{name} is not supported. {OTHER_CONFIGS}")
    if launched_with("DEEPSPEED"):
        refuse_unsupported_zero(options)


def launched_with(name: str) -> bool:
    return os.environ.get(f"ACCELERATE_USE_{name}", "").lower() in ("true", "1")


@contextmanager
def joined(device: torch.device | None = None) -> Iterator[PartialState]:
    """Meet the other processes. Afterwards Accelerate's shared state is cleared, so that another run can follow."""
    processes = PartialState(cpu=(device or choose_device()).type == "cpu")
    try:
        if processes.num_processes != int(os.environ.get("WORLD_SIZE", "1")):
            raise MindlingError("The processes did not find each other. Use a file from accelerate_configs/.")
        yield processes
        if processes.num_processes > 1:
            # If DDP outlived the group, it would end gloo's threads while holding Python's lock, and could deadlock.
            gc.collect()
        processes.wait_for_everyone()
        processes.destroy_process_group()
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()


def on_first_process(action: Callable[[], Result]) -> Result:
    """Run `action` once, and give every process its result or its error."""
    outcome: list[Any] = [None]
    if PartialState().is_main_process:
        try:
            outcome = [action()]
        except MindlingError as error:
            outcome = [error]
    (result,) = broadcast_object_list(outcome)
    if isinstance(result, MindlingError):
        raise result
    return result  # type: ignore[no-any-return]


def build_accelerator(options: TrainOptions, recipe: Recipe, device: torch.device, log_with: list[Any]) -> Accelerator:
    if device.type == "cuda":
        # cuDNN's attention makes a plan for every new shape, which can take a second. The flash kernel needs none.
        torch.backends.cuda.enable_cudnn_sdp(False)
    plugin = zero2_plugin(options, recipe, device) if launched_with("DEEPSPEED") else None
    on_cpu = device.type == "cpu" and plugin is None  # With `cpu=True`, Accelerate would drop DeepSpeed without a word.
    accelerator = Accelerator(
        mixed_precision=MIXED_PRECISION[recipe.dtype],
        # The plain `gradient_accumulation_steps` argument would lose to a stray environment variable.
        gradient_accumulation_plugin=GradientAccumulationPlugin(recipe.accumulation_steps, sync_with_dataloader=False),
        kwargs_handlers=[
            GradScalerKwargs(**scaler_settings(options)),
            DistributedDataParallelKwargs(gradient_as_bucket_view=True),
        ],
        log_with=log_with or None,
        project_dir=options.out_dir,
        cpu=on_cpu,
        deepspeed_plugin=plugin,
    )
    if recipe.dtype == "float16" and on_cpu:
        # On a CPU, Accelerate would report fp16 and run fp32.
        accelerator.native_amp = True
        accelerator.scaler = torch.amp.GradScaler("cpu", **scaler_settings(options))
    return accelerator
