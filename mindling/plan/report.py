"""A plan's report.html: the reports of its runs, and what each of their models replies to the same prompts."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from mindling.devices import choose_device
from mindling.errors import MindlingError
from mindling.files import read_json
from mindling.judge.answers import in_words
from mindling.judge.statistics import STATISTICS
from mindling.model.folder import LoadedModel, load_model
from mindling.plan.ledger import Ledger
from mindling.plan.steps import Plan, Step
from mindling.train.report.page import TEMPLATE, logged, section_of, write_html
from mindling.train.report.samples import ChosenSamples

GREETINGS = ("Hello!", "你好！")


class Findings(NamedTuple):
    data: str
    sentences: list[str]
    worst: list[dict[str, str]]


def findings_of(step: Step) -> Findings:
    """Of an `eval` step."""
    found = read_json(Path(str(step.result)))
    figures = [
        f"{each.label} {each.template.format(found[name])}" for name, each in STATISTICS.items() if name in found
    ]
    sentences = in_words(found["beside_lookup"]) if "beside_lookup" in found else [f"{', '.join(figures)}."]
    return Findings(", ".join(step.data), sentences, found.get("worst", []))


def write_report(plan: Plan, ledger: Ledger, target: Path) -> None:
    trained = [step for step in plan.steps if step.trains]
    prompts, runs, replies = _prompts(trained), [], defaultdict[str, list[tuple[str, str]]](list)
    for step in trained:
        assert step.result is not None
        loaded = load_model(step.result, choose_device(step.values.get("device", "auto")))
        parameters = sum(weight.numel() for weight in loaded.model.parameters())
        runs.append(section_of(step.result, step.name, loaded.stages[-1], parameters, is_finished=True))
        label = f"After {step.name}{'' if loaded.can_chat else ', which only continues the text'}"
        for prompt in prompts:
            replies[prompt].append((label, _reply(loaded, prompt)))
    steps = [
        (step.name, tqdm.format_interval(entry.seconds), step.result or step.values["repo_id"], entry.hardware)
        for step in plan.steps
        for entry in [ledger.steps[step.name]]
    ]
    findings = [findings_of(step) for step in plan.steps if step.command == "eval"]
    write_html(TEMPLATE, target, title=f"Report of {plan.name}", plan=steps, runs=runs, replies=replies, evals=findings)


def _prompts(steps: list[Step]) -> list[str]:
    """The plan's `sample_prompts`, or else the held-out questions that its stages showed, and a greeting."""
    given = [prompt for step in steps for prompt in step.values.get("sample_prompts", ())]
    rows = [row for step in steps for row in logged(Path(str(step.result), "samples.jsonl"))]
    return list(dict.fromkeys(given or [*(row["prompt"] for row in rows if row.get("prompt")), *GREETINGS]))


def _reply(loaded: LoadedModel, prompt: str) -> str:
    try:
        return ChosenSamples(loaded.model, loaded.tokenizer, [prompt], loaded.can_chat)()[0].reply
    except MindlingError as error:
        return f"({error})"
