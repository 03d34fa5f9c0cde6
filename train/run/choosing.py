"""Finding out the facts about the data, the machine and the model, and handing them to the rules in train/recipe.py."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from accelerate import PartialState

from mindling.model.config import SHAPE_FLAGS
from mindling.tokenizer.bpe import Tokenizer
from mindling.train import recipe
from mindling.train.data.rows.lengths import refuse_short_length
from mindling.train.hardware import cpu, speed
from mindling.train.hardware.precision import choose_dtype
from mindling.train.hardware.processes import launched_with, on_first_process
from mindling.train.options import TrainOptions
from mindling.train.options.facts import MachineKind, Origin, TimeLimit
from mindling.train.options.length import LIMITS
from mindling.train.progress import Deadline
from mindling.train.recipe import GIVEN, Draft, Recipe
from mindling.train.run import going_on
from mindling.train.run.data import RunData
from mindling.train.run.folder import EarlierRun
from mindling.train.run.going_on import Predecessor
from mindling.train.run.identity import ASKED_BATCH_SIZE
from mindling.train.run.initial_model import InitialModel
from mindling.train.run.reasons import stored_reasons
from mindling.train.run.stage import Stage

TIMED_WIDTH = 512


@dataclass(frozen=True)
class Choosing:
    """A recipe that is waiting for its tokenizer."""

    draft: Draft
    advice: list[str]
    earlier: EarlierRun | None

    def finish(self, data: RunData, tokenizer: Tokenizer) -> Recipe:
        chosen = recipe.finish(self.draft, max(1.0, data.facts(tokenizer, self.draft.context).tokens or 0))
        if self.earlier is None:
            return chosen
        # To the rules, all that a resumed run has stored is simply given. It was chosen for a reason, though.
        kept = stored_reasons(self.earlier.folder, chosen.settings())
        return replace(chosen, reasons=dict(chosen.reasons) | kept)


def begin(
    stage: Stage, initial: InitialModel, data: RunData, earlier: EarlierRun | None, deadline: Deadline | None
) -> Choosing:
    options = stage.options
    before = Predecessor.of(initial) if options.stage == "pretrain" else Predecessor()
    shares_text = earlier is None and data.go_on_from(before.identity, before.state)
    origin = going_on.origin_of(initial, before, data.head_start.passes, stage.longest_rows)
    machine = _machine_kind(options, initial, earlier)

    has_new_length = earlier is None or _has_new_limit(options, earlier)
    time = _time_limit(options, deadline, machine) if has_new_length else None
    if earlier and has_new_length and "epochs" not in options.given and _chose_its_epochs(options, earlier):
        options = options.filled(epochs=None)  # Or they would end the run before the new limit does.
    facts = data.facts(initial.tokenizer, options.max_seq_len, getattr(options, "max_new_tokens", 0))
    facts = stage.facts(facts, data.reader)
    draft = recipe.begin(options, facts, machine, origin, time, _kept(options, earlier, machine) if earlier else {})
    if earlier is None and initial.tokenizer:
        refuse_short_length(data.reader, initial.tokenizer, draft.context)

    advice = list(going_on.advice_on_text(origin, before, shares_text)) if earlier is None else []
    if has_new_length and options.stage == "pretrain" and (earlier or before.recipe):
        advice += _advice_on_size(draft, "--resume" if earlier else "--model")
    return Choosing(draft, advice, earlier)


def _machine_kind(options: TrainOptions, initial: InitialModel, earlier: EarlierRun | None) -> MachineKind:
    processes = PartialState()
    # A resumed run keeps its precision, also on a machine where a new run would get another.
    wanted = earlier.config.get("dtype", "auto") if earlier and options.dtype == "auto" else options.dtype
    return MachineKind(
        device=processes.device.type,
        processes=processes.num_processes,
        dtype=on_first_process(lambda: choose_dtype(wanted, processes.device, initial.shape.hidden_size)),
        threads=cpu.default_threads(),
        tokenizer_threads=cpu.tokenizer_threads(options.num_workers),
        can_use_muon=not launched_with("DEEPSPEED"),
    )


def _time_limit(options: TrainOptions, deadline: Deadline | None, machine: MachineKind) -> TimeLimit | None:
    """Nothing is timed unless the user has named a time. All processes have to choose alike, so only the first does."""
    if not (options.max_minutes or deadline):
        return None

    def measure() -> TimeLimit:
        limits = [60 * options.max_minutes] if options.max_minutes else []
        if deadline:
            limits.append(max(1.0, deadline.seconds_left()))
        return TimeLimit(min(limits), speed.products_per_second(TIMED_WIDTH, machine.dtype, PartialState().device))

    return on_first_process(measure)


def _has_new_limit(options: TrainOptions, earlier: EarlierRun) -> bool:
    return any(getattr(options, name) != earlier.config.get(name) for name in LIMITS)


def _chose_its_epochs(options: TrainOptions, earlier: EarlierRun) -> bool:
    return stored_reasons(earlier.folder, {"epochs": options.epochs}).get("epochs", GIVEN) not in (GIVEN, "")


def _kept(options: TrainOptions, earlier: EarlierRun, machine: MachineKind) -> dict[str, Any]:
    """The size of an update decides which rows each one holds, so a resumed run takes it from its checkpoint."""
    kept: dict[str, Any] = {"micro_batches": len(earlier.state["run"]["places"])}
    # 0.1.0 could shrink a given batch size. Such a run still goes on by its first command, or by its config.toml.
    batch_size, asked = earlier.identity["--batch_size"], earlier.identity.get(ASKED_BATCH_SIZE)
    if options.batch_size == asked or (asked is None and (options.batch_size or 0) > batch_size):
        kept["batch_size"] = batch_size
    # Compiled code rounds differently, so a CPU resumes bit for bit only if it keeps its choice.
    if options.compile is None and machine.device == "cpu" and "compile" in earlier.config:
        kept["compile"] = earlier.config["compile"]
    return kept


def _advice_on_size(draft: Draft, flag: str) -> Iterator[str]:
    """Against a new run that has the same data, the same limits, and nothing else given."""
    options = draft.options
    if options.given & {"preset", *SHAPE_FLAGS} or draft.is_from_elsewhere:
        return
    limits = {name: getattr(options, name) for name in LIMITS}
    plain = type(options)(data_path=options.data_path, **limits)
    if not plain.given & {"epochs", "max_tokens", "max_minutes"} and plain.max_steps:
        plain = plain.filled(max_steps=None, max_tokens=plain.max_steps * _positions(draft))
    afresh = recipe.begin(plain, replace(draft.data, tokens=None), draft.machine, Origin(), draft.time)
    yield from going_on.advice_on_size(draft.shape, afresh.shape, flag)


def _positions(draft: Draft) -> int:
    """Of one update of the run that is going on."""
    rows = draft.given.get("micro_batches", 1) * draft.given.get("batch_size", 1)
    return int(draft.origin.recipe.get("rows_of_an_update", rows) * draft.context)
