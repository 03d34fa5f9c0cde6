"""Building the parts of the loop, and connecting them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from mindling.console import Progress
from mindling.train.checkpoint.checkpointer import Checkpointer
from mindling.train.checkpoint.results import ModelWriter
from mindling.train.data.batching.batches import Batch
from mindling.train.data.batching.source import UpdateSource
from mindling.train.guard.recovery import Recovery
from mindling.train.guard.rules import Guard
from mindling.train.guard.signals import StopRequest, resume_command
from mindling.train.hardware.precision import Precision
from mindling.train.loop import TrainingLoop
from mindling.train.options import TrainOptions
from mindling.train.progress import ResumeState, RunProgress
from mindling.train.progress.pacing import EVALUATING_SHARE, SAVING_SHARE, USUAL_INTERVAL, Pace
from mindling.train.report.evaluation import Evaluator
from mindling.train.report.held_out import HeldOut, measure_together
from mindling.train.report.metrics import Metrics
from mindling.train.report.reporter import Reporter
from mindling.train.report.samples import Sample
from mindling.train.update import WeightUpdater


def assemble_loop(
    options: TrainOptions,
    folder: Path,
    *,
    source: UpdateSource,
    updater: WeightUpdater,
    precision: Precision,
    guard: Guard,
    metrics: Metrics,
    state: ResumeState,
    writer: ModelWriter,
    identity: dict[str, Any],
    held_out: HeldOut | None,
    held_out_hash: int,
    write_samples: Callable[[], list[Sample]],
    probe_rows: list[Batch] | None,
) -> TrainingLoop:
    progress = RunProgress(options, state)
    # Where the evaluations end the run or roll it back, the clock must not decide when they happen.
    eval_interval = (
        options.eval_interval or options.guarded_eval_interval or (USUAL_INTERVAL if options.patience else None)
    )
    updater.runner.tell = lambda detail: metrics.event(progress.step + 1, "out_of_memory", detail)
    evaluating, saving = (
        Pace(progress, eval_interval, EVALUATING_SHARE),
        Pace(progress, options.save_interval, SAVING_SHARE),
    )
    progress.last_chores = lambda: evaluating.last_seconds + 2 * saving.last_seconds
    checkpointer = Checkpointer(
        saving,
        options.keep_checkpoints,
        folder,
        identity,
        parts={"run": progress, "guard": guard, "scaler": precision},
        progress=progress,
        updater=updater,
        writer=writer,
        trusted_step=guard.trusted_step,
        draw_curves=lambda: metrics.draw(updater.objective.declared),
    )
    fills_curve = options.eval_interval is None
    evaluator = Evaluator(evaluating, fills_curve, updater, held_out, held_out_hash, write_samples, progress, metrics)
    probe = (
        None if probe_rows is None else lambda: measure_together(updater, writer.tokenizer, probe_rows).means["loss"]
    )
    return TrainingLoop(
        source=source,
        updater=updater,
        progress=progress,
        recovery=Recovery(guard, progress, precision, checkpointer, metrics, probe),
        reporter=Reporter(options, updater, precision, progress, metrics, Progress("Training", 1, delay=0)),
        evaluator=evaluator,
        checkpointer=checkpointer,
        stop=StopRequest(resume_command(options)),
    )
