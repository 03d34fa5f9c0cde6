"""What a run says about itself at its start and at its end."""

from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from tqdm import tqdm

from mindling.console import say, shell_command, warn
from mindling.devices import device_label
from mindling.figures import describe_figures
from mindling.locate import REPORT
from mindling.model.record import read_stages
from mindling.text import counted, share_or_times
from mindling.train.checkpoint.results import kept_name, result_step
from mindling.train.hardware.cpu import has_native_bf16
from mindling.train.loop import TrainingLoop
from mindling.train.optim.schedule import rate_factor
from mindling.train.options import TrainOptions
from mindling.train.options.groups import ScheduleOptions
from mindling.train.options.length import LIMITS, Length
from mindling.train.progress import RunProgress
from mindling.train.recipe import Recipe
from mindling.train.report.verdict import read_verdict
from mindling.train.run.reasons import describe

MANY_ACCUMULATION_STEPS = 64


def announce_recipe(options: TrainOptions, recipe: Recipe, advice: list[str], resumed: bool) -> None:
    if not resumed:
        say(describe(options, recipe))
    elif options.accumulation_steps not in (None, recipe.accumulation_steps):
        say(
            f"A resumed run keeps its micro-batches ({recipe.micro_batches} in each update), so --accumulation_steps "
            "is not used."
        )
    if recipe.accumulation_steps > MANY_ACCUMULATION_STEPS:
        warn(
            f"With {recipe.accumulation_steps} accumulation steps, the weights are updated rarely, so the model may "
            "learn slowly. A new run with fewer --accumulation_steps would update them more often."
        )
    for sentence in advice:
        say(sentence)


def announce_start(options: TrainOptions, recipe: Recipe, loop: TrainingLoop) -> None:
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
        "Update": (
            f"up to {lanes * recipe.batch_size * recipe.max_seq_len:,} tokens, in "
            f"{counted(accelerator.gradient_accumulation_steps, 'accumulation step')} of "
            f"{counted(recipe.batch_size, 'sequence')} of {recipe.max_seq_len} tokens"
        ),
        "Planned": _plan(options, recipe, steps_per_epoch),
    }
    say("\n".join(f"{name:<11} {value}" for name, value in lines.items()))
    if not on_gpu and recipe.dtype != "float32" and not (recipe.dtype == "bfloat16" and has_native_bf16()):
        warn(f"This CPU is probably far slower in {recipe.dtype} than with --dtype float32.")


def announce_already_finished(progress: RunProgress, folder: Path) -> None:
    flags = [f"--{name}" for name in LIMITS if getattr(progress.recipe, name)]
    if progress.patience:
        flags.append("--patience")
    say(f"The run in {folder} has already finished. To train it further, raise {' and '.join(flags)}.")


def announce_extension(loop: TrainingLoop) -> None:
    model, progress = loop.checkpointer.folder / "model", loop.progress
    if model.is_dir() and not progress.finished:
        say(f"This run has finished before. When it finishes again, the earlier model moves to {kept_name(model)}.")
        if result_step(model) == progress.step:
            factor = rate_factor(progress.recipe, progress.step + 1, progress.share) * loop.recovery.rate_factor
            rate = progress.recipe.learning_rate * factor
            say(
                "The learning rate had fallen toward the end of the run. Now that the run is longer, the rate goes on "
                f"at {rate:.2g}. Expect the loss to rise for a while, and to fall again as the rate does."
            )


def announce_end(loop: TrainingLoop, try_with: str) -> None:
    folder = loop.checkpointer.folder
    verdict = read_verdict(folder)
    assert verdict is not None
    say("\n".join(["", *verdict.sentences, "", *closing_lines(loop, folder)]))
    if command := command_to_try(try_with, folder):
        say(f"Try it:\n  {command}")


def command_to_try(try_with: str, folder: Path) -> str:
    """There is none for a poor model, whose verdict has the next step."""
    verdict = read_verdict(folder)
    return "" if verdict and verdict.is_poor else shell_command(["mindling", try_with, "--model", folder])


def closing_lines(loop: TrainingLoop, folder: Path) -> Iterator[str]:
    state, figures = loop.progress.now, read_stages(folder / "model")[-1]["held_out"]
    time = tqdm.format_interval(state.seconds)
    yield (
        f"Finished: {counted(state.step, 'step')} and {state.tokens:,} tokens in {time}. Padding filled "
        f"{state.whole_run.pad_fraction:.1%} of the batches."
    )
    if figures:
        yield f"Held-out {describe_figures(figures, loop.updater.objective.declared)}."
    if loop.progress.out_of_patience:
        waited = counted(state.evaluations_since_best, "evaluation")
        yield f"--patience ended the run, after {waited} without a better result."
    left_out = {
        "bad rows skipped": sum(lane.bad_rows for lane in state.data.lanes),
        "rows cut to fit --max_seq_len": sum(lane.truncated for lane in state.data.lanes),
        "rows dropped with nothing to train on": sum(lane.dropped for lane in state.data.lanes),
    }
    if any(left_out.values()):
        yield f"Data: {', '.join(f'{what}: {count:,}' for what, count in left_out.items() if count)}."
    yield f"The model is in {folder / 'model'}, and its report is {folder / REPORT}."


def _plan(options: ScheduleOptions, length: Length, steps_per_epoch: int) -> str:
    limits = [counted(length.max_steps, "step")] if length.max_steps else []
    if length.max_tokens:
        limits.append(counted(length.max_tokens, "token"))
    if length.epochs:
        steps = counted(round(steps_per_epoch * length.epochs), "step")
        limits.append(f"reading {share_or_times(length.epochs, 'the data')}, in about {steps}")
    if minutes := min(filter(None, (length.max_minutes, options.within_minutes)), default=None):
        limits.append(counted(float(f"{minutes:.3g}"), "minute"))
    if options.end_by:
        limits.append(f"until {datetime.fromisoformat(options.end_by).astimezone():%H:%M:%S}")
    if length.epochs:
        return " or ".join(limits)
    return f"{' or '.join(limits)} (an epoch is about {counted(steps_per_epoch, 'step')})"
