"""`mindling run`: do all the steps of a plan."""

import tomllib
from collections.abc import Sequence
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro

from mindling.clock import waking_seconds
from mindling.commands import evaluate, export, push, synthesize, train_tokenizer
from mindling.console import say, shell_command
from mindling.errors import MindlingError
from mindling.plan.steps import BUILT_IN, Plan, built_in_text, plan_of
from mindling.program import parse_flags
from mindling.train.options.settings import read_toml

OTHER_COMMANDS: dict[str, type] = {
    "synthesize": synthesize.Options,
    "tokenizer": train_tokenizer.Options,
    "eval": evaluate.Options,
    "export": export.Options,
    "push": push.Options,
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """Check a plan, run its steps in order, and write report.html. Run it again to go on where it stopped."""

    plan: tyro.conf.Positional[str]
    """A TOML file, or a built-in plan: demo, minimind or minimind-modelscope."""
    out_dir: Path | None = None
    """Overrides the plan's out_dir."""
    max_minutes: float | None = None
    """Overrides the plan's budget: the minutes that its stages share. Sleep does not count."""
    redo: str | None = None
    """Run this step and those after it afresh. What they made before moves to earlier/."""
    dry_run: bool = False
    """Check the plan, and run nothing."""
    show: bool = False
    """Print a built-in plan, as a start for one of your own."""


def main(args: Sequence[str]) -> None:
    options, started = parse_flags(Options, args, "mindling run"), waking_seconds()
    file = Path(options.plan).expanduser()
    if not file.is_file() and options.plan not in BUILT_IN:
        raise MindlingError(f"{options.plan} is neither a file nor a built-in plan ({', '.join(BUILT_IN)}).")
    if options.show:
        print(file.read_text(encoding="utf-8-sig") if file.is_file() else built_in_text(options.plan), end="")
        return
    content = read_toml(file) if file.is_file() else tomllib.loads(built_in_text(options.plan))
    folder = file.parent if file.is_file() else Path()
    out_dir = options.out_dir and str(options.out_dir.expanduser().absolute() if folder != Path() else options.out_dir)
    overrides = {"out_dir": out_dir, "max_minutes": options.max_minutes}
    given = {key: value for key, value in overrides.items() if value is not None}
    again = shell_command(["mindling", "run", options.plan, *(f"--{key}={value}" for key, value in given.items())])

    with chdir(folder):  # A plan's paths are relative to it.
        plan = read_plan(file.name, content | given)

        from mindling.plan.ledger import Ledger
        from mindling.plan.report import findings_of
        from mindling.plan.running import run_plan
        from mindling.train.report.verdict import read_verdict

        report = run_plan(plan, again, redo=options.redo, dry_run=options.dry_run, started=started)
        last = [step.result for step in plan.steps if step.trains and step.result][-1:]
        cut_short = [name for name, entry in Ledger.open(plan.out_dir).steps.items() if entry.cut_short_by is not None]
        findings = [] if options.dry_run else [findings_of(step) for step in plan.steps if step.command == "eval"]
    if not options.dry_run:
        if cut_short:
            say(f"\nThe plan has run out of time, and has not finished [{'] and ['.join(cut_short)}].")
        else:
            say("\nThe plan has finished.")
        for model in last:
            if verdict := read_verdict(folder / model):
                say("\n".join(verdict.sentences))
            if not (verdict and verdict.is_poor):
                serve = shell_command(["mindling", "serve", "--model", folder / model])
                say(f"To try its model in a browser: {serve}")
        for each in findings:
            say(f"On {each.data}: {' '.join(each.sentences)}")
        say("Its report is:")
        print(folder / report)


def read_plan(name: str, content: dict[str, Any]) -> Plan:
    return plan_of(name, content, OTHER_COMMANDS)
