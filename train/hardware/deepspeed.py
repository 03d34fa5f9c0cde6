"""All that differs under DeepSpeed's ZeRO-2, beside what plain data parallelism does in its place."""

import importlib
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import Accelerator, DistributedType
from accelerate.utils import DeepSpeedPlugin, is_deepspeed_available
from torch import Tensor, nn
from torch.optim import Optimizer

from mindling.errors import MindlingError
from mindling.train.options import TrainOptions
from mindling.train.recipe import Recipe

OTHER_CONFIGS = "Use accelerate_configs/multi_gpu.yaml or deepspeed_zero2.yaml."


class DataParallel:
    """One process, or several that each hold the whole gradient and the whole optimizer (DDP)."""

    is_sharded = False
    """If it is, no process can run a backward pass outside an update."""
    why_no_rollback: str | None = None

    def read_norm(self, grad_norm: Any, optimizer: Any) -> float:
        """Not finite if the update was skipped."""
        return float(grad_norm)

    def read_loss_scale(self, accelerator: Accelerator, prepared: Any) -> float:
        return float(accelerator.scaler.get_scale())

    def scaler_state(self, accelerator: Accelerator, prepared: Any) -> dict[str, Any]:
        if accelerator.scaler is None:
            return {}
        state = accelerator.scaler.state_dict()
        return {"scale": state["scale"], "clean_steps": state["_growth_tracker"]}

    def restore_scaler(self, accelerator: Accelerator, prepared: Any, scale: float, clean_steps: int) -> None:
        if (scaler := accelerator.scaler) is not None:
            scaler.load_state_dict(scaler.state_dict() | {"scale": scale, "_growth_tracker": clean_steps})

    @contextmanager
    def keeping_fp32(self, objective: nn.Module, optimizer: Optimizer) -> Iterator[None]:
        """Around `prepare`, which may round the weights."""
        self.optimizer = optimizer
        yield

    @contextmanager
    def gathered(self) -> Iterator[Optimizer]:
        """All processes enter this to save or restore. Inside, the weights are fp32 and the optimizer is whole."""
        yield self.optimizer


class Zero2(DataParallel):
    """Each process holds a slice of the gradient and of the optimizer. DeepSpeed scales, clips and steps by itself."""

    is_sharded = True
    why_no_rollback = "DeepSpeed cannot roll back"

    def read_norm(self, grad_norm: Any, optimizer: Any) -> float:
        # DeepSpeed reports an overflow as -1, or keeps the norm of the update before.
        return math.inf if optimizer.step_was_skipped or grad_norm < 0 else float(grad_norm)

    def read_loss_scale(self, accelerator: Accelerator, prepared: Any) -> float:
        return float(prepared.optimizer.loss_scale)

    def scaler_state(self, accelerator: Accelerator, prepared: Any) -> dict[str, Any]:
        if not (scaler := prepared.optimizer.loss_scaler).dynamic:
            return {}
        # In torch's terms. DeepSpeed first grows the scale one update later, and counts on instead of starting again.
        clean = scaler.cur_iter - scaler.last_overflow_iter - 2
        return {"scale": scaler.cur_scale, "clean_steps": min(clean, clean % scaler.scale_window)}

    def restore_scaler(self, accelerator: Accelerator, prepared: Any, scale: float, clean_steps: int) -> None:
        if (scaler := prepared.optimizer.loss_scaler).dynamic:
            scaler.cur_scale, scaler.cur_iter, scaler.last_overflow_iter = scale, clean_steps + 1, -1

    @contextmanager
    def keeping_fp32(self, objective: nn.Module, optimizer: Optimizer) -> Iterator[None]:
        """DeepSpeed rounds every weight to half precision, and only then makes the fp32 shards that it trains."""
        from deepspeed.utils import safe_set_full_fp32_param

        self.optimizer, self.groups = optimizer, [list(group["params"]) for group in optimizer.param_groups]
        full: dict[Tensor, Tensor] = {weight: weight.detach().to("cpu", copy=True) for weight in objective.parameters()}
        self.frozen = {weight: value for weight, value in full.items() if not weight.requires_grad}
        yield
        for weight in (weight for weights in self.groups for weight in weights):
            safe_set_full_fp32_param(weight, full[weight].to(weight.device))

    @contextmanager
    def gathered(self) -> Iterator[Optimizer]:
        """So a checkpoint is the same as without DeepSpeed, and resumes on any number of processes."""
        optimizer, full = self.optimizer, dict(self.frozen)
        # In each group, DeepSpeed has put one flat shard in place of the weights.
        shards = [group["params"][0] for group in optimizer.param_groups]
        for group, shard, weights in zip(optimizer.param_groups, shards, self.groups, strict=True):
            full |= _gather(shard, shard.detach().clone(), weights)
            for name, part in optimizer.state.pop(shard, {}).items():
                whole = _gather(shard, part, weights) if part.ndim else dict.fromkeys(weights, part)
                for weight in weights:
                    optimizer.state[weight][name] = whole[weight]
            group["params"] = weights
        working = {weight: weight.data for weight in full}
        for weight, value in full.items():
            weight.data = value.to(weight.device)
        try:
            yield optimizer
        finally:
            for weight, rounded in working.items():
                full[weight], weight.data = weight.data, rounded.copy_(weight.data)
            for group, shard, weights in zip(optimizer.param_groups, shards, self.groups, strict=True):
                states = {weight: optimizer.state.pop(weight, {}) for weight in weights}
                for name, part in states[weights[0]].items():
                    whole = {weight: state[name] for weight, state in states.items()}
                    optimizer.state[shard][name] = _scatter(shard, whole).clone() if part.ndim else part
                _scatter(shard, {weight: full[weight] for weight in weights})
                group["params"] = [shard]


# DeepSpeed can map only its shard of the weights before the first update, so the optimizer's state passes through that.
def _gather(shard: Tensor, values: Tensor, weights: list[Tensor]) -> dict[Tensor, Tensor]:
    from deepspeed.utils import safe_get_full_fp32_param

    shard.detach().copy_(values)
    return {weight: safe_get_full_fp32_param(weight).cpu() for weight in weights}


def _scatter(shard: Tensor, whole: dict[Tensor, Tensor]) -> Tensor:
    from deepspeed.utils import safe_set_full_fp32_param

    shard.detach().zero_()
    for weight, value in whole.items():
        safe_set_full_fp32_param(weight, value.to(shard.device))
    return shard.detach()


def parallelism_of(accelerator: Accelerator) -> DataParallel:
    return Zero2() if accelerator.distributed_type == DistributedType.DEEPSPEED else DataParallel()


def refuse_unsupported_zero(options: TrainOptions) -> None:
    if "ACCELERATE_DEEPSPEED_CONFIG_FILE" in os.environ:
        raise MindlingError(f"A deepspeed_config_file is not supported: the flags configure DeepSpeed. {OTHER_CONFIGS}")
    if (stage := os.environ.get("ACCELERATE_DEEPSPEED_ZERO_STAGE", "2")) != "2":
        raise MindlingError(f"DeepSpeed ZeRO-{stage} is not supported, only ZeRO-2. {OTHER_CONFIGS}")
    for part in ("OPTIMIZER", "PARAM"):
        if os.environ.get(f"ACCELERATE_DEEPSPEED_OFFLOAD_{part}_DEVICE", "none") != "none":
            raise MindlingError(f"DeepSpeed's offloading is not supported. {OTHER_CONFIGS}")
    if options.optimizer in ("muon", "adafactor"):
        raise MindlingError(
            f"--optimizer {options.optimizer} needs whole matrices, which ZeRO-2 cuts up. Use adamw, or multi_gpu.yaml."
        )
    if getattr(options, "architecture", None) == "normed":
        raise MindlingError(
            "--architecture normed needs the whole embedding, which ZeRO-2 cuts up. Use multi_gpu.yaml."
        )
    if not is_deepspeed_available():
        raise MindlingError("DeepSpeed is not installed. Run `pip install deepspeed`.")


def zero2_plugin(options: TrainOptions, recipe: Recipe, device: torch.device) -> DeepSpeedPlugin:
    if device.type == "cpu":
        # An optional shortcut between CPU processes, which takes minutes to compile.
        backend: Any = importlib.import_module("deepspeed.comm.torch")
        backend.build_shm_op = lambda: None
    float16 = {
        "enabled": recipe.dtype == "float16",
        "loss_scale": options.fixed_loss_scale or 0,
        "initial_scale_power": round(math.log2(options.loss_scale)),
        "loss_scale_window": options.loss_scale_interval,
        "hysteresis": 1,
    }
    config = {
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 50_000_000},
        "train_micro_batch_size_per_gpu": recipe.batch_size,
        "gradient_accumulation_steps": recipe.accumulation_steps,
        # Under DeepSpeed, `clip_grad_norm_` only reports the norm. This is what clips.
        "gradient_clipping": options.grad_clip,
        "fp16": float16,
        "bf16": {"enabled": recipe.dtype == "bfloat16"},
    }
    # The launcher lists here what its file has set, and the plugin would refuse a config beside those.
    os.environ.pop("ACCELERATE_CONFIG_DS_FIELDS", None)
    return DeepSpeedPlugin(hf_ds_config=config)
