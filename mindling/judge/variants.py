"""Sorting runs into variants: those that differ only in their seed are repeats of one experiment."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from mindling.judge.records import RunRecord
from mindling.model.edits import Fingerprint, are_same
from mindling.train.options.groups import ReportOptions

# These change where a run trains and what it keeps, and not what it learns.
WITHOUT_EFFECT = {
    *(field.name for field in fields(ReportOptions)),
    *("num_workers", "num_threads", "device", "compile", "cuda_graphs", "gradient_checkpointing"),
    *("accumulation_steps", "save_interval", "keep_checkpoints", "push_to_hub"),
}
# For each setting that names files, where a checkpoint says what they held.
CONTENTS = {
    "data_path": "data digests",
    "val_path": "held-out digests",
    "model": "starting model",
    "tokenizer": "tokenizer",
    "teacher": "teacher",
}
# Keys of config.json that follow from others.
SAID_ELSEWHERE = {"architectures", "edited", "head_dim", "max_position_embeddings", "rope_parameters"}
MODEL_CODE, SOURCE = "model code", "source"


@dataclass
class Variant:
    settings: dict[str, Any]
    runs: list[RunRecord]

    def by_seed(self, figure: str) -> list[float]:
        """A seed that was run twice counts once. It repeats itself, which would make the spread look small."""
        seeds = dict.fromkeys(run.seed for run in self.runs)
        return [fmean(run.figures[figure] for run in self.runs if run.seed == seed) for seed in seeds]

    def has(self, figure: str) -> bool:
        return all(figure in run.figures for run in self.runs)

    def mean(self, figure: str) -> float:
        return fmean(self.by_seed(figure))

    def spread(self, figure: str) -> float | None:
        """The standard deviation between seeds."""
        values = self.by_seed(figure)
        return stdev(values) if len(values) > 1 else None

    @property
    def repeats_a_seed(self) -> bool:
        return len({run.seed for run in self.runs}) < len(self.runs)


def variants_of(runs: Sequence[RunRecord]) -> list[Variant]:
    """Each has only those settings in which the runs differ."""
    described = [_settings_of(run, runs) for run in runs]
    names = dict.fromkeys(name for settings in described for name in settings)
    differing = [name for name in names if any(each.get(name) != described[0].get(name) for each in described)]
    variants = _grouped(runs, [{name: settings.get(name) for name in differing} for settings in described])
    return [part for variant in variants for part in _split_by_source(variant)]


def sources_that_differ(runs: Sequence[RunRecord]) -> list[str]:
    known = [run.source for run in runs if run.source]
    return [f"{folder}/" for folder in (known or [{}])[0] if len({each.get(folder) for each in known}) > 1]


def _grouped(runs: Sequence[RunRecord], settings: Sequence[dict[str, Any]]) -> list[Variant]:
    distinct = [each for place, each in enumerate(settings) if each not in settings[:place]]
    return [Variant(each, [run for run, own in zip(runs, settings, strict=True) if own == each]) for each in distinct]


def _split_by_source(variant: Variant) -> list[Variant]:
    """An edit of the loss, the optimizer or the first weights leaves the model's function as it was.

    A changed source alone may be a mere tidying. But whoever runs a seed again after it is trying out the change.
    """
    folders = sources_that_differ(variant.runs)
    if not (folders and variant.repeats_a_seed):
        return [variant]
    digests = [run.source for run in variant.runs]
    versions = [f"version {_number_of(each, digests)} of {' and '.join(folders)}" for each in digests]
    return _grouped(variant.runs, [variant.settings | {SOURCE: version} for version in versions])


def _settings_of(run: RunRecord, runs: Sequence[RunRecord]) -> dict[str, Any]:
    settings = {name: value for name, value in run.settings.items() if name not in WITHOUT_EFFECT and name != "seed"}
    files = {name: _name_of_files(name, run, runs) for name in CONTENTS if settings.get(name)}
    # The model's config has fields that no flag sets. An edit may have changed one, or added it.
    shape = {name: value for name, value in run.shape.items() if name not in SAID_ELSEWHERE}
    return {MODEL_CODE: _name_of_function(run, runs)} | shape | settings | files


def _name_of_function(run: RunRecord, runs: Sequence[RunRecord]) -> str:
    edits: list[Fingerprint] = []
    for other in runs:
        if other.function and not any(are_same(other.function, edit) for edit in edits):
            edits.append(other.function)
    for number, edit in enumerate(edits, start=1):
        if are_same(run.function, edit):
            return "edited" if len(edits) == 1 else f"edit {number}"
    return "stock"


def _name_of_files(setting: str, run: RunRecord, runs: Sequence[RunRecord]) -> str:
    """Files go by what they held: a copy is the same file, and one that was changed between two runs is not."""
    users = [each for each in runs if each.settings.get(setting)]
    is_known = all(each.contents.get(CONTENTS[setting]) for each in users)

    def held_by(record: RunRecord) -> Any:
        return record.contents[CONTENTS[setting]] if is_known else record.settings[setting]

    def named_by(record: RunRecord) -> str:
        first = next(each for each in users if held_by(each) == held_by(record))
        paths = first.settings[setting]
        return " ".join(Path(path).name for path in (paths if isinstance(paths, list) else [paths]))

    namesakes = [held_by(each) for each in users if named_by(each) == named_by(run)]
    if all(each == namesakes[0] for each in namesakes):
        return named_by(run)
    return f"{named_by(run)} (version {_number_of(held_by(run), namesakes)})"


def _number_of(value: Any, values: list[Any]) -> int:
    """Its place among the different values, from 1."""
    distinct = [each for place, each in enumerate(values) if each not in values[:place]]
    return distinct.index(value) + 1
