"""Running a stage from its start to its end. Everything that can be refused is refused first."""

import os
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState

from mindling.console import Progress, say, warn
from mindling.devices import caches_every_shape, choose_device
from mindling.errors import MindlingError
from mindling.locate import checkpoint_step
from mindling.model.function import edit_of
from mindling.model.own_sampling import after_training
from mindling.model.recording import recordable_stream
from mindling.tokenizer.bpe import Tokenizer
from mindling.train.augment import Augmenter
from mindling.train.checkpoint.average import WeightAverage
from mindling.train.checkpoint.checkpointer import Checkpointer
from mindling.train.checkpoint.results import ModelWriter, result_step
from mindling.train.checkpoint.tensors import restore_weights
from mindling.train.data.batching.source import SourceError
from mindling.train.guard.recovery import Recovery
from mindling.train.guard.signals import StopRequest, resume_command
from mindling.train.hardware import cpu
from mindling.train.hardware.memory import refuse_to_swap
from mindling.train.hardware.precision import Precision
from mindling.train.hardware.processes import build_accelerator, joined, on_first_process, refuse_unsupported
from mindling.train.hardware.runner import explained_out_of_memory
from mindling.train.loop import TrainingLoop
from mindling.train.objectives.routing import Balanced
from mindling.train.optim.build import build_optimizer
from mindling.train.options import TrainOptions
from mindling.train.options.settings import config_values
from mindling.train.progress import USUAL_INTERVAL, Deadline, ResumeState, RunProgress
from mindling.train.recipe import Recipe
from mindling.train.report.evaluation import Evaluator, HeldOut, HeldOutBatches, measure_together
from mindling.train.report.metrics import Metrics, refuse_missing_trackers, trackers
from mindling.train.report.reporter import Reporter
from mindling.train.report.run_report import write_run_report
from mindling.train.report.samples import ChosenSamples, Sample
from mindling.train.report.status import LiveReport, Status, from_anywhere, read_status
from mindling.train.result import ResultChooser
from mindling.train.run import choosing, summary
from mindling.train.run import folder as run_folder
from mindling.train.run.chat_defaults import with_chat_defaults
from mindling.train.run.data import RunData
from mindling.train.run.edited_code import check_edited_code
from mindling.train.run.identity import ASKED_BATCH_SIZE, identity_of, refuse_changes, stage_record
from mindling.train.run.initial_model import InitialModel, own_tokenizer
from mindling.train.run.reasons import write_reasons
from mindling.train.run.stage import Stage
from mindling.train.run.yardsticks import yardsticks_of
from mindling.train.update import WeightUpdater


def run_stage(stage: Stage) -> Path:
    """Return the run folder."""
    # 1. Check the flags.
    run_folder.refuse_occupied(stage.options)
    refuse_unsupported(stage.options)
    refuse_missing_trackers(stage.options)
    stage.options.refuse_mistyped_end()
    deadline = Deadline.of(stage.options)
    if stage.options.push_to_hub:
        from mindling.exchange import hub  # Few runs need it, and it is slow to import.

        hub.check_login(stage.options.push_to_hub)
    device = choose_device(stage.options.device)
    # `tokenizers` reads this once, when it first works in parallel.
    os.environ["RAYON_NUM_THREADS"] = str(cpu.tokenizer_threads(stage.options.num_workers))

    # 2. Open the starting model and the data. Nothing has been written yet.
    earlier = run_folder.earlier_run(stage.options)
    initial = run_folder.initial_model_of(stage, earlier)
    if not stage.options.data_path:
        say("Without --data_path, this run uses the built-in sample of generated Chinese and English.")
    data = RunData.read(stage.options, stage.rows, stage.built_in_rows, earlier.identity if earlier else None)
    initial = with_chat_defaults(initial, data.reader, stage.learns_to_think, earlier.checkpoint if earlier else None)

    with joined(device) as processes, explained_out_of_memory(), ExitStack() as stack:
        cpu.use_cores(stage.options.num_threads, processes.device)
        refuse_to_swap(processes.device)

        # 3. Choose whatever the settings leave open: first the model and the length, then, with a tokenizer, the rest.
        begun = choosing.begin(stage, initial, data, earlier, deadline)
        draft = begun.draft
        check_edited_code(draft.shape, will_push=bool(stage.options.push_to_hub))
        data.prepared(draft.values["val_fraction"], draft.context)
        data.refuse_patience_without_held_out(stage.options.patience)
        folder, checkpoint = stack.enter_context(run_folder.opened(stage.options))
        stack.enter_context(recordable_stream(processes.device, wanted=bool(stage.options.cuda_graphs)))
        tokenizer = initial.tokenizer or own_tokenizer(
            draft.shape.vocab_size, data.reader, data.held_out_hashes, checkpoint
        )
        recipe = begun.finish(data, tokenizer)
        options = draft.options.filled(out_dir=folder, **_absolute_paths(stage.options))

        # 4. A resumed run has to be the one that was saved.
        state, saved = (earlier.state, earlier.config) if earlier else ({}, {})
        identity = identity_of(options, recipe, initial, tokenizer, data) | stage.kept_on_resume
        was = state.get("identity", {})
        if checkpoint:
            refuse_changes(was, identity, [source.name for source in data.reader.files])
        identity[ASKED_BATCH_SIZE] = was.get(ASKED_BATCH_SIZE, recipe.batch_size)

        # 5. Build the loop: new, or as its checkpoint left it.
        loop = _build_loop(stage, options, recipe, initial, tokenizer, data, deadline, identity, checkpoint)
        if checkpoint:
            # After the user has changed the rate or the precision, what was tried with the old ones says nothing.
            if any(name in saved and saved[name] != getattr(recipe, name) for name in ("learning_rate", "dtype")):
                loop.recovery.guard.restore(state["guard"])
                loop.recovery.forget_retries(checkpoint_step(checkpoint))
            loop.recovery.resume(checkpoint)
            if data.is_migrating:  # They were measured on other rows.
                loop.recovery.guard.recent.probe_losses.clear()

        # 6. Train. A run can be at its end without its results: after a kill, or when its limit has been lowered.
        if loop.progress.finished and on_first_process(lambda: result_step(folder / "model")) == loop.progress.step:
            summary.announce_already_finished(loop.progress, folder)
            if (status := read_status(folder)) and status.state != "finished":  # It was killed at its very end.
                _finish_report(loop, stage.try_with)
        else:
            on_first_process(lambda: run_folder.write_config(config_values(options, recipe.settings()), folder))
            on_first_process(lambda: write_reasons(folder, options, recipe, draft.time))
            summary.announce_recipe(options, recipe, begun.advice, resumed=checkpoint is not None)
            with loop.reporter.report, explained_out_of_memory():  # So that the report has the explanation too.
                _train(options, recipe, loop, resumed=checkpoint is not None)
                _finish_report(loop, stage.try_with)
            summary.announce_end(loop, stage.try_with)
        is_first = processes.is_main_process
        del loop  # DDP has to go before its process group does.
    if options.push_to_hub and is_first:
        say(f"Pushed to {hub.push_model(folder, options.push_to_hub)}")
    return folder


def _absolute_paths(options: TrainOptions) -> dict[str, Any]:
    """So that config.toml serves from any folder. Hub ids and hf:// paths stay as they are."""

    def absolute(name: str) -> str:
        path = Path(name).expanduser()
        return str(path.absolute()) if path.exists() or (set(name) & set("*?[") and "://" not in name) else name

    single = {flag: getattr(options, flag, None) for flag in ("val_path", "model", "tokenizer", "teacher")}
    paths = {flag: absolute(name) for flag, name in single.items() if name}
    return {**paths, "data_path": tuple(map(absolute, options.data_path))}


def _build_loop(
    stage: Stage,
    options: TrainOptions,
    recipe: Recipe,
    initial: InitialModel,
    tokenizer: Tokenizer,
    data: RunData,
    deadline: Deadline | None,
    identity: dict[str, Any],
    checkpoint: Path | None,
) -> TrainingLoop:
    """Each part is complete when it is made, and is handed to those below it."""
    folder = Path(str(options.out_dir))
    accelerator = build_accelerator(options, recipe, PartialState().device, trackers(options, folder))
    metrics = Metrics(accelerator, options, config_values(options, recipe.settings()), folder)

    # The model, its loss, and what updates it.
    torch.manual_seed(options.seed)
    base = run_folder.keep_base(stage, initial, folder, resumed=checkpoint is not None)
    run_folder.keep_teacher(stage.teacher, folder, resumed=checkpoint is not None)
    model = initial.build(tokenizer, recipe).to(accelerator.device)
    objective = stage.objective(model)  # Before the checkpoint's weights: DPO's reference is the initial model.
    model.dropout = torch.tensor(recipe.dropout, device=model.device) if recipe.dropout else None
    if model.config.num_experts:
        objective = Balanced(objective, options.router_aux_loss_coef)
    if checkpoint is not None:
        restore_weights(checkpoint, model)
    yardsticks = yardsticks_of(stage, initial, data, objective, recipe.max_seq_len)
    start = ResumeState(data.first_position(recipe))
    progress = RunProgress(recipe, start, options.patience, deadline, has_exam=yardsticks.exam is not None)
    updater = WeightUpdater(
        accelerator,
        objective,
        build_optimizer(model, recipe),
        options.grad_clip,
        options.gradient_checkpointing,
        tell=lambda detail: metrics.event(progress.step + 1, "out_of_memory", detail),
    )
    precision = Precision(accelerator, updater.prepared, options, recipe.dtype)

    # The batches to train on, and those to measure with.
    source = stage.source(data.stream(tokenizer, options, recipe), objective)
    batches = data.held_out_batches(tokenizer, recipe)
    probe_rows = None if stage.held_out else data.probe_batches(tokenizer, recipe)
    held_out: HeldOut | None = None
    if batches is not None and stage.held_out:
        held_out = stage.held_out(source, data.held_out_records)
    elif batches is not None:
        by_source = [data.batches_of(each, tokenizer, recipe) or [] for each in data.held_out_by_source]
        sample, share = data.curve_sample()
        sample_batches = batches if share == 1 else data.batches_of(sample, tokenizer, recipe) or []
        held_out = HeldOutBatches(updater, tokenizer, by_source or [batches], sample_batches, share)
    chosen_samples = ChosenSamples(model, tokenizer, options.sample_prompts, as_chat=stage.try_with == "chat")

    def write_samples() -> list[Sample]:
        if options.sample_prompts:
            return chosen_samples()
        return [stage.write_sample(model, tokenizer, batches or probe_rows or [])]

    def probe() -> float:
        return measure_together(updater, tokenizer, probe_rows or []).means["loss"]

    held_out_hash = sum(map(data.reader.content_hash, data.held_out_records)) % 2**53  # Exact in any JSON reader.
    fills_curve = options.eval_interval is None
    interval = options.eval_interval or options.guarded_eval_interval or (USUAL_INTERVAL if options.patience else None)
    evaluator = Evaluator(interval, fills_curve, updater, held_out, held_out_hash, write_samples, progress, metrics)

    # Saving, and going back to what was saved.
    guard = stage.guard(options, objective.spike_margin)
    record = stage_record(options, recipe, initial, data, objective) | {"chats": stage.try_with == "chat"}
    record |= yardsticks.exam.facts if yardsticks.exam else {}
    own_sampling = after_training(initial.loaded.own_sampling) if initial.loaded else {}
    writer = ModelWriter(model, edit_of(model.config), tokenizer, [*initial.stages, record], base, own_sampling)
    # An average needs held-out rows that can show it to be better, and fp32 weights, which DeepSpeed cuts up.
    average = WeightAverage(model, progress, is_wanted=evaluator.size.is_enough and not updater.parallelism.is_sharded)
    checkpointer = Checkpointer(
        options.save_interval,
        options.keep_checkpoints,
        folder,
        identity,
        parts={"run": progress, "guard": guard, "scaler": precision},
        progress=progress,
        updater=updater,
        average=average,
        writer=writer,
        trusted_step=guard.trusted_step,
    )

    # What the run shows of itself.
    bar = Progress("Training", 1, delay=0)
    resuming = resume_command(options.filled(num_threads=recipe.num_threads, compile=recipe.compile))
    facts = {"record": record, "parameters": sum(weight.numel() for weight in model.parameters())}
    status = Status(said=["It is starting."], command=from_anywhere(resuming, Path.cwd()), facts=facts)
    report = LiveReport("run", folder, status, write_run_report)
    return TrainingLoop(
        source=source,
        augmenter=Augmenter(tokenizer, options.seed, recipe.dropout, recipe.token_splitting, recipe.token_renaming),
        updater=updater,
        progress=progress,
        average=average,
        recovery=Recovery(guard, progress, precision, checkpointer, metrics, None if probe_rows is None else probe),
        reporter=Reporter(options, updater, precision, progress, metrics, bar, report),
        evaluator=evaluator,
        checkpointer=checkpointer,
        result=ResultChooser(evaluator, checkpointer, yardsticks),
        stop=StopRequest(resuming),
    )


def _train(options: TrainOptions, recipe: Recipe, loop: TrainingLoop, resumed: bool) -> None:
    with closing(loop.source), closing(loop.reporter.metrics), closing(loop.checkpointer), loop.reporter.bar, loop.stop:
        loop.source.seek(loop.progress.now.data)
        try:
            _begin(options, recipe, loop, resumed)
            loop.run()
        except SourceError as error:
            raise MindlingError(f"{error} The run is saved at step {loop.checkpointer.save_and_wait()}.") from error


def _finish_report(loop: TrainingLoop, try_with: str) -> None:
    folder = loop.checkpointer.folder.absolute()  # The reader of a report may be anywhere.
    loop.reporter.report.finish(list(summary.closing_lines(loop, folder)), summary.command_to_try(try_with, folder))


def _begin(options: TrainOptions, recipe: Recipe, loop: TrainingLoop, resumed: bool) -> None:
    metrics, step = loop.reporter.metrics, loop.progress.step
    metrics.start_trackers()
    summary.announce_start(options, recipe, loop)
    for caveat in loop.result.yardsticks.caveats:
        warn(f"{caveat.finding} It would be better {caveat.advice}." if caveat.advice else caveat.finding)
    loop.updater.runner.fit_memory(recipe)
    if not loop.recovery.guard.recent.probe_losses:
        loop.recovery.probe_if_due(step)
    if resumed:
        summary.announce_extension(loop)
        metrics.event(step, "resume", f"continuing from step {step}")
    else:
        metrics.rewind(-1)
    if step == 0 and not (loop.checkpointer.weights_are_finite() and loop.evaluator.evaluate()):
        raise MindlingError("The model's loss is not finite before training. Try --dtype float32, or another --model.")
    if not resumed:
        loop.checkpointer.save()  # So that there is something to roll back to from the first step on.
    is_wanted = recipe.compile or options.cuda_graphs or caches_every_shape(loop.updater.accelerator.device)
    if is_wanted and not loop.progress.finished:
        wishes = {"compile": recipe.compile, "cuda_graphs": bool(options.cuda_graphs)}
        loop.updater.runner.speed_up(loop.source.peek(), recipe, **wishes)
