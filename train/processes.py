"""One process or many: joining them, keeping their decisions alike, and building the Accelerator."""

import gc
import importlib
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from accelerate import Accelerator, PartialState
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import (
    DeepSpeedPlugin,
    DistributedDataParallelKwargs,
    GradientAccumulationPlugin,
    GradScalerKwargs,
    broadcast_object_list,
    is_deepspeed_available,
)

from mindling.errors import MindlingError
from mindling.train.options import TrainOptions
from mindling.train.precision import MIXED_PRECISION, scaler_settings

Result = TypeVar("Result")


def launched_with(name: str) -> bool:
    return os.environ.get(f"ACCELERATE_USE_{name}", "").lower() in ("true", "1")


def refuse_unsupported(options: TrainOptions) -> None:
    """Accelerate would quietly run some of these as plain DDP."""
    cure = "Use accelerate_configs/multi_gpu.yaml or deepspeed_zero2.yaml."
    for name in ("FSDP", "MEGATRON_LM", "PARALLELISM_CONFIG"):
        if launched_with(name):
            raise MindlingError(f"{name} is not supported. {cure}")
    if not launched_with("DEEPSPEED"):
        return
    if "ACCELERATE_DEEPSPEED_CONFIG_FILE" in os.environ:
        raise MindlingError(f"A deepspeed_config_file is not supported: the flags configure DeepSpeed. {cure}")
    if (stage := os.environ.get("ACCELERATE_DEEPSPEED_ZERO_STAGE", "2")) != "2":
        raise MindlingError(f"DeepSpeed ZeRO-{stage} is not supported, only ZeRO-2. {cure}")
    for part in ("OPTIMIZER", "PARAM"):
        if os.environ.get(f"ACCELERATE_DEEPSPEED_OFFLOAD_{part}_DEVICE", "none") != "none":
            raise MindlingError(f"DeepSpeed's offloading is not supported. {cure}")
    if options.optimizer in ("muon", "adafactor"):
        raise MindlingError(
            f"--optimizer {options.optimizer} needs whole matrices, which ZeRO-2 cuts up. Use adamw, or multi_gpu.yaml."
        )
    if not is_deepspeed_available():
        raise MindlingError("DeepSpeed is not installed. Run `pip install deepspeed`.")


@contextmanager
def joined() -> Iterator[PartialState]:
    """Meet the other processes. Afterwards Accelerate's shared state is cleared, so that another run can follow."""
    processes = PartialState(cpu=launched_with("CPU") or not torch.cuda.is_available())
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


def build_accelerator(options: TrainOptions, device: torch.device, log_with: list[Any]) -> Accelerator:
    assert options.accumulation_steps is not None
    deepspeed = launched_with("DEEPSPEED")
    accelerator = Accelerator(
        mixed_precision=MIXED_PRECISION[options.dtype],
        # The plain `gradient_accumulation_steps` argument would lose to a stray environment variable.
        gradient_accumulation_plugin=GradientAccumulationPlugin(options.accumulation_steps, sync_with_dataloader=False),
        kwargs_handlers=[
            GradScalerKwargs(**scaler_settings(options)),
            DistributedDataParallelKwargs(gradient_as_bucket_view=True),
        ],
        # With `cpu=True`, Accelerate would drop DeepSpeed without a word.
        cpu=device.type == "cpu" and not deepspeed,
        deepspeed_plugin=_zero2(options, device) if deepspeed else None,
        log_with=log_with or None,
        project_dir=options.out_dir,
    )
    if options.dtype == "float16" and device.type == "cpu" and not deepspeed:
        # On a CPU, Accelerate would report fp16 and run fp32.
        accelerator.native_amp = True
        accelerator.scaler = torch.amp.GradScaler("cpu", **scaler_settings(options))
    return accelerator


def _zero2(options: TrainOptions, device: torch.device) -> DeepSpeedPlugin:
    if device.type == "cpu":
        # An optional shortcut between CPU processes, which takes minutes to compile.
        backend: Any = importlib.import_module("deepspeed.comm.torch")
        backend.build_shm_op = lambda: None
    float16 = {
        "enabled": options.dtype == "float16",
        "loss_scale": options.fixed_loss_scale or 0,
        "initial_scale_power": round(math.log2(options.loss_scale)),
        "loss_scale_window": options.loss_scale_interval,
        "hysteresis": 1,
    }
    config = {
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 50_000_000},
        "train_micro_batch_size_per_gpu": options.batch_size,
        "gradient_accumulation_steps": options.accumulation_steps,
        # Under DeepSpeed, `clip_grad_norm_` only reports the norm. This is what clips.
        "gradient_clipping": options.grad_clip,
        "fp16": float16,
        "bf16": {"enabled": options.dtype == "bfloat16"},
    }
    # The launcher lists here what its file has set, and the plugin would refuse a config beside those.
    os.environ.pop("ACCELERATE_CONFIG_DS_FIELDS", None)
    return DeepSpeedPlugin(hf_ds_config=config)
