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
    """Overrides the plan's budget: the minutes that its stages share, not counting time when the computer sleeps."""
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
    typed_in = Path.cwd()

    if not file.is_file():
        say(f"To change a setting of this plan, save it with `mindling run {options.plan} --show`, and run that file.")

    with chdir(folder):  # A plan's paths are relative to it.
        plan = read_plan(file.name, content | given)

        from mindling.plan.running import run_plan

        report = run_plan(plan, again, typed_in=typed_in, redo=options.redo, dry_run=options.dry_run, started=started)
        if not options.dry_run:
            _announce_end(plan, folder)
            print(folder / report)


def _announce_end(plan: Plan, folder: Path) -> None:
    """`folder` is the plan's own, as the user has named it."""
    from mindling.plan.ledger import Ledger
    from mindling.plan.report import ending_of, findings_of, last_run, model_to_try
    from mindling.train.report.verdict import read_verdict

    say(f"\n{ending_of(Ledger.open(plan.out_dir))}")
    if (run := last_run(plan)) and (verdict := read_verdict(run)):
        say("\n".join(verdict.sentences))
    if model := model_to_try(plan):
        if model != run:
            say(f"So the model to use is {folder / model}.")
        say(f"To try its model in a browser: {shell_command(['mindling', 'serve', '--model', folder / model])}")
    for step in plan.steps:
        for found in findings_of(plan, step):
            say(f"{found.title}. {' '.join(found.sentences)}")
    say("Its report is:")


def read_plan(name: str, content: dict[str, Any]) -> Plan:
    return plan_of(name, content, OTHER_COMMANDS)
