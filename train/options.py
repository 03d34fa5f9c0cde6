"""Every setting of a training run. Free of torch, so that `--help` and mistakes are answered at once."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Literal

from mindling.errors import MindlingError
from mindling.model.config import PRESETS, SHAPE_FLAGS, ModelConfig
from mindling.train.data.options import DataOptions

# Each optimizer's usual rate, as a multiple of AdamW's.
RATE_FACTORS = {"adamw": 1.0, "muon": 10.0, "lion": 0.3, "adafactor": 20.0}
USUAL_BETA2, USUAL_UPDATE_POSITIONS = 0.95, 4 * 16 * 512
RANGES: dict[str, tuple[Callable[[float], bool], str]] = {
    "at least 1": (
        lambda value: value >= 1,
        "batch_size accumulation_steps max_steps log_interval eval_interval save_interval keep_checkpoints "
        "loss_scale fixed_loss_scale loss_scale_interval spike_patience max_overflows num_threads",
    ),
    "at least 2": (lambda value: value >= 2, "max_seq_len"),
    "above 0": (
        lambda value: value > 0,
        "epochs max_minutes learning_rate embedding_lr_factor grad_clip eps spike_threshold lora_alpha dpo_beta",
    ),
    "0 or more": (
        lambda value: value >= 0,
        "weight_decay warmup_steps max_retries lora_rank num_workers seed min_updates",
    ),
    "from 0 to below 1": (lambda value: 0 <= value < 1, "val_fraction warmup_fraction beta1 beta2 muon_momentum"),
    "from 0 to 1": (lambda value: 0 <= value <= 1, "final_lr_fraction"),
    "above 0 and at most 1": (lambda value: 0 < value <= 1, "decay_fraction rollback_lr_factor"),
    "above 0 and below 1": (lambda value: 0 < value < 1, "loss_scale_backoff"),
    "above 1": (lambda value: value > 1, "loss_scale_growth"),
}


@dataclass(frozen=True, kw_only=True)
class TrainOptions(DataOptions):
    stage: ClassVar[str]
    default_rate: ClassVar[float]

    val_path: str | None = None
    """Held-out data. Without it, a small share of the training data is set aside."""
    val_fraction: float = 0.02
    """The share to set aside, up to about 400 kB. 0 trains on everything."""
    out_dir: Path | None = None
    """The run folder. By default, a new one under runs/."""
    resume: bool = False
    """Continue from the newest whole checkpoint, with the run's own settings as the defaults."""
    config: str | None = None
    """A TOML file of these settings, or the name of a built-in recipe such as `fast`. Flags override it."""
    model: str | None = None
    """Weights to start from: a run folder, a checkpoint, a model folder or a Hub id."""
    tokenizer: str | None = None
    """A folder, a tokenizer.json or a Hub id. Without it, the model's own; for a new model, one is trained."""

    max_seq_len: int = 512
    """Positions in one sequence."""
    batch_size: int = 16
    """A micro-batch holds at most this many times max_seq_len positions, so short texts come in more rows."""
    accumulation_steps: int | None = None
    """Micro-batches in an update, on each process. By default 4, shared among the processes."""
    min_updates: int = 0
    """If the epochs would make fewer updates than this, make the updates smaller. A short run learns more that way."""
    epochs: float | None = None
    """Passes over the data. By default 1, or as many as max_steps or max_minutes take."""
    max_steps: int | None = None
    """End after this many updates."""
    max_minutes: float | None = None
    """End after this much training time. The learning rate then follows the clock."""
    seed: int = 42
    """Decides the first weights and the order of the data."""

    optimizer: Literal["adamw", "muon", "lion", "adafactor"] = "adamw"
    """The update rule."""
    learning_rate: float | None = None
    """The peak rate. For AdamW: 1e-3 in pretraining, 1e-4 in SFT, 2e-5 in DPO, and ten times that with LoRA."""
    embedding_lr_factor: float = 1.0
    """The rate of embeddings and norms, as a multiple of learning_rate."""
    schedule: Literal["cosine", "flat"] = "cosine"
    """After the warm-up: a cosine, or a flat rate that ends in a linear decay."""
    warmup_fraction: float = 0.1
    """The share of the run over which the rate rises."""
    warmup_steps: int | None = None
    """A warm-up in steps, instead of warmup_fraction."""
    decay_fraction: float = 0.5
    """The share of the run over which the flat schedule decays."""
    final_lr_fraction: float = 0.1
    """The last rate, as a share of the peak."""
    weight_decay: float = 0.1
    """For the blocks' matrices. Embeddings and norms have none."""
    beta1: float = 0.9
    """How slowly the mean gradient changes."""
    beta2: float | None = None
    """How slowly the mean squared gradient changes; for Lion, the momentum. 0.95, or more for small AdamW updates."""
    eps: float = 1e-8
    """Keeps AdamW's division finite."""
    muon_momentum: float = 0.95
    """How slowly Muon's momentum changes."""
    grad_clip: float = 1.0
    """The largest norm that an update's gradient may have."""

    dtype: Literal["auto", "float16", "bfloat16", "float32"] = "auto"
    """auto is the launcher's fp16 or bf16 if it names one; else float16 on a GPU and float32 on a CPU."""
    loss_scale: float = 65_536.0
    """Under float16, the loss is multiplied by this at first, so that small gradients survive."""
    loss_scale_interval: int = 1000
    """The scale grows after this many updates without an overflow."""
    loss_scale_growth: float = 2.0
    """The factor by which it grows."""
    loss_scale_backoff: float = 0.5
    """The factor by which it shrinks at an overflow."""
    fixed_loss_scale: float | None = None
    """Keep the scale at this value, such as 1024."""

    spike_threshold: float = 0.2
    """A loss this far above its recent level, and well above its noise, is a spike."""
    spike_patience: int = 4
    """Roll back after this many such updates in a row."""
    max_overflows: int = 10
    """Roll back after this many overflows in a row at a fixed scale."""
    rollback_lr_factor: float = 0.9
    """Each rollback multiplies the rate by this."""
    max_retries: int = 5
    """Give up, with exit code 3, when the same trouble outlasts this many rollbacks."""

    log_interval: int = 10
    """Steps between rows of metrics.jsonl."""
    eval_interval: int = 100
    """Steps between evaluations. The end of each epoch has one too."""
    save_interval: int = 100
    """Steps between checkpoints. A new best held-out loss is saved too."""
    keep_checkpoints: int = 3
    """How many of the newest checkpoints stay, beside the best."""
    use_wandb: bool = False
    """Log to Weights & Biases. Without a key, offline."""
    wandb_project: str = "mindling"
    """The project to log to."""
    use_tensorboard: bool = False
    """Log to the run's tensorboard/ folder."""
    push_to_hub: str | None = None
    """Upload the finished model to this private repository (USER/NAME)."""

    compile: bool | None = None
    """Compile the blocks. By default, on a GPU, unless the run is short."""
    gradient_checkpointing: bool = False
    """Recompute activations in the backward pass: far less memory, and slower."""
    num_workers: int | None = None
    """Threads that tokenize in the background. It never changes the result. By default, sized to the machine."""
    num_threads: int | None = None
    """Threads that compute on a CPU. By default, this process's share of the cores."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for allowed, (holds, names) in RANGES.items():
            for name in names.split():
                value = getattr(self, name, None)
                if value is not None and not (math.isfinite(value) and holds(value)):
                    raise MindlingError(f"--{name} must be {allowed}, not {value}.")

    @property
    def peak_rate(self) -> float:
        if self.learning_rate is not None:
            return self.learning_rate
        adapter = 10 if getattr(self, "lora_rank", 0) else 1
        return round(self.default_rate * RATE_FACTORS[self.optimizer] * adapter, 12)

    def beta2_for(self, micro_batches: int) -> float:
        """AdamW's mean should span as much text when updates are small, or it follows their noise."""
        if self.beta2 is not None:
            return self.beta2
        share = min(1.0, micro_batches * self.batch_size * self.max_seq_len / USUAL_UPDATE_POSITIONS)
        return min(0.999, round(math.pow(USUAL_BETA2, share), 4)) if self.optimizer == "adamw" else USUAL_BETA2

    @property
    def epoch_limit(self) -> float | None:
        return self.epochs or (None if self.max_steps or self.max_minutes else 1)


@dataclass(frozen=True, kw_only=True)
class PretrainOptions(TrainOptions):
    """Train a new model on text. Without --data_path: the tiny model, on a generated sample."""

    stage = "pretrain"
    default_rate = 1e-3

    preset: Literal["tiny", "26m", "64m", "104m"] | None = None
    """The model's shape. By default 26m."""
    hidden_size: int | None = None
    """Overrides the preset's width."""
    num_hidden_layers: int | None = None
    """Overrides the preset's number of blocks."""
    num_attention_heads: int | None = None
    """Overrides the preset's query heads."""
    num_key_value_heads: int | None = None
    """Overrides the preset's key and value heads."""
    intermediate_size: int | None = None
    """Overrides the preset's feed-forward width."""
    vocab_size: int | None = None
    """The size of the tokenizer to train. By default 6400."""
    zero_init: bool = False
    """Start each block's output projections at zero."""

    @property
    def preset_name(self) -> str:
        return self.preset or ("26m" if self.data_path else "tiny")

    @property
    def shape_flags(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in SHAPE_FLAGS if getattr(self, name) is not None}

    def shape(self) -> ModelConfig:
        return replace(PRESETS[self.preset_name], max_position_embeddings=self.max_seq_len, **self.shape_flags)  # type: ignore[arg-type]


@dataclass(frozen=True, kw_only=True)
class TuneOptions(TrainOptions):
    loss_scale: float = 32_768.0
    """Under float16, the loss is multiplied by this at first, so that small gradients survive."""
    lora_rank: int = 0
    """Train only an adapter of this rank. 0 trains all the weights."""
    lora_alpha: float | None = None
    """The adapter's output is scaled by alpha / rank. By default twice the rank."""
    lora_targets: tuple[Literal["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"], ...] = (
        *("q_proj", "k_proj", "v_proj", "o_proj"),
        *("gate_proj", "up_proj", "down_proj"),
    )
    """The layers that get an adapter."""


@dataclass(frozen=True, kw_only=True)
class SFTOptions(TuneOptions):
    """Teach --model to chat. Without --data_path: on generated chats."""

    stage = "sft"
    default_rate = 1e-4


@dataclass(frozen=True, kw_only=True)
class DPOOptions(TuneOptions):
    """Teach --model to prefer the better of two answers. Without --data_path: on generated pairs."""

    stage = "dpo"
    default_rate = 2e-5

    loss_scale: float = 4096.0
    """Under float16, the loss is multiplied by this at first. A pair's loss sums many tokens, so it needs less."""
    dpo_beta: float = 0.1
    """Higher keeps the model closer to where it started."""
