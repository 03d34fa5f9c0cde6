"""Deciding, once, everything that the flags left open, so that config.toml tells the whole truth from any folder."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState

from mindling.tokenizer.bpe import Tokenizer
from mindling.train.hardware import cpu, speed
from mindling.train.hardware.precision import choose_dtype
from mindling.train.hardware.processes import on_first_process
from mindling.train.options import TrainOptions
from mindling.train.options.fitting import STEP_COST, fitted_settings, fitted_size
from mindling.train.options.settings import saved_settings
from mindling.train.options.update_size import (
    UpdateSize,
    fewest_updates,
    requested_size,
    resumed_size,
    shrunk,
    with_room_for,
)
from mindling.train.run.data import RunData
from mindling.train.run.identity import ASKED_BATCH_SIZE
from mindling.train.run.initial_model import InitialModel

SHORT_RUN_STEPS, SHORT_RUN_BYTES, SHORT_RUN_MINUTES = 2000, 200_000_000, 5
# Five minutes of a laptop's work. A token takes six operations for each weight.
SHORT_RUN_OPERATIONS = 3e13


def resolve(
    options: TrainOptions,
    *,
    folder: Path,
    processes: PartialState,
    initial: InitialModel,
    tokenizer: Tokenizer,
    data: RunData,
    saved: dict[str, Any] | None,
) -> tuple[TrainOptions, int]:
    """Return the full options, and the number of lanes. `saved` is the state of the checkpoint that is resumed."""
    # A resumed run keeps what was decided for it, also on a machine where a new run would get something else.
    earlier = {} if saved is None else saved_settings(folder)
    wanted = earlier.get("dtype", "auto") if options.dtype == "auto" else options.dtype
    dtype = on_first_process(lambda: choose_dtype(wanted, processes.device, initial.shape.hidden_size))
    if saved is None:
        in_time = on_first_process(lambda: _tokens_in_time(options, processes, initial, dtype))
        size, fitted = _fit(
            options,
            _tokens_in_data(options, tokenizer, data),
            in_time,
            initial.shape.hidden_size,
            processes.num_processes,
        )
    else:
        was = UpdateSize(len(saved["run"]["places"]), saved["identity"]["--batch_size"])
        size = resumed_size(options, processes.num_processes, was, saved["identity"].get(ASKED_BATCH_SIZE))
        fitted = {name: earlier[name] for name in fitted_settings(options, 1, 1) if name in earlier}
    # Compiled code rounds differently, so a CPU would no longer resume bit for bit if the choice changed.
    compile = earlier.get("compile") if options.compile is None and processes.device.type == "cpu" else options.compile
    if compile is None:
        compile = _repays_compiling(options, processes.device, initial, size, data, tokenizer)
    values: dict[str, Any] = {
        "out_dir": folder,
        "data_path": tuple(map(absolute, options.data_path)),
        **{name: absolute(path) for name in ("val_path", "model", "tokenizer") if (path := getattr(options, name))},
        **initial.settings,
        "batch_size": size.batch_size,
        "accumulation_steps": -(-size.lanes // processes.num_processes),
        "min_updates": fewest_updates(options),
        "learning_rate": options.peak_rate,
        "beta2": options.beta2_for(size.lanes * size.batch_size / options.batch_size),
        **fitted,
        "fit": (),
        "dtype": dtype,
        "compile": compile,
        "num_threads": options.num_threads or cpu.default_threads(),
        "num_workers": cpu.tokenizer_threads(options.num_workers),
    }
    return replace(options, **values), size.lanes


def _tokens_in_data(options: TrainOptions, tokenizer: Tokenizer, data: RunData) -> float:
    """About how many tokens the epochs hold. Infinite if they set no limit, or if nothing depends on it."""
    if not (options.epoch_limit and (options.fit or fewest_updates(options))):
        return math.inf
    return data.estimate_positions(tokenizer, options.max_seq_len) * options.epoch_limit


def _tokens_in_time(options: TrainOptions, processes: PartialState, initial: InitialModel, dtype: str) -> float:
    """The same for --max_minutes."""
    if not (options.max_minutes and options.fit):
        return math.inf
    # A token takes six operations for each weight, and training reaches about half of the bare products' speed.
    operations = speed.products_per_second(initial.shape.hidden_size, dtype, processes.device) / 2
    return float(60 * options.max_minutes * processes.num_processes * operations / (6 * initial.active_parameters))


def _fit(
    options: TrainOptions, in_data: float, in_time: float, width: int, processes: int
) -> tuple[UpdateSize, dict[str, float]]:
    size = requested_size(options, processes)
    if options.fit and math.isfinite(tokens := min(in_data, in_time)):
        size = fitted_size(options, size, tokens, width, processes)
    if fewest := fewest_updates(options):
        size = shrunk(size, in_data / fewest / options.max_seq_len, processes)
    size = with_room_for(options.fewest_rows, size, processes)
    positions = size.lanes * size.batch_size * options.max_seq_len
    updates = min(options.max_steps or math.inf, in_data / positions, in_time / (positions + STEP_COST * width))
    return size, fitted_settings(options, updates, width)


def _repays_compiling(
    options: TrainOptions,
    device: torch.device,
    initial: InitialModel,
    size: UpdateSize,
    data: RunData,
    tokenizer: Tokenizer,
) -> bool:
    """Compiling takes up to a minute, so the first limit that ends the run has to lie well beyond that."""
    is_long = [options.max_minutes >= SHORT_RUN_MINUTES] if options.max_minutes else []
    if device.type == "cuda":
        is_long += [options.max_steps >= SHORT_RUN_STEPS] if options.max_steps else []
        is_long += (
            [data.reader.blocks.total_bytes * epochs >= SHORT_RUN_BYTES] if (epochs := options.epoch_limit) else []
        )
    elif device.type == "cpu":
        tokens = [options.max_steps * size.lanes * size.batch_size * options.max_seq_len] if options.max_steps else []
        if options.epoch_limit:
            tokens.append(round(data.estimate_positions(tokenizer, options.max_seq_len) * options.epoch_limit))
        is_long += [6 * initial.active_parameters * each >= SHORT_RUN_OPERATIONS for each in tokens]
    return device.type in ("cuda", "cpu") and all(is_long)


def absolute(name: str) -> str:
    """Hub ids and hf:// paths stay as they are."""
    path = Path(name).expanduser()
    return str(path.absolute()) if path.exists() or (set(name) & set("*?[") and "://" not in name) else name
