"""Finding, before the first step begins, whatever would stop a later one."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import MISSING, fields, replace
from pathlib import Path
from typing import Any

from mindling.console import say
from mindling.devices import choose_device
from mindling.errors import MindlingError
from mindling.exchange.destination import claim_file, claim_folder
from mindling.exchange.hub import check_login, check_repo_id
from mindling.files import entries
from mindling.model.folder import load_model
from mindling.model.function import refuse_edited
from mindling.plan.foresight import Foresight
from mindling.plan.launching import launcher_words
from mindling.plan.steps import Plan, Step
from mindling.tokenizer.bpe import check_vocab_size
from mindling.train.checkpoint.files import newest_whole, read_state
from mindling.train.data.convert.cache import THIS_READER
from mindling.train.data.files.inputs import open_inputs
from mindling.train.data.rows.chats import Chats
from mindling.train.data.rows.checking import check_and_announce, reader_of
from mindling.train.data.rows.documents import Documents
from mindling.train.data.rows.examples import RowFormat
from mindling.train.data.rows.formats import AnyText, holds_chats, open_files
from mindling.train.data.rows.preferences import Preferences
from mindling.train.data.rows.tasks import Tasks
from mindling.train.options import DistillOptions, GRPOOptions, PretrainOptions, TrainOptions, TuneOptions
from mindling.train.options.settings import options_from
from mindling.train.report.metrics import refuse_missing_trackers
from mindling.train.rollout.rewards import Rewards
from mindling.train.rollout.user_code import Tools, UserCode
from mindling.train.run.data import ORDER, WAS_MIGRATED, RunData
from mindling.train.run.initial_model import model_to_pretrain, model_to_tune, student_of
from mindling.train.run.migration import READER_VERSION, with_what_was_allowed
from mindling.train.run.teacher import load_teacher

# The weights in fp32, and two numbers for each in the optimizer.
BYTES_A_WEIGHT, CHECKPOINT_COPIES = 4, 4


def check_plan(plan: Plan, to_run: Sequence[Step], begun: Sequence[Step]) -> None:
    """Flags come first, as they take no time. Those that have `begun` own what is in their place already."""
    options = {}
    for step in to_run:
        with naming(step):
            options[step.name] = _check_flags(step, is_ours=step in begun)
    weights, needed, foresight = dict[str, int](), 0, Foresight(plan)
    for step in to_run:
        say(f"Checking [{step.name}].")
        with naming(step):
            has_model = step.command not in ("tokenizer", "synthesize")
            count = _count_weights(plan, step, options[step.name], weights) if has_model else 0
            weights[str(step.result)], needed = count, needed + _bytes_needed(step, options[step.name], count)
            if _waits_for_data(plan, step, to_run):
                foresight.pass_over(step, options[step.name])
            else:
                data = _check_data(plan, step, options[step.name])
                foresight.check(step, options[step.name], data, has_begun=bool(saved_identity(step)))
            _check_login(step)
    _check_disk(plan.out_dir, needed)


@contextmanager
def naming(step: Step) -> Iterator[None]:
    try:
        yield
    except MindlingError as error:
        raise MindlingError(f"[{step.name}]: {error}") from error


def _check_flags(step: Step, is_ours: bool) -> Any:
    if missing := [each.name for each in fields(step.kind) if each.default is MISSING and each.name not in step.values]:
        raise MindlingError(f"It needs {' and '.join(missing)}. Add that to the step.")
    options = options_from(step.kind, step.values) if step.trains else step.kind(**step.values)
    if step.trains:
        launcher_words(step)
        refuse_missing_trackers(options)
        choose_device(options.device)
    if step.command == "tokenizer":
        check_vocab_size(options.vocab_size)
    if step.command == "export":
        options.checked_dtype()
        claim = claim_file if options.format == "gguf" else claim_folder
        claim(options.out, "out", overwrite=options.overwrite or is_ours)
    elif step.result and step.result.exists() and not is_ours and (step.result.is_file() or entries(step.result)):
        raise MindlingError(f"{step.result} exists, and this plan did not make it. Move it, or set another out_dir.")
    return options


def _count_weights(plan: Plan, step: Step, options: Any, known: dict[str, int]) -> int:
    """A model that exists already is opened as the step will open it. `known` has the sizes of those to come."""

    def is_yet_to_be_made(name: str | None) -> bool:
        maker = plan.made_by(name)
        if maker and plan.steps.index(maker) >= plan.steps.index(step):
            raise MindlingError(f"It needs {name}, which only [{maker.name}] makes. Change the order of the steps.")
        return maker is not None and str(maker.result) in known

    teacher = None
    if isinstance(options, DistillOptions) and not is_yet_to_be_made(options.teacher):
        teacher = load_teacher(options)
    if is_yet_to_be_made(options.model):
        if isinstance(options, PretrainOptions) and (options.preset or options.shape_flags):
            raise MindlingError(
                "It sets a shape, but it continues the model of the step before, whose shape cannot change. "
                'For a new model, add model = "".'
            )
        return known[str(Path(options.model))]
    if not step.trains:
        return sum(weight.numel() for weight in load_model(options.model).model.parameters())
    options = replace(options, tokenizer=None) if is_yet_to_be_made(options.tokenizer) else options
    if teacher:
        initial = student_of(teacher, options, on_chats=False)
    else:
        initial = model_to_pretrain(options) if isinstance(options, PretrainOptions) else model_to_tune(options)
    if any(each.command in ("export", "push") for each in plan.steps):
        refuse_edited(initial.shape, "export or push this plan's model")
    return initial.parameters


def _bytes_needed(step: Step, options: Any, weights: int) -> int:
    if not step.trains:
        return 0 if step.command == "eval" else BYTES_A_WEIGHT * weights
    # Beside the newest checkpoints, there are the best one and the one being written. Then comes model/,
    # and perhaps a copy of the starting model.
    is_adapter = isinstance(options, TuneOptions) and options.lora_rank
    checkpoints = 0 if is_adapter else CHECKPOINT_COPIES * (options.keep_checkpoints + 2)
    written = sum(file.stat().st_size for file in options.out_dir.rglob("*.safetensors"))
    return int(max(0, BYTES_A_WEIGHT * weights * (checkpoints + 2) - written))


def _waits_for_data(plan: Plan, step: Step, to_run: Sequence[Step]) -> bool:
    writers = list(filter(None, map(plan.writer_of, step.data)))
    if late := [each for each in writers if plan.steps.index(each) >= plan.steps.index(step)]:
        raise MindlingError(f"It needs the chats that only [{late[0].name}] writes. Change the order of the steps.")
    return any(each in to_run for each in writers)


def _check_data(plan: Plan, step: Step, options: Any) -> RunData | None:
    """Returns a stage's data, unless that is the built-in sample."""
    for name in getattr(options, "data_path", ()):
        if plan.out_dir.resolve().is_relative_to(Path(name).expanduser().resolve()):
            raise MindlingError(f"out_dir lies inside {name}, and would be read as data. Put it elsewhere.")
    if step.command == "tokenizer":
        check_and_announce(reader_of(open_inputs(options.data_path, options), AnyText(options.text_key), options))
    elif step.command == "eval":
        options.refuse_answers_without_questions([file.stage for file in open_files(options)])
    elif step.command == "synthesize" and not plan.made_by(step.models.get("teacher")):
        job = replace(options, replies=options.replies or plan.replies).job()
        say(f"{job.asker.teacher.notice}\n{job.estimate()}")
    elif step.trains:
        rows_of(options)  # This refuses rewards and tools that cannot be loaded.
        if options.data_path or options.val_path:
            data = open_data(step, options)
            data.refuse_patience_without_held_out(options.patience)
            return data
    return None


def open_data(step: Step, options: TrainOptions) -> RunData:
    """A stage that an earlier version began is not refused for what that version allowed."""
    if (identity := saved_identity(step)) and identity.get(WAS_MIGRATED, True):
        options = with_what_was_allowed(options)
    has_begun = bool(identity) and (identity.get(READER_VERSION) != THIS_READER or bool(identity.get(ORDER)))
    return RunData.open(options, rows_of(options), has_begun)


def saved_identity(step: Step) -> dict[str, Any]:
    checkpoint = newest_whole(step.result, quiet=True) if step.trains and step.result else None
    return read_state(checkpoint)["identity"] if checkpoint else {}


def rows_of(options: TrainOptions) -> RowFormat[Any]:
    if isinstance(options, GRPOOptions):
        rewards, tools = Rewards(options, code := UserCode()), Tools(options.tools, code)
        return Tasks(rewards.needs_answer, bool(rewards.users), tools.descriptions)
    if isinstance(options, DistillOptions) and options.data_path and holds_chats(options):
        return Chats()
    if isinstance(options, PretrainOptions):
        return Documents(options.text_key)
    return Preferences() if options.stage == "dpo" else Chats()


def _check_login(step: Step) -> None:
    if step.values.get("dry_run"):
        check_repo_id(step.values["repo_id"])
    elif repo_id := step.values.get("repo_id", step.values.get("push_to_hub")):
        check_login(repo_id, private=not step.values.get("public"))


def _check_disk(out_dir: Path, needed: int) -> None:
    free = shutil.disk_usage(next(each for each in (out_dir, *out_dir.absolute().parents) if each.exists())).free
    if needed > free:
        raise MindlingError(
            f"The plan needs about {needed / 1e9:,.2f} GB for its checkpoints and models, and the disk of {out_dir} "
            f"has {free / 1e9:,.2f} GB free. Free some space, set another out_dir, or lower keep_checkpoints."
        )
