"""What a run says about itself at its start and at its end."""

import shlex

import torch
from accelerate.utils import gather_object
from tqdm import tqdm

from mindling.console import say, warn
from mindling.train.data.lanes import Stream
from mindling.train.display import describe
from mindling.train.trainee import Trainee

FULL_SIZE_PARAMETERS = 20_000_000


def announce(trainee: Trainee, stream: Stream) -> None:
    options, accelerator, model = trainee.options, trainee.updater.accelerator, trainee.model
    on_gpu = model.device.type == "cuda"
    device = torch.cuda.get_device_name(model.device) if on_gpu else f"CPU, threads: {torch.get_num_threads()}"
    parameters = sum(weight.numel() for weight in model.parameters())
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    shape = f"{model.config.num_hidden_layers} layers of width {model.config.hidden_size}"
    lines = {
        "Run folder": trainee.folder,
        "Device": device,
        "Precision": trainee.precision.dtype,
        "Processes": accelerator.num_processes,
        "Model": f"{shape}, {parameters:,} parameters" + (f", {trained:,} trained" if trained < parameters else ""),
        "Update": f"up to {stream.lane_count * options.batch_size * options.max_seq_len:,} tokens; "
        f"{accelerator.gradient_accumulation_steps} accumulation steps of {options.batch_size} x {options.max_seq_len}",
        "Planned": _plan(trainee, stream),
    }
    say("\n".join(f"{name:<11} {value}" for name, value in lines.items()))
    if not on_gpu and parameters > FULL_SIZE_PARAMETERS:
        warn("A full-size model is about to train on a CPU, where a real run takes days. A GPU takes hours.")
    if not on_gpu and options.dtype != "float32":
        warn(f"Most CPUs are far slower in {options.dtype} than with --dtype float32.")
    if trainee.updater.is_sharded:
        warn("DeepSpeed ZeRO-2 has no exact resume (the optimizer starts afresh), and no rollback.")


def conclude(trainee: Trainee) -> None:
    state = trainee.state
    time = tqdm.format_interval(state.seconds)
    say(
        f"Finished: {state.step:,} steps and {state.tokens:,} tokens in {time}, "
        f"{state.whole_run.pad_fraction:.1%} padding."
    )
    if state.held_out:
        say(f"Held-out {describe(state.held_out)}.")
    left_out = {
        "bad rows skipped": sum(place.bad_rows for place in state.places),
        "rows cut to fit --max_seq_len": sum(place.truncated for place in state.places),
        "rows dropped with nothing to train on": sum(place.dropped for place in state.places),
    }
    if any(left_out.values()):
        say(f"Data: {', '.join(f'{what}: {count:,}' for what, count in left_out.items() if count)}.")
    command = "generate" if trainee.options.stage == "pretrain" else "chat"
    say(f"The model is in {trainee.folder / 'model'}, and its curves are in curves.png. Try it:")
    say(f"  mindling {command} --model {shlex.quote(str(trainee.folder))}")


def _plan(trainee: Trainee, stream: Stream) -> str:
    """An epoch's steps are estimated from the pools at hand, since the rest has not been tokenized."""
    options = trainee.options
    steps_per_epoch = max(gather_object([lane.batches_in_pool() * len(lane.plan) for lane in stream.lanes]))
    limits = [f"{options.max_steps:,} steps"] if options.max_steps else []
    if options.epoch_limit:
        limits.append(
            f"{options.epoch_limit:g} x the data, about {round(steps_per_epoch * options.epoch_limit):,} steps"
        )
    if options.max_minutes:
        limits.append(f"{options.max_minutes:g} minutes")
    return " or ".join(limits) + ("" if options.epoch_limit else f" (an epoch is about {steps_per_epoch:,} steps)")
