"""Running a stage from its start to its end. Everything that can be refused is refused first."""

import os
from contextlib import closing
from pathlib import Path

from mindling.console import say
from mindling.devices import caches_every_shape, choose_device
from mindling.errors import MindlingError
from mindling.model.recording import recordable_stream
from mindling.train.checkpoint.results import result_step
from mindling.train.data.batching.source import SourceError
from mindling.train.hardware.cpu import tokenizer_threads
from mindling.train.hardware.processes import joined, on_first_process, refuse_unsupported
from mindling.train.hardware.runner import explained_out_of_memory
from mindling.train.loop import TrainingLoop
from mindling.train.options import TrainOptions
from mindling.train.report.trackers import refuse_missing_trackers
from mindling.train.run import folder as run_folder
from mindling.train.run import summary
from mindling.train.run.build import build_run
from mindling.train.run.data import RunData
from mindling.train.run.length import fitted_to_rows
from mindling.train.run.resuming import earlier_run, initial_model_of
from mindling.train.run.stage import Stage


def run_stage(stage: Stage) -> Path:
    """Return the run folder."""
    _check(stage.options)
    device = choose_device(stage.options.device)
    # `tokenizers` reads this once, when it first works in parallel.
    os.environ["RAYON_NUM_THREADS"] = str(tokenizer_threads(stage.options.num_workers))
    earlier = earlier_run(stage.options)
    initial = initial_model_of(stage, earlier)
    if not stage.options.data_path:
        summary.announce_built_in_rows(initial.settings.get("preset"))
    data = RunData.open(stage.options, stage.rows, stage.built_in_rows, earlier.identity if earlier else None)
    data.refuse_patience_without_held_out(stage.options.patience)
    if earlier is None:
        stage, initial = fitted_to_rows(stage, initial, data)

    with (
        joined(device) as processes,
        run_folder.opened(stage.options) as (folder, checkpoint),
        recordable_stream(processes.device, wanted=bool(stage.options.cuda_graphs)),
        explained_out_of_memory(),
    ):
        options, loop = build_run(stage, initial, data, processes, folder, checkpoint)
        # A run can also be at its end without its results: after a kill, or when its limit has been lowered.
        if loop.progress.finished and on_first_process(lambda: result_step(folder / "model")) == loop.progress.step:
            summary.announce_already_finished(options, folder)
        else:
            on_first_process(lambda: run_folder.write_config(options, folder))
            _train(options, loop, resumed=checkpoint is not None)
            summary.announce_end(loop, stage.try_with)
        is_first = processes.is_main_process
        del loop  # DDP has to go before its process group does.
    if options.push_to_hub and is_first:
        from mindling.exchange.hub import push_model

        say(f"Pushed to {push_model(folder, options.push_to_hub)}")
    return folder


def _check(options: TrainOptions) -> None:
    run_folder.refuse_occupied(options)
    refuse_unsupported(options)
    refuse_missing_trackers(options)
    if options.push_to_hub:
        from mindling.exchange.hub import check_login

        check_login(options.push_to_hub)


def _train(options: TrainOptions, loop: TrainingLoop, resumed: bool) -> None:
    with closing(loop.source), closing(loop.reporter.metrics), closing(loop.checkpointer), loop.reporter.bar, loop.stop:
        loop.source.seek(loop.progress.now.data)
        try:
            _begin(options, loop, resumed)
            loop.run()
        except SourceError as error:
            raise MindlingError(f"{error} The run is saved at step {loop.checkpointer.save_and_wait()}.") from error


def _begin(options: TrainOptions, loop: TrainingLoop, resumed: bool) -> None:
    metrics, step = loop.reporter.metrics, loop.progress.step
    metrics.start_trackers()
    summary.announce_start(options, loop)
    loop.updater.runner.fit_memory(options)
    if not loop.recovery.guard.recent.probe_losses:
        loop.recovery.probe_if_due(step)
    if resumed:
        summary.announce_extension(options, loop)
        metrics.event(step, "resume", f"continuing from step {step}")
    else:
        metrics.rewind(-1)
    if step == 0 and not (loop.checkpointer.weights_are_finite() and loop.evaluator.evaluate()):
        raise MindlingError("The model's loss is not finite before training. Try --dtype float32, or another --model.")
    if not resumed:
        loop.checkpointer.save()  # So that there is something to roll back to from the first step on.
    is_wanted = options.compile or options.cuda_graphs or caches_every_shape(loop.updater.accelerator.device)
    if is_wanted and not loop.progress.finished:
        wishes = {"compile": bool(options.compile), "cuda_graphs": bool(options.cuda_graphs)}
        loop.updater.runner.speed_up(loop.source.peek(), options, **wishes)
