"""All the options of each stage: the shared groups, and the flags that are the stage's own."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Literal, Self

from mindling.errors import MindlingError
from mindling.model.config import EXPERT_FLAGS, SHAPE_FLAGS, ModelConfig
from mindling.train.options.bounds import Count, CountOrZero, Length, NonNegative, Positive, Scale, Share, ShareBelowOne
from mindling.train.options.data import MixtureOptions
from mindling.train.options.groups import (
    BatchOptions,
    CheckpointOptions,
    GuardOptions,
    MachineOptions,
    OptimizerOptions,
    PrecisionOptions,
    ReportOptions,
    RunOptions,
    ScheduleOptions,
)

USUAL_FLAGS = ("out_dir", "resume", "max_minutes", "epochs", "learning_rate", "batch_size", "max_seq_len")


# A dataclass lists the fields of its last base first, and `--help` follows that order.
@dataclass(frozen=True, kw_only=True)
class TrainOptions(
    MachineOptions,
    CheckpointOptions,
    ReportOptions,
    GuardOptions,
    PrecisionOptions,
    OptimizerOptions,
    ScheduleOptions,
    BatchOptions,
    RunOptions,
    MixtureOptions,
):
    stage: ClassVar[str]
    """The stage's name, as its command, its run folders and the model's record spell it."""
    sample_recipe: ClassVar[str]
    """The file in train/recipes/ whose settings suit the stage's built-in sample."""
    main_flags: ClassVar[tuple[str, ...]] = ("model", "data_path", "columns", *USUAL_FLAGS, "sample_prompts")
    """Those that `--help` shows first."""

    def __new__(cls, **values: Any) -> Self:
        """Note which settings were named. They win over a --config, even at their default value."""
        options, defaults = super().__new__(cls), {field.name: field.default for field in fields(cls)}
        if values.keys() >= defaults.keys():  # `dataclasses.replace` names every field, chosen or not.
            values = {name: value for name, value in values.items() if value != defaults.get(name)}
        vars(options)["_given"] = frozenset(name for name, value in values.items() if value is not None)
        return options

    @property
    def given(self) -> frozenset[str]:
        return frozenset(vars(self)["_given"])

    def filled(self, **values: Any) -> Self:
        """A copy with values that the user did not name, such as those of a file."""
        copy = replace(self, **values)
        vars(copy)["_given"] = self.given
        return copy

    @property
    def fewest_rows(self) -> int:
        """That one update must have room for."""
        return 1


@dataclass(frozen=True, kw_only=True)
class PretrainOptions(TrainOptions):
    """Train a new model on text. Without --data_path: on a generated sample."""

    stage = "pretrain"
    sample_recipe = "sample-pretrain"
    default_rate = 1e-3  # Random weights have far to go, and nothing to forget.
    main_flags = ("data_path", "preset", "config", *USUAL_FLAGS, "tokenizer", "sample_prompts")

    preset: Literal["tiny", "26m", "64m", "104m", "198m"] | None = None
    """The model's shape. By default one that suits the text, up to 26m. 198m has experts."""
    architecture: Literal["normed", "standard"] | None = None
    """normed has its own output layer, QK-norm and a normed embedding. The default, but for tiny texts."""
    hidden_size: int | None = None
    """The width. Like the flags below, it overrides the chosen shape or the preset."""
    num_hidden_layers: int | None = None
    """The number of blocks."""
    num_attention_heads: int | None = None
    """The number of query heads."""
    num_key_value_heads: int | None = None
    """The number of key and value heads."""
    intermediate_size: int | None = None
    """The feed-forward width."""
    vocab_size: int | None = None
    """The size of the tokenizer to train. By default 6400, or less for small data."""
    num_experts: int | None = None
    """Give each block this many feed-forward networks, and a router that chooses among them."""
    num_experts_per_tok: int | None = None
    """How many of them each token goes to. By default 1."""
    zero_init: bool | None = None
    """Start each block's output projections at zero. By default, with Muon."""
    packing: bool | None = None
    """Lay the texts end to end in full rows, with no padding. By default, with --architecture normed."""
    fresh_windows: bool | None = None
    """Cut long texts at other places in each epoch. By default, in a run of over two passes without packing."""
    token_splitting: ShareBelowOne | None = None
    """The chance that a token is split into two smaller ones, which makes a text harder to learn by heart."""
    token_renaming: ShareBelowOne | None = None
    """The chance that a rare token which a row repeats gets a random name there, so that the model has to copy it."""

    @property
    def preset_name(self) -> str:
        return self.preset or ("26m" if self.data_path else "tiny")

    @property
    def shape_flags(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in (*SHAPE_FLAGS, *EXPERT_FLAGS) if getattr(self, name) is not None}

    def with_shape_flags(self, shape: ModelConfig) -> ModelConfig:
        flags: dict[str, Any] = self.shape_flags
        heads = flags.get("num_attention_heads", shape.num_attention_heads)
        if shape.num_key_value_heads == shape.num_attention_heads:  # Then each head keeps keys and values of its own.
            flags.setdefault("num_key_value_heads", heads)
        shape = replace(shape, **flags)
        # Other programs know experts as part of Qwen3-MoE, which has QK-norm.
        return replace(shape, qk_norm=True) if shape.num_experts else shape


@dataclass(frozen=True, kw_only=True)
class TuneOptions(TrainOptions):
    main_flags = (*TrainOptions.main_flags, "lora_rank")
    rows_to_learn_from: ClassVar[float] = 400_000
    """As many as a model of a million weights needs in one pass. Fewer rows get more passes. With 0, never."""

    loss_scale: Scale = 32_768.0
    """Under float16, the loss is multiplied by this at first, so that small gradients survive."""
    lora_rank: CountOrZero = 0
    """Train only an adapter of this rank. 0 trains all the weights."""
    lora_alpha: Positive | None = None
    """The adapter's output is scaled by alpha / rank. By default twice the rank."""
    lora_targets: tuple[Literal["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"], ...] = (
        *("q_proj", "k_proj", "v_proj", "o_proj"),
        *("gate_proj", "up_proj", "down_proj"),
    )
    """The layers that get an adapter."""

    def usual_rate(self, optimizer: str) -> float:
        """An adapter starts at zero, and has few weights with which to make the whole change."""
        return super().usual_rate(optimizer) * (10 if self.lora_rank else 1)


@dataclass(frozen=True, kw_only=True)
class AnswerOptions:
    fixed_answers: bool | None = None
    """Whether the chats' answers must be given word for word, as an FAQ's. By default, if they repeat."""


@dataclass(frozen=True, kw_only=True)
class SFTOptions(AnswerOptions, TuneOptions):
    """Teach --model to chat. Without --data_path: on generated chats."""

    stage = "sft"
    sample_recipe = "sample-sft"
    default_rate = 1e-4  # A tenth of pretraining's, so that the model keeps what it has learned.

    prompt_noise: ShareBelowOne | None = None
    """The chance that a word of a question is changed, anew in each epoch. For data with a fixed set of answers."""


@dataclass(frozen=True, kw_only=True)
class DPOOptions(TuneOptions):
    """Teach --model to prefer the better of two answers. Without --data_path: on generated pairs."""

    stage = "dpo"
    sample_recipe = "sample-dpo"
    # The model should only shift among answers that it can give already. docs/chat.md has what five times this does.
    default_rate = 4e-6
    rows_to_learn_from = 4000

    loss_scale: Scale = 4096.0
    """Under float16, the loss is multiplied by this at first. A pair's loss sums many tokens, so it needs less."""
    dpo_beta: Positive = 0.1
    """Higher keeps the model closer to where it started."""


@dataclass(frozen=True, kw_only=True)
class DistillOptions(AnswerOptions, PretrainOptions, TuneOptions):
    """Train a student on text or chats, guided by --teacher. The student is --model, or else new, of --preset."""

    stage = "distill"
    sample_recipe = "sample-distill"
    default_rate = 1e-4  # As in SFT.
    rows_to_learn_from = 0
    main_flags = ("teacher", "model", "preset", "data_path", "alpha", *USUAL_FLAGS)

    teacher: str | None = None
    """The model to learn from. It must have the student's tokenizer."""
    alpha: Share = 0.5
    """The weight of the cross-entropy on the data. The rest goes to the KL divergence from the teacher."""
    temperature: Positive = 1.0
    """Divides both models' logits in the KL. Higher gives unlikely tokens more say."""
    kl_direction: Literal["forward", "reverse"] = "forward"
    """forward makes the student cover all that the teacher might say; reverse lets it keep to a part of that."""

    def usual_rate(self, optimizer: str) -> float:
        """A new student takes pretraining's rate, and a trained one SFT's."""
        return super().usual_rate(optimizer) * (10 if self.model is None else 1)


@dataclass(frozen=True, kw_only=True)
class GRPOOptions(TuneOptions):
    """Teach --model to earn a reward, by trying each prompt several times. Without --data_path: a generated task."""

    stage = "grpo"
    sample_recipe = "sample-grpo"
    guarded_eval_interval = 25
    default_rate = 2e-5  # The model should only shift among replies that it can give already.
    rows_to_learn_from = 0
    main_flags = ("model", "data_path", "reward", "num_generations", "max_new_tokens", *USUAL_FLAGS)

    reward: tuple[str, ...] = ()
    """FILE.py:FUNCTION, or a built-in one that docs/grpo.md lists. By default, final_number or exact_answer."""
    reward_weights: tuple[float, ...] = ()
    """One number for each --reward. By default, they count equally."""
    num_generations: Length = 8
    """Replies to each prompt. They are a group, and are compared with each other."""
    max_new_tokens: Count = 256
    """The longest reply, over all its turns. With its prompt it must also fit --max_seq_len."""
    temperature: Positive = 1.0
    """Higher tries more varied replies. Held-out prompts get the likeliest one."""
    thinking: bool | None = None
    """Make a model with a thinking switch think, or not."""
    tools: tuple[str, ...] = ()
    """Python functions that the model may call, each as FILE.py:FUNCTION."""
    max_turns: Count = 3
    """With --tools, how often the model may speak in one reply."""
    loss_type: Literal["dapo", "grpo", "cispo"] = "dapo"
    """dapo and cispo weigh all tokens alike, and grpo all replies."""
    num_iterations: Count = 1
    """Updates to make from the same replies. Only from the second on is anything clipped."""
    epsilon: ShareBelowOne = 0.2
    """dapo and grpo stop pushing a token once its probability has fallen by this share."""
    epsilon_high: Positive | None = None
    """The same for a rise, by default --epsilon. For cispo it is the cap on the ratio, by default 5."""
    kl_beta: NonNegative = 0.0
    """The weight of the KL divergence from the starting model. Above 0, it takes a copy of the weights."""
    eval_interval: Count | None = None
    """Steps between evaluations, by which the guard judges the run too. By default 25, with a point at each tenth."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(map(math.isfinite, self.reward_weights)):
            raise MindlingError("--reward_weights must all be finite numbers.")
        if self.dropout:
            raise MindlingError("GRPO has to train the very model that wrote the replies. Leave out --dropout.")

    @property
    def fewest_rows(self) -> int:
        return self.num_generations


STAGE_OPTIONS: dict[str, type[TrainOptions]] = {
    kind.stage: kind for kind in (PretrainOptions, SFTOptions, DPOOptions, DistillOptions, GRPOOptions)
}
