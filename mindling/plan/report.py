"""A plan's report.html: how each step stands, what its evaluations have found, and the reports of its runs."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from tqdm import tqdm

from mindling.console import shell_command
from mindling.devices import choose_device
from mindling.errors import MindlingError
from mindling.files import read_json
from mindling.judge.answers import in_words
from mindling.judge.statistics import STATISTICS
from mindling.locate import REPORT
from mindling.model.folder import LoadedModel, load_model
from mindling.plan.ledger import Entry, Ledger
from mindling.plan.state import how_far_it_got
from mindling.plan.steps import Plan, Step
from mindling.train.report.page import write_html
from mindling.train.report.prompts import usual_prompts
from mindling.train.report.run_report import TEMPLATE, logged, section_of
from mindling.train.report.samples import ChosenSamples
from mindling.train.report.status import LiveReport, Status, from_anywhere, read_status
from mindling.train.report.verdict import read_verdict


class Findings(NamedTuple):
    title: str
    """It names the step, the model and the file."""
    sentences: list[str]
    worst: list[dict[str, str]]


class StepRow(NamedTuple):
    name: str
    link: str | None
    result: str
    state: str
    is_running: bool
    time: str
    hardware: str


def live_report(plan: Plan, ledger: Ledger, command: str, typed_in: Path) -> LiveReport:
    status = Status(command=from_anywhere(command, typed_in))
    return LiveReport("plan", plan.out_dir, status, lambda _: write_plan_report(plan, ledger))


def finish_report(live: LiveReport, plan: Plan, ledger: Ledger) -> None:
    live.note(said=["Its steps are done, and it is asking their models a few prompts."], facts={})
    live.note(facts={"replies": _replies_after_each_stage(plan)})
    time = tqdm.format_interval(sum(ledger.steps[step.name].seconds for step in plan.steps))
    remarks = [remark for step in plan.steps if (remark := how_far_it_got(step, ledger.steps[step.name]))]
    model = model_to_try(plan)
    command = shell_command(["mindling", "serve", "--model", model.absolute()]) if model else ""
    live.finish([ending_of(ledger), *remarks, f"Its steps took {time}."], command)


def ending_of(ledger: Ledger) -> str:
    if cut_short := [name for name, entry in ledger.steps.items() if entry.cut_short_by is not None]:
        return f"The plan has run out of time, and has not finished [{'] and ['.join(cut_short)}]."
    return "The plan has finished."


def last_run(plan: Plan) -> Path | None:
    return next((step.result for step in reversed(plan.steps) if step.trains), None)


def model_to_try(plan: Plan) -> Path | None:
    """The last model, or the one before a stage that did harm. None if it is poor: its verdict has the next step."""
    step = next((step for step in reversed(plan.steps) if step.trains), None)
    while step and step.result:
        verdict = read_verdict(step.result)
        if not (verdict and verdict.is_harmful):
            return None if verdict and verdict.is_poor else step.result
        step = plan.made_by(step.values.get("model"))
    return None


def write_plan_report(plan: Plan, ledger: Ledger) -> None:
    """Whatever state the plan is in. Only a step that has finished shows its verdict or its scores."""
    status = read_status(plan.out_dir) or Status()
    ledger = replace(ledger, steps=dict(ledger.steps))  # Another thread is running the plan.
    begun = [step for step in plan.steps if step.trains and ledger.owns_result(step)]
    write_html(
        TEMPLATE,
        plan.out_dir / REPORT,
        kind="plan",
        title=f"Report of {plan.name}",
        folder=plan.out_dir.absolute(),
        status=status,
        steps=[_row_of(step, ledger.steps.get(step.name), status, plan.out_dir) for step in plan.steps],
        runs=[section_of(Path(str(step.result)), step.name, ledger.is_finished(step)) for step in begun],
        evals=[found for step in plan.steps if ledger.is_finished(step) for found in findings_of(plan, step)],
        replies=status.facts.get("replies", {}),
    )


def _row_of(step: Step, entry: Entry | None, status: Status, out_dir: Path) -> StepRow:
    result = str(step.result or step.values["repo_id"])
    is_current = status.facts.get("step") == step.name
    if is_current:
        state = _state_of_current(step, status)
    elif entry is None:
        state = "Not begun"
    elif not entry.finished:
        state = "Not finished"
    else:
        state = "Finished" if entry.cut_short_by is None else "Cut short by its time limit"
    if entry is None:  # Whatever stands in its place is not its result.
        return StepRow(step.name, None, result, state, False, "", "")
    is_running, time = is_current and status.state == "running", tqdm.format_interval(entry.seconds)
    return StepRow(step.name, _link_to(step, out_dir), result, state, is_running, time, entry.hardware)


def _state_of_current(step: Step, status: Status) -> str:
    if status.state != "running":
        return status.state.capitalize()
    own = read_status(step.result) if step.trains and step.result else None
    is_training = own is not None and own.state == "running" and own.overdue_at > status.written_at
    return " ".join(own.said) if own and is_training else "Under way"


def _link_to(step: Step, out_dir: Path) -> str | None:
    """Relative, so that it still works where the folder has been copied to."""
    if step.result is None or not step.result.exists():
        return None
    target = (step.result / REPORT if (step.result / REPORT).exists() else step.result).resolve()
    if not target.is_relative_to(out_dir.resolve()):
        return target.as_uri()
    return quote(target.relative_to(out_dir.resolve()).as_posix(), errors="surrogateescape")


def findings_of(plan: Plan, step: Step) -> list[Findings]:
    """For each file of an `eval` step."""
    if step.command != "eval":
        return []
    found, maker = read_json(Path(str(step.result))), plan.made_by(step.values["model"])
    model = f"the model from [{maker.name}]" if maker else step.values["model"]
    parts = {each["file"]: each for each in found["files"]}
    if "worst" in found and not any("worst" in each for each in parts.values()):
        # Version 0.1 judged the answers only for all files together.
        parts[" and ".join(parts)] = found
    return [_findings(f"[{step.name}]: {model} on {file}", each) for file, each in parts.items()]


def _findings(title: str, found: dict[str, Any]) -> Findings:
    figures = [
        f"{each.label} {each.template.format(found[name])}" for name, each in STATISTICS.items() if name in found
    ]
    sentences = in_words(found["beside_lookup"]) if "beside_lookup" in found else []
    return Findings(title, [*sentences, f"Its figures are: {', '.join(figures)}."], found.get("worst", []))


def _replies_after_each_stage(plan: Plan) -> dict[str, list[tuple[str, str]]]:
    """For each prompt, a label and a reply from each stage's model."""
    trained = [step for step in plan.steps if step.trains]
    prompts = list(dict.fromkeys(prompt for step in trained for prompt in step.values.get("sample_prompts", ())))
    replies = defaultdict[str, list[tuple[str, str]]](list)
    # The last model comes first, since the prompts have to suit it.
    for step in reversed(trained):
        loaded = load_model(Path(str(step.result)), choose_device(step.values.get("device", "auto")))
        prompts = prompts or [*_questions_shown(trained), *usual_prompts(loaded)]
        label = f"After {step.name}{'' if loaded.can_chat else ', which only continues the text'}"
        for prompt in dict.fromkeys(prompts):
            replies[prompt].insert(0, (label, _reply(loaded, prompt)))
    return dict(replies)


def _questions_shown(steps: list[Step]) -> list[str]:
    """The held-out ones that the stages answered as they trained."""
    rows = [row for step in steps for row in logged(Path(str(step.result), "samples.jsonl"))]
    return [row["prompt"] for row in rows if row.get("prompt")]


def _reply(loaded: LoadedModel, prompt: str) -> str:
    try:
        return ChosenSamples(loaded.model, loaded.tokenizer, [prompt], loaded.can_chat)()[0].reply
    except MindlingError as error:
        return f"({error})"
