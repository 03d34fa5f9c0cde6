"""The flags of a run, in groups. A setting that train/recipe.py chooses is None here, unless someone has given it."""

import time
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import ClassVar, Literal

from mindling.devices import DeviceName
from mindling.errors import MindlingError
from mindling.train.options.bounds import (
    Bounded,
    Count,
    CountOrZero,
    Growth,
    Length,
    NonNegative,
    Positive,
    ProperShare,
    Scale,
    Share,
    ShareAboveZero,
    ShareBelowOne,
)

# Each optimizer's usual rate, as a multiple of AdamW's: they scale their steps differently.
RATE_FACTORS = {"adamw": 1.0, "muon": 10.0, "lion": 0.3, "adafactor": 20.0}


@dataclass(frozen=True, kw_only=True)
class RunOptions(Bounded):
    """What a run starts from, and where it goes."""

    val_path: str | None = None
    """Held-out data. Without it, a small share of the training data is set aside."""
    val_fraction: ShareBelowOne | None = None
    """The share of the data to hold out, up to about 400 kB. By default 0.02. GRPO takes 0.1, and a small SFT none."""
    out_dir: Path | None = None
    """The run folder. By default, a new one under runs/."""
    resume: bool = False
    """Continue from the newest whole checkpoint, with the run's own settings as the defaults."""
    data_was_mended: bool = False
    """With --resume, go on although the data has been edited, in a new order of it."""
    config: tuple[str, ...] = ()
    """TOML files of these settings, or built-in recipes such as `minimind`. A later one wins, and so do flags."""
    fit_to_data: bool = True
    """Suit whatever is left open to the data. Without it, that takes the standard recipe's values."""
    model: str | None = None
    """Weights to start from: a run folder, a checkpoint, a model folder or a Hub id."""
    tokenizer: str | None = None
    """A folder, a tokenizer.json or a Hub id. Without it, the model's own; for a new model, one is trained."""
    rope_scaling_factor: Scale | None = None
    """Stretch --model by YaRN to this many times its trained length. Raise --max_seq_len to match."""
    seed: CountOrZero = 42
    """Decides the first weights and the order of the data."""
    push_to_hub: str | None = None
    """Upload the finished model to this private repository (USER/NAME, or ms://USER/NAME on ModelScope)."""


@dataclass(frozen=True, kw_only=True)
class BatchOptions(Bounded):
    """The size of an update."""

    max_seq_len: Length | None = None
    """Positions in one sequence. By default 512, but fewer for a small model and more for long chats."""
    batch_size: Count | None = None
    """Full rows in a micro-batch. Where the rows are short, it holds more. By default 16, or fewer in a short run."""
    accumulation_steps: Count | None = None
    """Micro-batches in an update, on each process. By default as many as suit the length of the run."""


@dataclass(frozen=True, kw_only=True)
class ScheduleOptions(Bounded):
    """The length of a run, and the course of its learning rate."""

    epochs: Positive | None = None
    """Passes over the data. By default one over large data, and more over small data."""
    max_steps: Count | None = None
    """End after this many updates."""
    max_tokens: Count | None = None
    """End after this many trained tokens."""
    max_minutes: Positive | None = None
    """End after this many minutes of training. Time in which the computer sleeps does not count."""
    within_minutes: Positive | None = None
    """Finish in this many minutes, with start-up and saving included. A plan's budget sets it for each stage."""
    end_by: str | None = None
    """Finish by this time, such as 2030-01-31T07:00. If need be, the run reads less, and lowers its rate sooner."""
    patience: Count | None = None
    """End after this many evaluations in a row without a better held-out figure."""
    schedule: Literal["cosine", "flat"] | None = None
    """After the warm-up: a cosine, or as in pretraining by default, a flat rate that ends in a linear decay."""
    warmup_fraction: ShareBelowOne | None = None
    """The share of the run over which the rate rises. By default 0.1, or mostly less with Muon."""
    warmup_steps: CountOrZero | None = None
    """A warm-up in steps, instead of warmup_fraction."""
    decay_fraction: ShareAboveZero | None = None
    """The share of the run over which the flat schedule decays. By default 0.6."""
    final_lr_fraction: Share | None = None
    """The last rate, as a share of the peak. By default 0.1 after a cosine, and 0.02 after a flat rate."""

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            datetime.fromisoformat(self.end_by or "2030-01-31")
        except ValueError:
            raise MindlingError(
                f"--end_by takes a date and a time, as in 2030-01-31T07:00, not {self.end_by}."
            ) from None

    def refuse_mistyped_end(self) -> None:
        """A run that starts only a little late, as a plan's last step may, still gets its one update and a result."""
        if self.end_by and datetime.fromisoformat(self.end_by).timestamp() < time.time() - 3600:
            raise MindlingError(f"--end_by {self.end_by} has passed: it is now {datetime.now():%Y-%m-%dT%H:%M}.")


@dataclass(frozen=True, kw_only=True)
class OptimizerOptions(Bounded):
    """The update rule."""

    default_rate: ClassVar[float]
    """The stage's peak rate for AdamW, on all the weights of the standard model."""

    optimizer: Literal["adamw", "muon", "lion", "adafactor"] | None = None
    """The update rule. By default muon in pretraining, and adamw in the other stages."""
    learning_rate: Positive | None = None
    """The highest learning rate of the run. By default it suits the stage, the optimizer and the model."""
    embedding_lr_factor: Positive | None = None
    """The rate of the embedding, output layer and norms, as a multiple of learning_rate."""
    weight_decay: NonNegative | None = None
    """For the blocks' matrices. Norms have none. The standard is 0.1, and pretraining suits it to the text."""
    embedding_decay: NonNegative | None = None
    """The weight decay of the output layer, and of an embedding that is not normed."""
    dropout: ShareBelowOne | None = None
    """In training, set this share of each block's outputs to zero at random. The saved model has no dropout."""
    beta1: ShareBelowOne | None = None
    """How slowly the mean gradient changes. By default 0.9, or 0.8 with Muon."""
    beta2: ShareBelowOne | None = None
    """How slowly the mean squared gradient changes, or Lion's momentum. By default 0.95, or more for small updates."""
    eps: Positive | None = None
    """Keeps AdamW's division finite. By default 1e-8."""
    muon_momentum: ShareBelowOne | None = None
    """How slowly Muon's momentum changes. By default from 0.85 in a short run to 0.95 in a long one."""
    normuon: bool | None = None
    """Refine Muon with NorMuon, Polar Express and cautious weight decay. By default, if normed, for up to 6 passes."""
    grad_clip: Positive = 1.0
    """The largest norm that an update's gradient may have."""
    router_aux_loss_coef: NonNegative = 0.01
    """With experts, the weight of the loss that keeps all of them in use."""

    def usual_rate(self, optimizer: str) -> float:
        return self.default_rate * RATE_FACTORS[optimizer]


@dataclass(frozen=True, kw_only=True)
class PrecisionOptions(Bounded):
    """The number format, and the loss scale of float16."""

    dtype: Literal["auto", "float16", "bfloat16", "float32"] = "auto"
    """The precision. By default it is the one that the launcher names, or else the device's best: float16 on CUDA."""
    loss_scale: Scale = 65_536.0
    """Under float16, the loss is multiplied by this at first, so that small gradients survive."""
    loss_scale_interval: Count = 1000
    """The scale grows after this many updates without an overflow."""
    loss_scale_growth: Growth = 2.0
    """The factor by which it grows."""
    loss_scale_backoff: ProperShare = 0.5
    """The factor by which it shrinks at an overflow."""
    fixed_loss_scale: Scale | None = None
    """Keep the scale at this value, such as 1024."""


@dataclass(frozen=True, kw_only=True)
class GuardOptions(Bounded):
    """When a run rolls back, and when it gives up."""

    spike_threshold: Positive = 0.2
    """A loss this far above its recent level, and well above its noise, is a spike."""
    spike_patience: Count = 4
    """Roll back after this many such updates in a row."""
    max_overflows: Count = 10
    """Roll back after this many overflows in a row at a fixed scale."""
    rollback_lr_factor: ShareAboveZero = 0.9
    """Each rollback multiplies the rate by this."""
    max_retries: CountOrZero = 5
    """Give up, with exit code 3, when the same trouble outlasts this many rollbacks."""


@dataclass(frozen=True, kw_only=True)
class ReportOptions(Bounded):
    """Logging and evaluating."""

    guarded_eval_interval: ClassVar[int | None] = None
    """The default --eval_interval of a stage whose guard depends on the evaluations."""

    log_interval: Count = 10
    """Steps between rows of metrics.jsonl."""
    eval_interval: Count | None = None
    """Steps between evaluations. By default each tenth of the run, and more often in a long one."""
    sample_prompts: tuple[str, ...] = ()
    """What the samples at each evaluation answer, or in pretraining continue. They are kept in samples.jsonl."""
    use_wandb: bool = False
    """Log to Weights & Biases. Without a key, offline."""
    wandb_project: str = "mindling"
    """The project to log to, in SwanLab too."""
    use_swanlab: bool = False
    """Log to SwanLab. Without a key, offline."""
    use_tensorboard: bool = False
    """Log to the run's tensorboard/ folder."""


@dataclass(frozen=True, kw_only=True)
class CheckpointOptions(Bounded):
    """Saving."""

    save_interval: Count | None = None
    """Steps between checkpoints. By default every 100 at first, and more rarely as the run goes on."""
    keep_checkpoints: Count = 3
    """How many of the newest checkpoints stay, beside the best."""


@dataclass(frozen=True, kw_only=True)
class MachineOptions(Bounded):
    """How the machine is used. None of these changes what is learned."""

    device: DeviceName = "auto"
    """auto is the GPU that torch can use, or else the CPU. AMD's cards count as cuda."""
    compile: bool | None = None
    """Compile the blocks and the loss. By default a long run does so on a CPU, a CUDA card or a Mac."""
    cuda_graphs: bool | None = None
    """Replay each micro-batch as a CUDA graph, so that a fast card need not wait for Python. Off by default."""
    gradient_checkpointing: bool = False
    """Recompute activations in the backward pass: far less memory, and slower."""
    num_workers: CountOrZero | None = None
    """Threads, or on a GPU processes, that tokenize in the background. By default, sized to the machine."""
    num_threads: Count | None = None
    """Threads that compute on a CPU. By default, this process's share of the cores."""
