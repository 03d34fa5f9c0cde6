"""Fitting a new run to small data: its shape, its length, and how hard it is kept from reciting.

The standard recipe is made for gigabytes. On less, or in little time, a smaller model that goes over the data many
times does far better. All here is pure, and fills in only what the user has left open. `resolve.py` comes after it.
docs/training.md gives each rule's reason.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

from mindling.model.config import PRESETS, SHAPE_FLAGS, ModelConfig
from mindling.text import counted, duration
from mindling.train.options.facts import DataFacts, MachineFacts, tokens_per_second
from mindling.train.options.resolve import USUAL_MICRO_BATCHES
from mindling.train.options.settings import read_config
from mindling.train.options.stages import PretrainOptions, SFTOptions, TrainOptions, TuneOptions

# From this much text on, a run gets the standard recipe.
ENOUGH_BYTES = 200_000_000
# With no limit given, a run is planned for the first, and ends within the second.
PLANNED_SECONDS, LONGEST_SECONDS = 11 * 60, 14 * 60

STANDARD = PRESETS["26m"]
WIDTHS = (96, 128, 160, 192, 256, 320, 384, 448, STANDARD.hidden_size)
# For each weight of the blocks: the tokens that training needs, and the distinct tokens that the data must hold.
TOKENS_A_WEIGHT, DATA_A_WEIGHT = 6, 0.05
# Passes beyond the first number teach little, and a model is well trained by the second.
MOST_EPOCHS, MANY_EPOCHS = 30, 20
FEWEST_UPDATES_AN_EPOCH = 50
# Fewer chats than this are facts to be taught, more than a sample to be measured.
FEWEST_CHATS_TO_HOLD_OUT = 1000
TUNING_UPDATES = 600
# With --prompt_noise each pass is new, so this many times the passes still teach something.
NOISY_PASSES = 3
# With fewer passes a bot mixes its answers up. A slow machine makes them all the same, within this much time.
FEWEST_BOT_PASSES, PLANNED_BOT_SECONDS = 3, 45 * 60


@dataclass(frozen=True)
class Fitted:
    options: TrainOptions
    notes: list[str]
    """What was chosen, and why."""
    seconds_at_most: float | None = None


def fit_to_data(options: TrainOptions, data: DataFacts, shape: ModelConfig, machine: MachineFacts) -> Fitted:
    """`shape` is that of --model, or else the one that the flags spell out."""
    if options.fit_to_data and isinstance(options, TuneOptions):
        if options.rows_to_learn_from and data.bytes < ENOUGH_BYTES:
            return _fit_tuning(options, data, shape, machine)
    elif options.fit_to_data and isinstance(options, PretrainOptions) and options.model is None:
        return _fit_pretraining(options, data, shape, machine)
    return Fitted(options.filled(fit_to_data=False), [])


def _fit_pretraining(options: PretrainOptions, data: DataFacts, shape: ModelConfig, machine: MachineFacts) -> Fitted:
    is_enough, has_length = data.bytes >= ENOUGH_BYTES, bool(options.epochs or options.max_steps)
    seconds = machine.seconds or (math.inf if has_length or is_enough else PLANNED_SECONDS)

    # 1. The widest model that the data can fill and the time can train. A vocabulary and a context go with each.
    trials = [_trial(options, data, each, machine, seconds) for each in _shapes(options, shape)]
    chosen = next((trial for trial in reversed(trials) if trial.is_filled and trial.is_trained), trials[0])
    if is_enough and (not trials[1:] or trials[-1].tokens_in_time >= TOKENS_A_WEIGHT * trials[-1].shape.block_weights):
        return Fitted(options.filled(fit_to_data=False), [])
    values: dict[str, Any] = {name: getattr(chosen.shape, name) for name in SHAPE_FLAGS}
    values |= {"max_seq_len": chosen.shape.max_position_embeddings}

    # 2. The length. Under a time limit the clock ends the run, unless more passes would only harm.
    epochs = chosen.tokens / chosen.data_tokens
    if options.max_steps and not options.epochs and chosen.tokens < chosen.tokens_in_time:
        positions = (options.accumulation_steps or USUAL_MICRO_BATCHES) * values["max_seq_len"]
        values["batch_size"] = max(1, round(chosen.tokens / options.max_steps / positions))
    elif not (has_length or machine.seconds):
        values["epochs"] = float(f"{epochs:.2g}")
    elif not has_length and (epochs > MOST_EPOCHS / 2 or not options.max_minutes):
        values["epochs"] = min(MOST_EPOCHS, math.ceil(2 * epochs))  # With room for a machine that proves faster.

    # 3. Each doubling of the passes calls for more splitting, and from six passes on for dropout too.
    doublings = math.log2(min(max(epochs, 1), 2 * MOST_EPOCHS))
    can_recite = min(1.0, chosen.shape.block_weights / chosen.data_tokens) ** 0.5
    values["token_splitting"] = round(0.05 * max(0, doublings - 1) * can_recite, 2)
    values["fresh_windows"] = doublings > 1
    values["dropout"] = round(0.04 * max(0, doublings - 2.5) * can_recite, 2)

    # 4. The fast recipe, whose Muon learns most from each token. But a rate that is given alone is AdamW's.
    # Either way, the settings that `fit` names are left to resolve.py, which will know the number of updates.
    sized = {"batch_size", "accumulation_steps"} if "batch_size" in values else set()
    values["fit"] = ("batch_size", "accumulation_steps", "weight_decay")
    if options.is_open("optimizer") and options.learning_rate is None and machine.can_use_muon:
        values |= read_config(type(options), "fast")
    values["fit"] = tuple(name for name in values["fit"] if options.is_open(name) and name not in sized)
    is_size_open = {"batch_size", "accumulation_steps"} <= set(values["fit"])
    values["min_updates"] = round(FEWEST_UPDATES_AN_EPOCH * epochs) if is_size_open else 0
    fitted = options.filled(**{name: value for name, value in values.items() if options.is_open(name)})

    why = "all that the run has time for" if not all(trial.is_trained for trial in trials if trial.is_filled) else None
    why = "as given" if len(trials) == 1 else why or "all that the text can fill"
    notes = [
        f"For {_amount(data)} of text{_within(seconds)}, the run chooses what was left open:",
        f"  {counted(chosen.shape.num_hidden_layers, 'layer')} of width {chosen.shape.hidden_size} ({why}), "
        f"{chosen.shape.vocab_size:,} tokens in the vocabulary and {fitted.max_seq_len} in the context",
        f"  about {epochs:.2g} x the text, with {fitted.optimizer}"
        + (f"; against reciting it, token splitting {fitted.token_splitting:g}" if fitted.token_splitting else "")
        + (f" and dropout {fitted.dropout:g}" if fitted.dropout else ""),
    ]
    if not has_length:
        best = max((trial for trial in trials if trial.is_filled), key=lambda trial: -trial.speed, default=chosen)
        useful = MOST_EPOCHS * best.data_tokens / best.speed
        more = f"More time would buy more passes{' and a wider model' * (best is not chosen)}, up to about"
        notes += [f"  {more} {duration(useful)}." if useful > 1.5 * seconds else "  More time would buy little."]
    return Fitted(fitted, notes, None if machine.seconds or has_length else LONGEST_SECONDS)


@dataclass(frozen=True)
class _Trial:
    """What a run of one shape would come to."""

    shape: ModelConfig
    speed: float
    data_tokens: float
    tokens_in_time: float
    tokens: float

    @property
    def is_filled(self) -> bool:
        return self.data_tokens >= DATA_A_WEIGHT * self.shape.block_weights

    @property
    def is_trained(self) -> bool:
        return self.tokens >= min(TOKENS_A_WEIGHT * self.shape.block_weights, MANY_EPOCHS * self.data_tokens)


def _shapes(options: PretrainOptions, given: ModelConfig) -> list[ModelConfig]:
    """From narrow to wide. A preset, or a flag about heads or experts, settles the shape."""
    if options.preset or options.shape_flags.keys() - {"hidden_size", "num_hidden_layers", "vocab_size"}:
        return [given]
    shapes = []
    for width in [options.hidden_size] if options.hidden_size else WIDTHS:
        layers = options.num_hidden_layers or round(1 + (STANDARD.num_hidden_layers - 1) * width / STANDARD.hidden_size)
        # Heads of about 64 numbers, as in the standard shape.
        heads = next((count for count in range(round(width / 64), 0, -1) if width % (16 * count) == 0), 1)
        shape = ModelConfig(width, layers, heads, 3 * width, num_attention_heads=heads)
        is_standard = (width, layers) == (STANDARD.hidden_size, STANDARD.num_hidden_layers)
        shapes.append(replace(STANDARD if is_standard else shape, vocab_size=given.vocab_size))
    return shapes


def _trial(
    options: PretrainOptions, data: DataFacts, shape: ModelConfig, machine: MachineFacts, seconds: float
) -> _Trial:
    # A token is learned only if it is seen often, and a narrow model should not be mostly embedding.
    # But a Chinese character that has no token of its own takes three.
    words = min(256 + data.bytes**0.75 / 18, 32 * shape.hidden_size)
    vocabulary = min(STANDARD.vocab_size, 64 * math.ceil((words + data.wide_characters) / 64))
    vocabulary = options.vocab_size or (shape.vocab_size if options.tokenizer else vocabulary)
    data_tokens = data.tokens or data.bytes / _bytes_a_token(vocabulary)
    # A small model makes little use of what lies far back.
    context = options.max_seq_len
    if options.is_open("max_seq_len"):
        context = min(context, 128 * math.ceil(shape.num_hidden_layers / 2))
    shape = replace(shape, vocab_size=vocabulary, max_position_embeddings=context)

    speed = tokens_per_second(shape, machine)
    positions = (options.accumulation_steps or USUAL_MICRO_BATCHES) * options.batch_size * context
    in_steps = (options.max_steps or math.inf) * positions
    # Updates of a size that the user has given cannot shrink, to keep the steps within the useful passes.
    is_fixed = options.max_steps and not options.is_open("batch_size")
    tokens = min(speed * seconds, in_steps, data_tokens * (options.epochs or (math.inf if is_fixed else MOST_EPOCHS)))
    return _Trial(shape, speed, data_tokens, speed * seconds, tokens)


def _bytes_a_token(vocabulary: int) -> float:
    """Until the tokenizer is trained. It holds within a fifth for English and for Chinese."""
    return max(1.0, 0.42 * math.log2(vocabulary) - 1.75)


def _fit_tuning(options: TuneOptions, data: DataFacts, shape: ModelConfig, machine: MachineFacts) -> Fitted:
    assert data.tokens is not None
    values: dict[str, Any] = {}
    notes = [f"For {counted(round(data.rows), 'row')} and a model of width {shape.hidden_size}, the run chooses:"]

    # 1. A model that knows no language yet would learn an FAQ's wordings by heart, and nothing of any others.
    is_reworded = isinstance(options, SFTOptions) and data.reworded_share > 0.8
    if is_noisy := is_reworded and options.is_open("prompt_noise") and shape.block_weights <= STANDARD.block_weights:
        values["prompt_noise"] = 0.2
        notes.append("  to vary the questions' words in each pass, since many questions share an answer")

    # 2. Few rows need many passes, and a small model needs more than a large one. But every row is seen at least once.
    is_short = not (options.epochs or options.max_steps)
    pass_seconds = data.tokens / tokens_per_second(shape, machine)
    seconds = max(PLANNED_SECONDS, min(FEWEST_BOT_PASSES * pass_seconds, PLANNED_BOT_SECONDS) if is_reworded else 0)
    if is_short:
        wanted = math.sqrt(options.rows_to_learn_from * (shape.block_weights / 1e6) ** -0.8 / data.rows)
        wanted *= NOISY_PASSES if is_noisy else 1
        # A limit of the user's ends the run by itself, and can be raised to let it go on.
        in_time = math.inf if machine.seconds else seconds / pass_seconds
        values["epochs"] = max(1, round(min(wanted, in_time)))
        more = f", though {round(wanted)} would serve better with more time" if wanted > 1.5 * values["epochs"] else ""
        notes.append(f"  {values['epochs']} x the data{more}")

    # 3. A narrow model takes a higher rate than the standard one, and a wide model a lower. An adapter's varies less.
    factor = (STANDARD.hidden_size / shape.hidden_size) ** (0.5 if options.lora_rank else 1.5)
    if options.learning_rate is None and options.optimizer == "adamw":
        values["learning_rate"] = float(f"{options.usual_rate * factor:.2g}")
        notes.append(f"  a learning rate of {values['learning_rate']:g}, which suits that width")
    if options.is_open("batch_size") and options.is_open("accumulation_steps") and not options.fit:
        values["min_updates"] = TUNING_UPDATES

    # 4. A held-out row of an FAQ is an answer that the model is never taught.
    is_small = isinstance(options, SFTOptions) and data.rows < FEWEST_CHATS_TO_HOLD_OUT
    if is_small and options.is_open("val_fraction") and not (options.val_path or data.has_split or options.patience):
        values["val_fraction"] = 0.0
        notes.append("  to teach every row, and hold none out; --val_path with other wordings would measure the model")
    fitted = options.filled(**{name: values[name] for name in filter(options.is_open, values)})
    is_capped = is_short and not machine.seconds and values["epochs"] > 1
    return Fitted(
        fitted, notes if notes[1:] else [], seconds * LONGEST_SECONDS / PLANNED_SECONDS if is_capped else None
    )


def _amount(data: DataFacts) -> str:
    return f"{data.bytes / 1e6:,.1f} MB" if data.bytes >= 1e6 else f"{data.bytes / 1e3:,.0f} kB"


def _within(seconds: float) -> str:
    return "" if math.isinf(seconds) else f" and {duration(seconds)} on this machine"
