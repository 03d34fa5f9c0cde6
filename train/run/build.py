"""From a stage and its data to a loop that is ready to run: new, or as its checkpoint left it."""

from pathlib import Path

import torch
from accelerate import PartialState

from mindling.locate import checkpoint_step
from mindling.train.checkpoint.files import read_state
from mindling.train.checkpoint.results import ModelWriter
from mindling.train.checkpoint.tensors import restore_weights
from mindling.train.data.batching.lanes import LanePosition
from mindling.train.data.batching.source import DataPosition
from mindling.train.hardware.cpu import use_cores
from mindling.train.hardware.memory import refuse_to_swap
from mindling.train.hardware.precision import Precision
from mindling.train.hardware.processes import build_accelerator
from mindling.train.loop import TrainingLoop
from mindling.train.objectives.balancing import Balanced
from mindling.train.optim.build import build_optimizer
from mindling.train.options import TrainOptions
from mindling.train.options.settings import saved_settings
from mindling.train.options.update_size import leaves_batch_size_open
from mindling.train.progress import ResumeState
from mindling.train.report.held_out import HeldOut, HeldOutBatches
from mindling.train.report.metrics import Metrics
from mindling.train.report.samples import ChosenSamples
from mindling.train.report.trackers import trackers
from mindling.train.run.assemble import assemble_loop
from mindling.train.run.data import RunData
from mindling.train.run.identity import ASKED_BATCH_SIZE, identity_of, refuse_changes, stage_record
from mindling.train.run.initial_model import InitialModel, own_tokenizer
from mindling.train.run.resolve import resolve
from mindling.train.run.resuming import keep_base
from mindling.train.run.stage import Stage
from mindling.train.update import WeightUpdater


def build_run(
    stage: Stage, initial: InitialModel, data: RunData, processes: PartialState, folder: Path, checkpoint: Path | None
) -> tuple[TrainOptions, TrainingLoop]:
    """Return the options with nothing left open, and the loop."""
    use_cores(stage.options.num_threads, processes.device)
    refuse_to_swap(processes.device)
    tokenizer = initial.tokenizer or own_tokenizer(
        initial.shape.vocab_size, data.reader, data.held_out_hashes, checkpoint
    )
    saved = None if checkpoint is None else read_state(checkpoint)
    options, lanes = resolve(
        stage.options, folder=folder, processes=processes, initial=initial, tokenizer=tokenizer, data=data, saved=saved
    )
    identity = identity_of(options, initial, tokenizer, data) | stage.kept_on_resume
    if saved is not None:
        refuse_changes(saved["identity"], identity, [source.name for source in data.reader.files])
    asked = options.batch_size if leaves_batch_size_open(stage.options) else stage.options.batch_size
    identity[ASKED_BATCH_SIZE] = (saved["identity"] if saved else {}).get(ASKED_BATCH_SIZE, asked)

    accelerator = build_accelerator(options, processes.device, trackers(options, folder))
    torch.manual_seed(options.seed)
    base = keep_base(stage, initial, folder, resumed=checkpoint is not None)
    model = initial.build(tokenizer).to(accelerator.device)
    model.gradient_checkpointing = options.gradient_checkpointing
    objective = stage.objective(model)  # Before the checkpoint's weights: DPO's reference is the initial model.
    if model.config.num_experts:
        objective = Balanced(objective, options.router_aux_loss_coef)
    if checkpoint is not None:
        restore_weights(checkpoint, model)
    updater = WeightUpdater(accelerator, objective, build_optimizer(model, options), options.grad_clip)

    record = stage_record(options, initial, data, objective) | {"chats": stage.try_with == "chat"}
    share = tokenizer, options, processes.process_index, processes.num_processes
    source = stage.source(data.stream(tokenizer, options, lanes, processes), objective)
    batches = data.held_out_batches(*share)
    held_out: HeldOut | None = None
    if batches is not None and stage.held_out:
        held_out = stage.held_out(source, data.held_out_records)
    elif batches is not None:
        held_out = HeldOutBatches(updater, tokenizer, options, data.held_out_batches_by_source(*share) or [batches])
    chosen = ChosenSamples(model, tokenizer, options.sample_prompts, as_chat=stage.try_with == "chat")
    loop = assemble_loop(
        options,
        folder,
        source=source,
        updater=updater,
        precision=Precision(accelerator, updater.prepared, options),
        guard=stage.guard(options, objective.spike_margin),
        metrics=Metrics(accelerator, options, folder),
        state=ResumeState(DataPosition([LanePosition()] * lanes)),
        writer=ModelWriter(model, tokenizer, [*initial.stages, record], base),
        identity=identity,
        held_out=held_out,
        held_out_hash=sum(map(data.reader.content_hash, data.held_out_records)) % 2**53,
        probe_rows=None if stage.held_out else data.probe_batches(*share),
        write_samples=chosen
        if options.sample_prompts
        else lambda: [stage.write_sample(model, tokenizer, batches or [])],
    )
    if checkpoint is not None and saved is not None:
        if _has_new_remedy(options, folder):
            loop.recovery.guard.restore(saved["guard"])
            loop.recovery.forget_retries(checkpoint_step(checkpoint))
        loop.recovery.resume(checkpoint)
        if data.is_migrating:  # They were measured on other rows.
            loop.recovery.guard.recent.probe_losses.clear()
    return options, loop


def _has_new_remedy(options: TrainOptions, folder: Path) -> bool:
    """After the user has changed the rate or the precision, what was tried with the old ones says nothing."""
    earlier = saved_settings(folder)
    return any(
        earlier.get(name, getattr(options, name)) != getattr(options, name) for name in ("learning_rate", "dtype")
    )
