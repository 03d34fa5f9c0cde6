"""Measuring the data and the machine, and handing those facts to the rules in `options/` that choose the settings."""

import time
from dataclasses import replace
from datetime import datetime
from typing import Any, TypeVar

from accelerate import PartialState

from mindling.console import say
from mindling.model.gpt import GPT
from mindling.tokenizer.bpe import Tokenizer
from mindling.train.data.rows.lengths import LONGEST_FITTED, needed_length, refuse_short_length
from mindling.train.hardware import cpu, speed
from mindling.train.hardware.precision import choose_dtype
from mindling.train.hardware.processes import launched_with, on_first_process
from mindling.train.options import GRPOOptions, TrainOptions
from mindling.train.options.facts import MachineFacts
from mindling.train.options.fitting import fit_to_data
from mindling.train.options.resolve import Resolved, Resumed, UpdateSize, fewest_updates, resolve
from mindling.train.run.data import RunData
from mindling.train.run.identity import ASKED_BATCH_SIZE
from mindling.train.run.initial_model import InitialModel
from mindling.train.run.stage import Stage

Options = TypeVar("Options", bound=TrainOptions)
TIMED_WIDTH = 512


def measure_machine(options: TrainOptions, width: int, saved: dict[str, Any]) -> MachineFacts:
    """All processes have to choose alike, so only the first one times anything. A resumed run has `saved` settings."""
    processes = PartialState()
    # A resumed run keeps its precision, also on a machine where a new run would get another.
    wanted = saved.get("dtype", "auto") if options.dtype == "auto" else options.dtype
    has_time, has_length = options.max_minutes or options.end_by, options.epochs or options.max_steps
    needs_speed = not saved and (options.fit_to_data or options.fit) and (has_time or not has_length)

    def measure() -> tuple[str, float, float | None]:
        dtype = choose_dtype(wanted, processes.device, width)
        products = speed.products_per_second(TIMED_WIDTH, dtype, processes.device) if needs_speed else 1.0
        limits = [60 * options.max_minutes] if options.max_minutes else []
        limits += [max(1.0, datetime.fromisoformat(options.end_by).timestamp() - time.time())] if options.end_by else []
        return dtype, products, min(limits, default=None)

    dtype, products, seconds = on_first_process(measure)
    return MachineFacts(
        device=processes.device.type,
        processes=processes.num_processes,
        dtype=dtype,
        threads=cpu.default_threads(),
        tokenizer_threads=cpu.tokenizer_threads(options.num_workers),
        products_per_second=products,
        seconds=seconds,
        can_use_muon=not launched_with("DEEPSPEED"),
    )


def fitted_to_data(
    stage: Stage, initial: InitialModel, data: RunData, machine: MachineFacts
) -> tuple[Stage, InitialModel]:
    """For a new run. A new model is described again, since it may now have another shape."""
    stage, initial = _fitted_to_rows(stage, initial, data)
    if not stage.options.fit_to_data:
        return stage, initial
    fitted = fit_to_data(
        stage.options, data.facts(initial.tokenizer, stage.options.max_seq_len), initial.shape, machine
    )
    options = fitted.options
    if fitted.notes:
        say("\n".join([*fitted.notes, "Any flag overrides this, and --config minimind keeps the standard recipe."]))
    if fitted.seconds_at_most:  # In case the machine proves slower than it seemed.
        end = on_first_process(lambda: time.time() + (fitted.seconds_at_most or 0))
        options = options.filled(end_by=datetime.fromtimestamp(end).astimezone().isoformat())
    is_reshaped = options.fit_to_data and initial.loaded is None
    return replace(stage, options=options), stage.initial_model(options) if is_reshaped else initial


def resolved(
    options: TrainOptions,
    initial: InitialModel,
    tokenizer: Tokenizer,
    data: RunData,
    machine: MachineFacts,
    state: dict[str, Any],
    saved: dict[str, Any],
) -> Resolved:
    """A resumed run has its checkpoint's `state`, and the settings `saved` in its config.toml."""
    resumed = None
    if state:
        size = UpdateSize(len(state["run"]["places"]), state["identity"]["--batch_size"])
        resumed = Resumed(size, state["identity"].get(ASKED_BATCH_SIZE), saved.get("compile"))
    return resolve(options, data.facts(tokenizer, options.max_seq_len), initial.shape, machine, resumed)


def _fitted_to_rows(stage: Stage, initial: InitialModel, data: RunData) -> tuple[Stage, InitialModel]:
    """A reply that is cut loses its end token. A length that the user gave stays, unless it is far too short."""
    options, tokenizer = stage.options, initial.tokenizer
    if tokenizer is None:
        return stage, initial
    if "max_seq_len" not in options.given:
        needed = needed_length(data.reader, tokenizer, getattr(options, "max_new_tokens", 0))
        if (length := min(needed, stage.longest_rows or LONGEST_FITTED, LONGEST_FITTED)) > options.max_seq_len:
            say(f"The rows are long, so the run raises --max_seq_len to {length}.")
            options, initial = with_length(options, length), _with_context(initial, length)
    refuse_short_length(data.reader, tokenizer, options.max_seq_len)
    return replace(stage, options=options), initial


def with_length(options: Options, length: int) -> Options:
    """A micro-batch keeps its positions, and so its memory. In GRPO, the batch size counts replies instead."""
    if "batch_size" in options.given or isinstance(options, GRPOOptions):
        return options.filled(max_seq_len=length)
    rows = max(1, options.batch_size * options.max_seq_len // length)
    return options.filled(max_seq_len=length, batch_size=rows, min_updates=fewest_updates(options))


def _with_context(initial: InitialModel, length: int) -> InitialModel:
    def build(tokenizer: Tokenizer) -> GPT:
        model = initial.build(tokenizer)
        model.config = replace(model.config, max_position_embeddings=max(model.config.max_position_embeddings, length))
        return model

    return replace(initial, build=build)
