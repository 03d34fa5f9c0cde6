"""Setting a run up, in order, and handing it to the loop. Everything that can be refused is refused first."""

import os
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState

from mindling.console import say
from mindling.errors import MindlingError
from mindling.files import written_aside
from mindling.model.config import SHAPE_FLAGS
from mindling.model.gpt import GPT
from mindling.tokenizer.bpe import Tokenizer
from mindling.train import checkpoint, machine, run_folder
from mindling.train.data.examples import RowFormat
from mindling.train.data.lanes import BatchMaker, Place, Stream
from mindling.train.display import Display
from mindling.train.guard import Guard
from mindling.train.loop import Loop
from mindling.train.metrics import Metrics, refuse_missing_trackers, trackers
from mindling.train.objectives import Objective
from mindling.train.optim import build_optimizer
from mindling.train.options import PretrainOptions, TrainOptions
from mindling.train.origin import Origin, load_origin, new_tokenizer, starting_model, weights_fingerprint, write_sample
from mindling.train.precision import Precision, choose_dtype
from mindling.train.processes import build_accelerator, joined, on_first_process, refuse_unsupported
from mindling.train.run_data import RunData
from mindling.train.settings import config_text
from mindling.train.signals import StopRequest, resume_command
from mindling.train.state import RunState
from mindling.train.summary import announce, conclude
from mindling.train.trainee import Trainee
from mindling.train.update import Updater
from mindling.train.update_size import UpdateSize, requested_size, resumed_size, shrunk

# These decide which examples each update holds, or what the saved optimizer state means.
KEPT_ON_RESUME = (
    *("seed", "max_seq_len", "batch_size", "text_key", "optimizer"),
    *("lora_rank", "lora_alpha", "lora_targets", "preset", *SHAPE_FLAGS),
)
SHORT_RUN_STEPS, SHORT_RUN_BYTES = 2000, 200_000_000


def train(options: TrainOptions, row_format: RowFormat[Any], make_objective: Callable[[GPT], Objective]) -> Path:
    """Run one stage, which is its rows plus its objective. Return the run folder."""
    run_folder.refuse_occupied(options)
    refuse_unsupported(options)
    refuse_missing_trackers(options)
    if options.push_to_hub:
        from mindling.exchange.hub import check_login

        check_login(options.push_to_hub)
    # `tokenizers` reads this once, when it first works in parallel.
    workers = machine.cores_per_process() if options.num_workers is None else max(1, options.num_workers)
    os.environ["RAYON_NUM_THREADS"] = str(workers)
    origin = load_origin(options)
    data = RunData.open(options, row_format)
    if origin.tokenizer is not None:
        data.refuse_mostly_dropped(origin.tokenizer, options.max_seq_len)

    with joined() as processes, ExitStack() as stack:
        options = _effective(replace(options, num_workers=workers), processes, origin, data)
        folder = on_first_process(lambda: options.out_dir or run_folder.new_folder(options.stage))
        on_first_process(lambda: stack.enter_context(run_folder.held(folder)))
        if not folder.is_dir():
            raise MindlingError(f"This machine cannot see {folder}. All machines need --out_dir on one shared disk.")
        saved = on_first_process(lambda: checkpoint.newest_whole(folder))
        if saved is None and (folder / "model").is_dir():
            raise MindlingError(f"{folder} has finished, and has no checkpoint left. Build on it with --model instead.")
        if saved is None and options.resume:
            say(f"{folder} has no checkpoint to resume, so the run starts from the beginning.")
        trainee = _assemble(replace(options, out_dir=folder), processes, origin, data, make_objective, folder, saved)

        if saved is not None and trainee.progress >= 1:
            limits = {
                "--epochs": options.epoch_limit,
                "--max_steps": options.max_steps,
                "--max_minutes": options.max_minutes,
            }
            flags = " and ".join(flag for flag, limit in limits.items() if limit)
            say(f"The run in {folder} has already finished. To train it further, raise {flags}.")
            if not (folder / "model").is_dir():
                on_first_process(trainee.write_results)
        else:
            _run(trainee, data, processes, resumed=saved is not None)
            conclude(trainee)
        is_first = processes.is_main_process
        del trainee  # DDP has to go before its process group does.
    if options.push_to_hub and is_first:
        from mindling.exchange.hub import push_model

        say(f"Pushed to {push_model(folder, options.push_to_hub)}")
    return folder


def _run(trainee: Trainee, data: RunData, processes: PartialState, resumed: bool) -> None:
    options, state, on_gpu = trainee.options, trainee.state, processes.device.type == "cuda"
    on_first_process(lambda: _write_config(options, trainee.folder))
    maker = BatchMaker(
        data.reader, trainee.tokenizer, options.batch_size, options.max_seq_len, data.held_out_hashes, on_gpu
    )
    stream = Stream(maker, len(state.places), options.seed, processes.process_index, processes.num_processes)
    with closing(stream), closing(trainee.metrics), StopRequest(resume_command(options)) as stop:
        stream.seek(state.epoch, state.places)
        trainee.metrics.start_trackers()
        announce(trainee, stream)
        if resumed:
            trainee.metrics.event(state.step, "resume", f"continuing from step {state.step}")
        else:
            trainee.metrics.rewind(-1)
            if not (trainee.weights_are_finite() and trainee.evaluate()):
                raise MindlingError(
                    "The model's loss is not finite before training. Try --dtype float32, or another --model."
                )
            # So that there is something to roll back to from the first step on.
            trainee.save_if_new()
        if options.compile:
            _compile(trainee)
        with closing(Display()) as display:
            Loop(trainee, stream, stop, display).run()


def _assemble(
    options: TrainOptions,
    processes: PartialState,
    origin: Origin,
    data: RunData,
    make_objective: Callable[[GPT], Objective],
    folder: Path,
    saved: Path | None,
) -> Trainee:
    if (tokenizer := origin.tokenizer) is None:
        assert isinstance(options, PretrainOptions)
        tokenizer = new_tokenizer(options, data.reader, data.held_out_hashes, saved)
    saved_state = None if saved is None else checkpoint.read_state(saved)
    lanes, batch_size = _update_size(options, processes.num_processes, tokenizer, data, saved_state)
    options = replace(options, batch_size=batch_size, accumulation_steps=-(-lanes // processes.num_processes))
    options = replace(options, beta2=options.beta2_for(lanes))
    identity = _identity(options, origin, tokenizer, data)
    if saved_state is not None:
        run_folder.refuse_changes(saved_state["identity"], identity, [source.name for source in data.reader.sources])

    accelerator = build_accelerator(options, processes.device, trackers(options, folder))
    model = starting_model(options, origin.model, tokenizer).to(accelerator.device)
    objective = make_objective(model)  # Before the checkpoint's weights: DPO's reference is the starting model.
    if saved is not None:
        checkpoint.restore_weights(saved, model)
    updater = Updater(accelerator, objective, build_optimizer(model, options), options.grad_clip)
    held_out = data.held_out_batches(tokenizer, options, processes.process_index, processes.num_processes)
    trainee = Trainee(
        options=options,
        folder=folder,
        tokenizer=tokenizer,
        updater=updater,
        precision=Precision(accelerator, updater.prepared, options),
        guard=Guard(options, objective.spike_margin),
        metrics=Metrics(accelerator, options, folder),
        state=RunState([Place()] * lanes),
        identity=identity,
        stages=[*origin.stages, _stage_record(options, data)],
        held_out=held_out,
        write_sample=lambda: write_sample(model, tokenizer, options.stage != "pretrain", held_out),
    )
    if saved is not None:
        trainee.restore(saved, remedies=True)
    return trainee


def _update_size(
    options: TrainOptions, processes: int, tokenizer: Tokenizer, data: RunData, saved: dict[str, Any] | None
) -> UpdateSize:
    if saved is not None:
        return resumed_size(
            options, processes, UpdateSize(len(saved["run"]["places"]), saved["identity"]["--batch_size"])
        )
    size = requested_size(options, processes)
    if options.min_updates and options.epoch_limit:
        positions = data.estimate_positions(tokenizer, options.max_seq_len) * options.epoch_limit
        size = shrunk(size, positions / options.min_updates / options.max_seq_len, processes)
    return size


def _effective(options: TrainOptions, processes: PartialState, origin: Origin, data: RunData) -> TrainOptions:
    """Fill in what was left to a default, so that config.toml tells the whole truth from any folder."""
    on_gpu = processes.device.type == "cuda"
    threads = options.num_threads or machine.default_threads()
    torch.set_num_threads(threads)
    if not on_gpu:
        machine.keep_freed_memory()
    by_data = data.reader.blocks.total_bytes * (options.epoch_limit or 0) >= SHORT_RUN_BYTES
    is_long = options.max_steps >= SHORT_RUN_STEPS if options.max_steps else by_data or (options.max_minutes or 0) >= 5
    values: dict[str, Any] = {
        "data_path": tuple(map(_absolute, options.data_path)),
        **{name: _absolute(path) for name in ("val_path", "model", "tokenizer") if (path := getattr(options, name))},
        "dtype": choose_dtype(options.dtype, processes.device),
        "learning_rate": options.peak_rate,
        "compile": on_gpu and is_long if options.compile is None else options.compile,
        "num_threads": threads,
    }
    if isinstance(options, PretrainOptions) and origin.model is None:
        values |= {name: getattr(options.shape(), name) for name in SHAPE_FLAGS} | {"preset": options.preset_name}
        if origin.tokenizer is not None:
            values["vocab_size"] = origin.tokenizer.vocab_size
    return replace(options, **values)


def _identity(options: TrainOptions, origin: Origin, tokenizer: Tokenizer, data: RunData) -> dict[str, Any]:
    kept = {name: value for name, value in asdict(options).items() if name in KEPT_ON_RESUME}
    return {
        "stage": options.stage,
        **{f"--{name}": list(value) if isinstance(value, tuple) else value for name, value in kept.items()},
        "data": [source.fingerprint() for source in data.reader.sources],
        "tokenizer": tokenizer.fingerprint,
        "starting model": origin.model and weights_fingerprint(origin.model),
        "held-out share (--val_path, --val_fraction)": 0 if options.val_path else options.val_fraction,
    }


def _stage_record(options: TrainOptions, data: RunData) -> dict[str, Any]:
    """This goes wherever the model goes, so it holds no local paths."""
    files = [Path(source.name).name for source in data.reader.sources]
    return {
        "stage": options.stage,
        "data": files if options.data_path else ["built-in generated sample"],
        "optimizer": options.optimizer,
        "learning_rate": options.peak_rate,
        "max_seq_len": options.max_seq_len,
        "lora_rank": getattr(options, "lora_rank", 0),
        "base": options.model if options.model and not Path(options.model).exists() else None,
    }


def _compile(trainee: Trainee) -> None:
    """Compile now, on a batch that changes nothing, so that the clock of the run counts training alone."""
    say("Compiling, which can take a minute. --no_compile skips it.")
    started = time.perf_counter()
    if machine.compile_blocks(trainee.model):
        trainee.updater.rehearse()
        say(f"Compiled in {time.perf_counter() - started:.0f} s.")


def _write_config(options: TrainOptions, folder: Path) -> None:
    with written_aside(folder / "config.toml") as aside:
        aside.write_bytes(config_text(options).encode(errors="surrogateescape"))


def _absolute(name: str) -> str:
    """Hub ids and hf:// paths stay as they are."""
    path = Path(name).expanduser()
    return str(path.absolute()) if path.exists() or (set(name) & set("*?[") and "://" not in name) else name
