"""Choosing whatever the settings still leave open. `resolve` is pure: the same settings and facts give the same run.

`settings.py` has merged what was given, and `fitting.py` has suited a new run to small data.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from mindling.model.config import ModelConfig
from mindling.text import counted
from mindling.train.options.facts import OPERATIONS_A_WEIGHT, DataFacts, MachineFacts, tokens_per_second
from mindling.train.options.groups import BatchOptions
from mindling.train.options.stages import TrainOptions

# The standard update is 4 micro-batches of 16 rows of 512 positions, and AdamW's usual beta2 goes with it.
USUAL_MICRO_BATCHES, USUAL_UPDATE_POSITIONS, USUAL_BETA2 = 4, 4 * 16 * 512, 0.95
# That size suits gigabytes. On a small file it would make a handful of updates, too few to learn from.
ENOUGH_UPDATES = 200
MANY_ACCUMULATION_STEPS = 64
# A Muon step costs as much as this many tokens for each unit of the model's width.
MUON_STEP_TOKENS = 3


class UpdateSize(NamedTuple):
    micro_batches: int
    """Over all processes."""
    batch_size: int


@dataclass(frozen=True)
class Resumed:
    """What was resolved for a run, and cannot simply be merged in from its config.toml."""

    size: UpdateSize
    asked_batch_size: int | None
    """What its first command asked for, before that was fitted to the data. Checkpoint format 1 does not say."""
    compile: bool | None


class Resolved(NamedTuple):
    options: TrainOptions
    micro_batches: int
    """Of an update, over all processes. A resumed run's need not divide evenly among them."""
    notes: list[str]
    """What the user should hear about the choices."""


def resolve(
    options: TrainOptions, data: DataFacts, shape: ModelConfig, machine: MachineFacts, resumed: Resumed | None = None
) -> Resolved:
    """Each step fills in only what is None or named in --fit, and may build on the steps before it.

    A resumed run has the values of its config.toml in `options` already, so the steps find little left to choose.
    """
    notes: list[str] = []

    # 1. The length of the run in tokens, as the epochs and as the clock would have it. No limit is an infinite one.
    assert data.tokens is not None
    in_epochs = data.tokens * options.epoch_limit if options.epoch_limit else math.inf
    in_time = math.inf
    if (options.fit or options.fit_to_data) and machine.seconds:
        in_time = machine.seconds * tokens_per_second(shape, machine)

    # 2. The size of an update. It decides which rows each update holds, so a resumed run keeps its own.
    if resumed:
        size = _resumed_size(options, resumed, machine.processes, notes)
    else:
        size = _new_size(options, in_epochs, in_time, shape.hidden_size, machine.processes, notes)
    positions = size.micro_batches * size.batch_size * options.max_seq_len
    options = options.filled(
        batch_size=size.batch_size,
        accumulation_steps=math.ceil(size.micro_batches / machine.processes),
        min_updates=fewest_updates(options),
    )

    # 3. The peak learning rate: as given, or as fitting.py chose it for tuning, or else the stage's usual one.
    # optim/schedule.py takes each step's rate from it.
    options = options.filled(learning_rate=options.peak_rate)

    # 4. What --fit names, which may be that rate too. These follow the number of updates, known only since step 2.
    if not resumed:
        updates = min(options.max_steps or math.inf, min(in_epochs, in_time) / positions)
        options = options.filled(**_settings_for_length(options, updates, shape.hidden_size))
        if options.fit_to_data and options.stage == "pretrain" and "weight_decay" in options.fit:
            options = options.filled(weight_decay=_decay_against_reciting(options, data.tokens / positions))
            if options.is_open("embedding_decay"):  # Less, since a rare token is seldom there to be learned again.
                options = options.filled(embedding_decay=round(options.weight_decay / 4, 3))
    options = options.filled(fit=(), fit_to_data=False)  # So that this run's config.toml repeats it.

    # 5. beta2. AdamW averages over about 1 / (1 - beta2) updates. Smaller ones are noisier, so it needs more of them.
    if options.beta2 is None:
        share = min(1.0, positions / USUAL_UPDATE_POSITIONS) if options.optimizer == "adamw" else 1.0
        options = options.filled(beta2=min(0.999, round(USUAL_BETA2**share, 4)))  # Never slower than torch's default.

    # 6. Compiling. Compiled code rounds differently, so a CPU resumes bit for bit only if it keeps its choice.
    if options.compile is None and resumed and machine.device == "cpu":
        options = options.filled(compile=resumed.compile)
    if options.compile is None:
        options = options.filled(compile=_repays_compiling(options, positions, data, shape, machine))

    # 7. The precision and the threads are the machine's.
    options = options.filled(
        dtype=machine.dtype, num_threads=options.num_threads or machine.threads, num_workers=machine.tokenizer_threads
    )
    return Resolved(options, size.micro_batches, notes)


def fewest_updates(options: TrainOptions) -> int:
    """A user who gives a size means it, so that size is not shrunk to make more updates."""
    if options.min_updates is not None:
        return options.min_updates
    return 0 if options.accumulation_steps or "batch_size" in options.given else ENOUGH_UPDATES


def leaves_batch_size_open(options: TrainOptions) -> bool:
    return "batch_size" in options.fit or (options.min_updates is None and fewest_updates(options) > 0)


def _new_size(
    options: TrainOptions, in_epochs: float, in_time: float, width: int, processes: int, notes: list[str]
) -> UpdateSize:
    # a. As asked for. By default, the update is the same on one process as on two or four.
    steps = options.accumulation_steps or math.ceil(USUAL_MICRO_BATCHES / processes)
    size = UpdateSize(steps * processes, options.batch_size)
    if not options.accumulation_steps and USUAL_MICRO_BATCHES % processes:
        notes.append(f"{USUAL_MICRO_BATCHES} micro-batches do not divide by {processes}; rounding up to {size[0]}.")
    if steps > MANY_ACCUMULATION_STEPS:
        notes.append(f"Warning: {steps} accumulation steps make updates rare. Lower --accumulation_steps.")

    # b. With --fit, as suits the length of the run.
    if math.isfinite(tokens := min(in_epochs, in_time)):
        size = _size_for_length(options, size, tokens, width, processes)

    # c. Small enough to make --min_updates. Accumulation goes first: fewer micro-batches cost no speed, smaller do.
    fewest = fewest_updates(options)
    most_rows = (tokens if options.fit_to_data else in_epochs) / fewest / options.max_seq_len if fewest else math.inf
    if most_rows < size.micro_batches * size.batch_size:
        micro_batches = max(1, int(most_rows / size.batch_size / processes)) * processes
        smaller = UpdateSize(micro_batches, min(size.batch_size, max(1, round(most_rows / micro_batches))))
        if smaller != size and not options.fit_to_data:
            rows = counted(smaller.micro_batches * smaller.batch_size, "full-length row")
            notes.append(f"The run is short, so it shrinks its updates to {rows} each, to make enough (--min_updates).")
        size = smaller

    # d. Large enough for a GRPO group. It gets more micro-batches and not larger ones, so the memory stays as it was.
    if options.fewest_rows > size.micro_batches * size.batch_size:
        size = UpdateSize(math.ceil(options.fewest_rows / size.batch_size / processes) * processes, size.batch_size)
        notes.append(f"An update has to hold {options.fewest_rows} rows, so it gets {size[0]} micro-batches.")
    return size


def _resumed_size(options: TrainOptions, resumed: Resumed, processes: int, notes: list[str]) -> UpdateSize:
    """A run keeps its micro-batches on any number of processes, and goes on by its first command."""
    saved = resumed.size
    if options.accumulation_steps and options.accumulation_steps * processes != saved.micro_batches:
        notes.append(f"The run keeps its micro-batches ({saved[0]} an update), so --accumulation_steps is not used.")
    if leaves_batch_size_open(options) or options.batch_size == resumed.asked_batch_size:
        return saved
    if resumed.asked_batch_size is None and options.min_updates and options.batch_size > saved.batch_size:
        notes.append(f"The run keeps its batch size of {saved.batch_size}.")
        return saved
    return UpdateSize(saved.micro_batches, options.batch_size)  # If that is another, the caller refuses the change.


# The rules of --fit. They were fitted to runs of `--config fast`, and docs/performance.md has the measurements.
TUNED_UPDATES, TUNED_WIDTH, TUNED_SEQ_LEN = 400, 192, 128


def _size_for_length(options: BatchOptions, size: UpdateSize, tokens: float, width: int, processes: int) -> UpdateSize:
    # A longer run gains from larger updates, and so do longer rows, since the tokens of one row say much the same.
    positions = 1.2 * math.sqrt(tokens * options.max_seq_len / TUNED_SEQ_LEN)
    # So does a wider model, whose Muon step costs more and should be taken less often.
    rows = (positions + MUON_STEP_TOKENS * width) / options.max_seq_len
    micro_batches, batch_size = size
    if "accumulation_steps" in options.fit:
        micro_batches = max(1, round(rows / batch_size / processes)) * processes
    if "batch_size" in options.fit:
        batch_size = min(batch_size, max(1, round(rows / micro_batches)))
    return UpdateSize(micro_batches, batch_size)


def _settings_for_length(options: TrainOptions, updates: float, width: int) -> dict[str, float]:
    length = max(updates, TUNED_UPDATES) / TUNED_UPDATES
    settings = {
        # A short run has to hurry, at 1.2 times the usual rate. One that is ten times as long takes half of that.
        "learning_rate": float(f"{1.2 * options.usual_rate * length**-0.3:.2g}"),
        # A longer run can afford to average over more steps: from 0.85 up to Muon's usual 0.95.
        "muon_momentum": round(min(0.95, 1 - 0.15 / length**0.7), 3),
        # It also has more time to let its weights grow, so it holds them back more: from 0.01 up to 0.05.
        "weight_decay": round(min(0.05, 0.01 * length), 3),
        # Muon's rate suits any width. The embedding's does not: it is the output layer too, and a step of the same
        # size in each weight moves a wider model's logits further.
        "embedding_lr_factor": round(2 * min(1, TUNED_WIDTH / width), 2),
        # A wider model needs longer to warm up: an update for every 40 of its width, within 2% and 20% of the run.
        "warmup_fraction": round(min(0.2, max(0.02, width / 40 / max(updates, 1))), 3),
    }
    return {name: value for name, value in settings.items() if name in options.fit}


def _decay_against_reciting(options: TrainOptions, updates_an_epoch: float) -> float:
    """A weight forgets within 1 / (rate * decay) updates. In two passes, what only one passage has taught it fades."""
    rate = max(options.peak_rate, options.usual_rate / 2)  # A cautious rate could not make up for as quick a decay.
    return float(f"{max(0.01, 1 / (rate * max(2 * updates_an_epoch, 100))):.2g}")


# Compiling takes up to a minute, which a run repays from about five minutes on.
LONG_SECONDS, LONG_CPU_OPERATIONS = 300, 3e13
LONG_CUDA_STEPS, LONG_CUDA_BYTES = 2000, 200_000_000


def _repays_compiling(
    options: TrainOptions, positions: int, data: DataFacts, shape: ModelConfig, machine: MachineFacts
) -> bool:
    """The first limit that is reached ends the run, so every limit has to be a long one."""
    steps, epochs = options.max_steps or math.inf, options.epoch_limit or math.inf
    share = 1.0
    if machine.device == "cpu":
        # A deep model takes longer to compile. A wide one is nearly all matrix products, which get no faster.
        share = max(1, shape.hidden_size / 256) ** 2 * max(1, shape.num_hidden_layers / 8)
    if (machine.seconds or math.inf) < share * LONG_SECONDS:
        return False
    if machine.device == "cuda":
        return steps >= LONG_CUDA_STEPS and data.bytes * epochs >= LONG_CUDA_BYTES
    operations = OPERATIONS_A_WEIGHT * shape.active_weights * min(steps * positions, (data.tokens or 0) * epochs)
    return machine.device == "cpu" and operations >= share * LONG_CPU_OPERATIONS
