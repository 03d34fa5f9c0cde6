"""What a run says about itself at its start and at its end."""

from datetime import datetime
from pathlib import Path

from tqdm import tqdm

from mindling.console import say, shell_command, warn
from mindling.devices import device_label
from mindling.figures import describe_figures
from mindling.locate import REPORT
from mindling.model.record import read_stages
from mindling.text import counted
from mindling.train.checkpoint.results import kept_name, result_step
from mindling.train.hardware.cpu import has_native_bf16
from mindling.train.loop import TrainingLoop
from mindling.train.optim.schedule import rate_factor
from mindling.train.options import TrainOptions
from mindling.train.options.groups import ScheduleOptions
from mindling.train.report.verdict import read_verdict


def announce_start(options: TrainOptions, loop: TrainingLoop) -> None:
    accelerator, model, lanes = (
        loop.updater.accelerator,
        loop.updater.objective.model,
        len(loop.progress.now.data.lanes),
    )
    on_gpu = model.device.type != "cpu"
    parameters = sum(weight.numel() for weight in model.parameters())
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    shape = f"{counted(model.config.num_hidden_layers, 'layer')} of width {model.config.hidden_size}"
    if experts := model.config.num_experts:
        shape += f", each with {experts} experts of which a token uses {model.config.num_experts_per_tok}"
    steps_per_epoch = loop.source.updates_per_epoch()
    lines = {
        "Run folder": loop.checkpointer.folder,
        "Device": device_label(model.device),
        "Precision": loop.recovery.precision.dtype,
        "Processes": accelerator.num_processes,
        "Model": f"{shape}, {parameters:,} parameters" + (f", {trained:,} trained" if trained < parameters else ""),
        "Update": f"up to {lanes * options.batch_size * options.max_seq_len:,} tokens; "
        f"{counted(accelerator.gradient_accumulation_steps, 'accumulation step')} "
        f"of {options.batch_size} x {options.max_seq_len}",
        "Planned": _plan(options, steps_per_epoch),
    }
    say("\n".join(f"{name:<11} {value}" for name, value in lines.items()))
    if not on_gpu and options.dtype != "float32" and not (options.dtype == "bfloat16" and has_native_bf16()):
        warn(f"This CPU is probably far slower in {options.dtype} than with --dtype float32.")


def announce_already_finished(options: ScheduleOptions, folder: Path) -> None:
    limits = {"--epochs": options.epoch_limit, "--max_steps": options.max_steps, "--max_minutes": options.max_minutes}
    flags = " and ".join(flag for flag, limit in (limits | {"--patience": options.patience}).items() if limit)
    say(f"The run in {folder} has already finished. To train it further, raise {flags}.")


def announce_extension(options: TrainOptions, loop: TrainingLoop) -> None:
    model, progress = loop.checkpointer.folder / "model", loop.progress
    if model.is_dir() and not progress.finished:
        say(f"This run has finished before. When it does again, the earlier model moves to {kept_name(model)}.")
        if result_step(model) == progress.step:
            factor = rate_factor(options, progress.step + 1, progress.share) * loop.recovery.rate_factor
            rate = options.peak_rate * factor
            say(
                f"The schedule is stretched over the new length, so the learning rate, which had annealed, "
                f"goes on at {rate:.2g}. Expect the loss to rise for a while, and to fall again as the rate does."
            )


def announce_end(loop: TrainingLoop, try_with: str) -> None:
    state, folder = loop.progress.now, loop.checkpointer.folder
    verdict, figures = read_verdict(folder), read_stages(folder / "model")[-1]["held_out"]
    assert verdict is not None
    say("\n".join(["", *verdict.sentences, ""]))
    time = tqdm.format_interval(state.seconds)
    say(
        f"Finished: {counted(state.step, 'step')} and {state.tokens:,} tokens in {time}, "
        f"{state.whole_run.pad_fraction:.1%} padding."
    )
    if figures:
        say(f"Held-out {describe_figures(figures, loop.updater.objective.declared)}.")
    if loop.progress.was_cut_short:
        say(f"The time limit ended the run early, after {state.data.epochs_done:.2g} x the data.")
    if loop.progress.out_of_patience:
        waited = counted(state.evaluations_since_best, "evaluation")
        say(f"--patience ended the run, after {waited} without a better result.")
    left_out = {
        "bad rows skipped": sum(lane.bad_rows for lane in state.data.lanes),
        "rows cut to fit --max_seq_len": sum(lane.truncated for lane in state.data.lanes),
        "rows dropped with nothing to train on": sum(lane.dropped for lane in state.data.lanes),
    }
    if any(left_out.values()):
        say(f"Data: {', '.join(f'{what}: {count:,}' for what, count in left_out.items() if count)}.")
    say(f"The model is in {folder / 'model'}, and its report is {folder / REPORT}.")
    if not verdict.is_poor:
        say(f"Try it:\n  mindling {try_with} --model {shell_command([folder])}")


def _plan(options: ScheduleOptions, steps_per_epoch: int) -> str:
    limits = [counted(options.max_steps, "step")] if options.max_steps else []
    if options.epoch_limit:
        limits.append(
            f"{options.epoch_limit:g} x the data, about {counted(round(steps_per_epoch * options.epoch_limit), 'step')}"
        )
    if options.max_minutes and not options.end_by:
        limits.append(counted(float(f"{options.max_minutes:.3g}"), "minute"))
    if options.end_by:
        limits.append(f"until {datetime.fromisoformat(options.end_by).astimezone():%H:%M:%S}")
    return " or ".join(limits) + (
        "" if options.epoch_limit else f" (an epoch is about {counted(steps_per_epoch, 'step')})"
    )
