"""plan.json: what each step was made from, what came of it, and how long it took."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from mindling.console import say
from mindling.errors import MindlingError
from mindling.files import atomic_write, read_json, set_aside, write_json
from mindling.locate import PLAN_FILE
from mindling.plan.steps import Step
from mindling.train.options.settings import ABOUT_THE_MACHINE
from mindling.train.run.folder import refuse_held
from mindling.train.run.identity import INPUTS

FORMAT = 2
# These never count as a change. The plan itself pushes, to wherever it is now told to.
NOT_RECORDED = {*ABOUT_THE_MACHINE, "sample_prompts", "gradient_checkpointing", "overwrite", "push_to_hub"}
NOT_RECORDED |= {"concurrency", "timeout", "replies"}
NOT_RECORDED -= {"accumulation_steps"}
PLACES = ("out", "out_dir", "model", "teacher", "tokenizer")


@dataclass
class Entry:
    settings: dict[str, Any]
    inputs: dict[str, Any] = field(default_factory=dict)
    """Digests, as in a run's identity. A stage's are copied here at its end, since its checkpoints may be deleted."""
    digest: str | None = None
    """Of its result."""
    finished: bool = False
    pushed_to: str | None = None
    seconds: float = 0.0
    """Over all its starts, without the time that the machine slept."""
    max_minutes: float | None = None
    """Its share of the plan's budget, when it first started."""
    cut_short_by: float | None = None
    """The plan's budget, if that ended the stage early. 0 if it left no time to speak of, or if end_by did."""
    hardware: str = ""

    @property
    def result(self) -> Path | None:
        name = self.settings.get("out") or self.settings.get("out_dir")
        return Path(name) if name else None


@dataclass
class Ledger:
    out_dir: Path
    steps: dict[str, Entry] = field(default_factory=dict)

    @classmethod
    def open(cls, out_dir: Path) -> Self:
        if not (path := out_dir / PLAN_FILE).exists():
            return cls(out_dir)
        saved = read_json(path)
        if not isinstance(saved, dict) or saved.get("mindling_plan") not in (1, FORMAT):
            raise MindlingError(f"{path} was not written by this version of `mindling run`. Set another out_dir.")
        saved = _from_format_1(saved, out_dir) if saved["mindling_plan"] == 1 else saved
        steps = {name: Entry(**entry) for name, entry in saved["steps"].items()}
        for settings in (entry.settings for entry in steps.values()):
            # The folder may have been renamed or copied, or be spelled in another way.
            for key in settings.keys() & PLACES:
                if Path(settings[key]).is_relative_to(saved["out_dir"]):
                    settings[key] = str(out_dir / Path(settings[key]).relative_to(saved["out_dir"]))
        return cls(out_dir, steps)

    def save(self) -> None:
        steps = {name: asdict(entry) for name, entry in self.steps.items()}
        with atomic_write(self.out_dir / PLAN_FILE) as aside:
            write_json(aside, {"mindling_plan": FORMAT, "out_dir": str(self.out_dir), "steps": steps})

    def is_finished(self, step: Step) -> bool:
        return step.name in self.steps and self.steps[step.name].finished

    def owns_result(self, step: Step) -> bool:
        """Whether what stands in the step's place is the step's own. It is not, if that place has been changed."""
        return step.name in self.steps and is_same_place(self.steps[step.name].result, step.result)

    def refuse_running(self, steps: list[Step]) -> None:
        for step in (step for step in steps if step.trains and step.name in self.steps):
            if result := self.steps[step.name].result:
                refuse_held(result)

    def set_aside(self, steps: list[Step]) -> None:
        """The last step first, so that a kill cannot leave a result whose model has gone."""
        self.refuse_running(steps)
        for step in (step for step in reversed(steps) if step.name in self.steps):
            if (result := self.steps[step.name].result) and result.exists():
                say(f"The earlier {result} is now {set_aside(result, self.out_dir / 'earlier' / result.name)}.")
            del self.steps[step.name]
            self.save()


def settings_of(step: Step) -> dict[str, Any]:
    kept = {key: value for key, value in step.values.items() if key not in NOT_RECORDED}
    return dict(json.loads(json.dumps({"command": step.command} | kept, default=str)))


def is_same_place(first: Path | str | None, second: Path | str | None) -> bool:
    if first is None or second is None:
        return first == second
    return Path(first).expanduser().resolve() == Path(second).expanduser().resolve()


def _from_format_1(saved: dict[str, Any], out_dir: Path) -> dict[str, Any]:
    """It has no out_dir, and no digests of models. But it lists the steps in the order in which they last began."""
    steps, results = saved["steps"], []
    for entry in reversed(steps.values()):
        settings = entry["settings"] = {key: each for key, each in entry["settings"].items() if key != "push_to_hub"}
        del entry["data"]
        made_later = [key for key in ("model", "teacher", "tokenizer") if settings.get(key) in results]
        entry["inputs"] = {INPUTS[key]: "an earlier one" for key in made_later}
        results += [settings[key] for key in ("out", "out_dir") if key in settings]
    inside = [Path(result).parent for result in reversed(results) if (out_dir / Path(result).name).exists()]
    return {"out_dir": str(inside[0] if inside else out_dir), "steps": steps}
