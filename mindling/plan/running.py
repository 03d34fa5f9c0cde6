"""Running a plan: check it, do each step that has not been done, and write the report."""

import math
from itertools import dropwhile
from pathlib import Path
from typing import Any

import psutil
import torch

from mindling.clock import waking_seconds
from mindling.console import say
from mindling.devices import choose_device, device_label
from mindling.errors import DivergedError, MindlingError, StoppedError
from mindling.exchange.hub import push_model
from mindling.locate import checkpoint_folders, checkpoint_step
from mindling.plan.budget import OVERHEAD_SECONDS, seconds_for
from mindling.plan.checking import check_plan
from mindling.plan.launching import run_step, wait_for_stage
from mindling.plan.ledger import Entry, Ledger
from mindling.plan.report import finish_report, live_report
from mindling.plan.state import how_far_it_got, note_end, note_start, review
from mindling.plan.steps import Plan, Step
from mindling.text import counted, duration
from mindling.train.data.rows.formats import holds_chats
from mindling.train.hardware.cpu import cores_per_process
from mindling.train.options.settings import saved_settings
from mindling.train.report.page import kind_of_page
from mindling.train.run.folder import held, refuse_held

MINUTES_IN_A_YEAR = 365 * 24 * 60


def run_plan(
    plan: Plan,
    command: str,
    *,
    typed_in: Path | None = None,
    redo: str | None = None,
    dry_run: bool = False,
    started: float = 0,
) -> Path:
    """Return the report. The user has typed `command` in the folder `typed_in`, at `started` by `waking_seconds`."""
    started = started or waking_seconds()
    names, report = [step.name for step in plan.steps], plan.out_dir / "report.html"
    if redo is not None and redo not in names:
        raise MindlingError(f"--redo {redo} is no step of {plan.name}. Its steps are {', '.join(names)}.")
    if report.exists() and not kind_of_page(report):
        raise MindlingError(f"{report} exists, and is no report of Mindling's. Move it, or set another out_dir.")
    if not dry_run:
        refuse_held(plan.out_dir)
    ledger, first_redone = Ledger.open(plan.out_dir), len(names) if redo is None else names.index(redo)
    for step in (step for step in plan.steps[:first_redone] if step.name in ledger.steps):
        if not dry_run:
            wait_for_stage(step)
        review(step, ledger, plan.settings.max_minutes, f"{command} --redo")
    to_run, afresh = _what_to_run(plan, ledger, plan.steps[first_redone:])
    ledger.refuse_running(afresh)
    check_plan(plan, to_run, begun=[step for step in to_run if ledger.owns_result(step)])
    end = started + _seconds_left(plan, ledger, afresh)
    if stages := list(dropwhile(lambda step: not step.trains, to_run)):
        _share(stages, None if stages[0] in afresh else ledger.steps.get(stages[0].name), end - started)
    if dry_run:
        to_do = [step for step in plan.steps if step in to_run or _is_to_be_pushed(step, ledger)]
        say(f"The plan is sound, and has {counted(len(to_do), 'step')} to run.")
        return report

    with held(plan.out_dir), live_report(plan, ledger, command, typed_in or Path.cwd()) as live:
        ledger.set_aside(afresh)
        for number, step in enumerate(plan.steps, start=1):
            live.note(said=[f"It is at step {number} of {len(names)}, [{step.name}]."], facts={"step": step.name})
            live.write()
            if step in to_run or _is_to_be_pushed(step, ledger):
                state = ""
            elif ledger.steps[step.name].cut_short_by is None:
                state = ", which has finished already"
            else:
                state = ", which was cut short"
            say(f"\n== Step {number} of {len(names)}: {step.name}{state} ==")
            if step in to_run:
                _run(plan, to_run[to_run.index(step) :], ledger, end, command)
            if _is_to_be_pushed(step, ledger):
                _push(step, ledger, command)
            if remark := how_far_it_got(step, ledger.steps[step.name]):
                say(remark)
        ledger.save()
        finish_report(live, plan, ledger)
    return report


def _what_to_run(plan: Plan, ledger: Ledger, redone: list[Step]) -> tuple[list[Step], list[Step]]:
    """The steps to run, and those of them that begin afresh, because they are redone or their model will be another."""

    def with_unfinished(*more: Step) -> tuple[list[Step], list[Step]]:
        unfinished = [step for step in plan.steps if step in more or not ledger.is_finished(step)]
        afresh = [step for step in plan.steps if step in redone + plan.built_on(unfinished)]
        return [step for step in plan.steps if step in unfinished + afresh], afresh

    budget = plan.settings.max_minutes or math.inf
    for step in plan.steps:
        entry = ledger.steps.get(step.name)
        if step in with_unfinished()[0] or not entry or entry.cut_short_by is None or entry.cut_short_by >= budget:
            continue
        to_run, afresh = with_unfinished(step)
        left = _seconds_left(plan, ledger, afresh)
        has_time = _seconds_for(to_run[to_run.index(step) :], entry, left) > OVERHEAD_SECONDS
        if checkpoint_folders(Path(str(step.result))) and (has_time or not entry.cut_short_by):
            say(
                f"[{step.name}] was cut short. It will continue now, and the steps that were built on it will run "
                "again."
            )
            entry.finished = False
        else:
            entry.cut_short_by = plan.settings.max_minutes
    return with_unfinished()


def _seconds_left(plan: Plan, ledger: Ledger, afresh: list[Step]) -> float:
    kept = [ledger.steps[step.name] for step in plan.steps if step.name in ledger.steps and step not in afresh]
    return 60 * (plan.settings.max_minutes or math.inf) - sum(entry.seconds for entry in kept)


def _run(plan: Plan, remaining: list[Step], ledger: Ledger, end: float, command: str) -> None:
    step, started, more = remaining[0], waking_seconds(), dict[str, Any]()
    seconds = _share(remaining, ledger.steps.get(step.name), end - started) if step.trains else math.inf
    entry = note_start(step, ledger)
    seconds_before = entry.seconds

    def note_time() -> None:
        entry.seconds = seconds_before + waking_seconds() - started
        ledger.save()

    if step.trains:
        entry.hardware, more = _hardware(step), _time_limits(step, entry, seconds)
    elif step.command == "export":
        more = {"overwrite": True}  # The check has seen that nothing of the user's is in the way.
    elif step.command == "synthesize":
        more = {"replies": step.values.get("replies", plan.replies)}
    elif step.command == "eval":
        more = {"answers": step.values.get("answers", holds_chats(step.kind(**step.values)))}
    note_time()
    code, cause = run_step(step, more, note_time)
    again = f"`{command}` goes on from there."
    if code > 128:
        raise StoppedError(f"The plan has stopped in [{step.name}]. {again}", code - 128)
    if code:
        kind = DivergedError if code == DivergedError.exit_code else MindlingError
        error = kind(f"[{step.name}] has failed, and the lines above say why. When that is mended, {again}")
        # The terminal has shown the step's own output. The report has not, so it shows this note first.
        error.add_note(
            cause or f"[{step.name}] has ended with exit code {code}. The cause was printed only in its terminal."
        )
        raise error
    note_end(step, entry, plan.settings.max_minutes)
    note_time()
    if entry.cut_short_by == 0 and plan.settings.max_minutes:
        raise _out_of_time(step)


def _is_to_be_pushed(step: Step, ledger: Ledger) -> bool:
    wanted = step.values.get("push_to_hub")
    return bool(wanted) and ledger.steps[step.name].pushed_to != wanted


def _push(step: Step, ledger: Ledger, command: str) -> None:
    try:
        say(f"Pushed to {push_model(Path(str(step.result)).absolute(), step.values['push_to_hub'])}")
    except MindlingError as error:
        raise MindlingError(f"[{step.name}] is trained, but not uploaded: {error}\nOr run `{command}`.") from error
    ledger.steps[step.name].pushed_to = step.values["push_to_hub"]
    ledger.save()


def _seconds_for(remaining: list[Step], entry: Entry | None, seconds_left: float) -> float:
    """A stage that has been stopped gets what is left of its share."""
    spent = entry.seconds if entry else 0
    return seconds_for(remaining, seconds_left + spent) - spent if math.isfinite(seconds_left) else math.inf


def _share(remaining: list[Step], entry: Entry | None, seconds_left: float) -> float:
    """A stage with no time is not begun. One that was stopped near its deadline is still brought to its end."""
    run, seconds = Path(str(remaining[0].result)), _seconds_for(remaining, entry, seconds_left)
    was_stopped = entry and not entry.digest and any(map(checkpoint_step, checkpoint_folders(run)))
    if seconds <= OVERHEAD_SECONDS and not was_stopped:
        raise _out_of_time(remaining[0])
    return seconds


def _out_of_time(step: Step) -> MindlingError:
    return MindlingError(
        f"The plan's max_minutes leave no time for [{step.name}], because the time used by earlier runs of this plan "
        "counts too. Raise max_minutes or leave it out, and run the plan again."
    )


def _time_limits(step: Step, entry: Entry, seconds: float) -> dict[str, Any]:
    if math.isinf(seconds):
        # The share of an earlier budget would go on holding for a stage that has a length of its own.
        known = step.values.keys() | saved_settings(Path(str(step.result))).keys()
        has_length = known & {"epochs", "max_steps", "max_tokens"} and "max_minutes" not in step.values
        return {"max_minutes": MINUTES_IN_A_YEAR} if entry.max_minutes and has_length else {}
    seconds = max(seconds, 0)
    say(f"This step may take up to {duration(seconds)}.")
    # The stage's own clock starts only once it has been launched.
    limits = {"within_minutes": max(seconds - OVERHEAD_SECONDS / 2, 1e-3) / 60}
    # Pretraining goes over its data as often as the time allows. Fine-tuning keeps its length, lest it overfit.
    if step.command == "pretrain" and step.values.get("data_path") and "max_minutes" not in step.values:
        entry.max_minutes = max(entry.max_minutes or 0, (entry.seconds + max(seconds, 1)) / 60)
        limits["max_minutes"] = entry.max_minutes
    return limits


def _hardware(step: Step) -> str:
    device = choose_device(step.values.get("device", "auto"))
    card = "" if device.type == "cpu" else f"{device_label(device)}; "
    cores, memory = counted(cores_per_process(), "CPU core"), psutil.virtual_memory().total / 2**30
    return f"{card}{cores}, {memory:.0f} GB of memory; torch {torch.__version__}"
