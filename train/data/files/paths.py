"""From one thing that the user typed after `--data_path` to local files, and the reason for each that is left out."""

import glob
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path, PurePath

from mindling.errors import MindlingError
from mindling.locate import is_plan_folder, is_run_folder, made_by_run
from mindling.train.data.convert.kinds import (
    DATA_SUFFIXES,
    DOCUMENT_SUFFIXES,
    MARKUP_SUFFIXES,
    ROW_SUFFIXES,
    TEXT_SUFFIXES,
    suffix_of,
)
from mindling.train.data.files.hub import HubFiles, as_hub_path

FROM_A_RUN, TEST_SPLIT = "written by a run", "a test split, which is left alone"
HIDDEN, UNUSUAL = "hidden", "is not a usual kind of data"
# `datasets` writes these beside the data.
METADATA_NAMES = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json"}
BOILERPLATE = re.compile(r"(?i:licen[sc]e|copying|makefile|dockerfile|modelfile)|NOTICE|LICEN[SC]E[-_].*")
WORD = re.compile(r"[a-z]+|..集")
SPLIT_WORDS = {
    "train": {"train", "training", "训练集"},
    "validation": {"validation", "valid", "val", "dev", "eval", "验证集"},
    "test": {"test", "测试集"},
}
# Some data sets hold the same prompts once for each stage, as `train_sft`, `train_prefs` and `train_gen`.
STAGE_WORDS = {"sft": {"sft"}, "dpo": {"prefs", "pref", "dpo", "rm"}, "grpo": {"gen", "rl", "grpo", "ppo"}}
OTHER_STAGES_SPLIT = "a split for another stage"


@dataclass
class Listing:
    files: list[Path] = field(default_factory=list)
    validation: list[Path] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    is_one_file: bool = False
    """Whether the user named the file itself. Such a file is read or refused, and never passed over."""


def list_files(pattern: str, splits: bool = True, is_resumed: bool = False, stage: str | None = None) -> Listing:
    """With `splits`, validation and test files are kept apart. With `stage`, so are the splits for other stages."""
    path, listing = Path(pattern).expanduser(), Listing()
    # The literal name comes first: `y[1].jsonl` is a file before it is a pattern.
    if path.is_file():
        if path.stat().st_size == 0:
            raise MindlingError(f'{pattern} is empty. It needs a row on each line, such as {{"text": "..."}}.')
        return Listing([path], is_one_file=True)
    if path.exists() and not path.is_dir():
        raise MindlingError(f"{pattern} is a pipe or a device, which cannot be read twice. Save it to a file first.")
    if not path.exists() and (hub_path := as_hub_path(pattern)):
        hub = HubFiles(hub_path, is_resumed)
        listing.is_one_file = hub.is_one_file
        chosen, skipped = _choose(list(hub.files), hub.is_glob, splits, stage) if not hub.is_one_file else ({}, {})
        listing.files = hub.fetch(chosen.get("train", list(hub.files)))
        listing.validation = hub.fetch(chosen.get("validation", []))
        listing.skipped = {f"{pattern.rstrip('/')}/{name}": reason for name, reason in skipped.items()}
        return listing
    top = path if path.is_dir() else next(folder for folder in path.parents if folder.is_dir())
    names = _walk(top, listing.skipped) if path.is_dir() else _match(pattern, top, listing.skipped)
    empty = {name for name in names if not (top / name).stat().st_size}
    chosen, skipped = _choose(sorted(set(names) - empty), not path.is_dir(), splits, stage)
    listing.files, listing.validation = ([top / name for name in chosen[split]] for split in ("train", "validation"))
    listing.skipped |= {str(top / name): why for name, why in sorted((skipped | dict.fromkeys(empty, "empty")).items())}
    return listing


def _choose(
    names: list[PurePath], is_glob: bool, splits: bool, stage: str | None
) -> tuple[dict[str, list[PurePath]], dict[PurePath, str]]:
    """The files of each split, and why the others are left out."""
    skipped = _reasons_to_skip(names, any_suffix=is_glob)
    skipped |= splits_for_other_stages([name for name in names if name not in skipped], stage)
    data = [name for name in names if name not in skipped]
    apart = splits_of(data) if splits else {}
    chosen = {split: [name for name in data if apart.get(name, "train") == split] for split in ("train", "validation")}
    return chosen, skipped | {name: TEST_SPLIT for name, split in apart.items() if split == "test"}


def _walk(top: Path, skipped: dict[str, str]) -> list[PurePath]:
    """A folder that is left out, such as `.git`, is named once, and not entered."""
    names: list[PurePath] = []
    found = os.walk(top, onerror=lambda error: skipped.update({error.filename: str(error.strerror)}))
    for name, folders, files in found:
        folder = Path(name)
        written = [each for each in folders + files if made_by_run(each)]
        written = written if written and is_run_folder(folder) else []
        left_out = {each: "a link to a folder" for each in folders if (folder / each).is_symlink()}
        left_out |= {each: HIDDEN for each in folders if each.startswith(".")}
        left_out |= {each: "a broken link, or a pipe" for each in files if not (folder / each).is_file()}
        left_out |= dict.fromkeys(written, FROM_A_RUN)
        skipped |= {str(folder / each): reason for each, reason in sorted(left_out.items())}
        folders[:], inside = sorted(set(folders) - set(left_out)), folder.relative_to(top)
        names += [inside / each for each in files if each not in left_out]
    return names


def _match(pattern: str, top: Path, skipped: dict[str, str]) -> list[PurePath]:
    """A folder that exists is meant as it is spelled, even if its name has brackets."""
    found = glob.glob(str(Path(pattern).expanduser().relative_to(top)), root_dir=top, recursive=True)  # noqa: PTH207
    if not found:
        raise MindlingError(f"{pattern} does not exist. Check the path; the current folder is {Path.cwd()}.")
    is_run, is_plan, names = cache(is_run_folder), cache(is_plan_folder), []
    for name in (PurePath(each) for each in found if (top / each).is_file()):
        # A run's folder may lie inside the data's, and what the run writes there is not data.
        in_a_plan = any(is_plan(top / folder) for folder in name.parents[:-1])
        if in_a_plan or any(made_by_run(part.name) and is_run(top / part.parent) for part in (name, *name.parents)):
            skipped[str(top / name)] = FROM_A_RUN
        else:
            names.append(name)
    return names


def _reasons_to_skip(names: Sequence[PurePath], any_suffix: bool = False) -> dict[PurePath, str]:
    """`names` are relative to their folder. A glob has chosen the kinds of file itself, and so takes `any_suffix`."""
    suffixes = {name: suffix_of(name) for name in names}
    articles = sum(
        suffix in MARKUP_SUFFIXES | DOCUMENT_SUFFIXES and not _is_readme(name) for name, suffix in suffixes.items()
    )
    holds_rows = sum(suffix in ROW_SUFFIXES for suffix in suffixes.values()) >= max(articles, 1)
    saved_sets = {name.parent for name in names if name.name == "dataset_info.json"}

    def reason(name: PurePath, suffix: str) -> str | None:
        if not any_suffix and any(part.startswith(".") for part in name.parts):
            return HIDDEN
        if name.name in METADATA_NAMES or (name.parent in saved_sets and re.match(r"state\.json|cache-", name.name)):
            return "kept by `datasets` beside the data"
        if name.name.startswith("~$"):
            return "Office's note that a file is open"
        if suffix not in ROW_SUFFIXES and BOILERPLATE.fullmatch(name.name.partition(".")[0]):
            return "a licence, or the like"
        if name.name.endswith(".excalidraw.md"):
            return "a drawing, which Obsidian keeps as Markdown"
        if holds_rows and suffix not in ROW_SUFFIXES and _is_readme(name):
            return "a description of the data"
        if not any_suffix and suffix not in DATA_SUFFIXES:
            return f"{suffix} {UNUSUAL} (if it is text, a glob such as '**/*{suffix}' reads it)"
        return None

    return {name: found for name, suffix in suffixes.items() if (found := reason(name, suffix))}


def _is_readme(name: PurePath) -> bool:
    return name.name.lower().startswith("readme")


def splits_of(names: Sequence[PurePath]) -> dict[PurePath, str]:
    """The files of a validation or test split. With no `train` beside it, only a plain name such as `test.csv` is."""
    found = {name: _split(name) for name in names if suffix_of(name) in ROW_SUFFIXES}
    if "train" not in found.values():
        plain = re.compile(r"[a-z\u4e00-\u9fff]+(-\d+-of-\d+)?")
        found = {name: split for name, split in found.items() if plain.fullmatch(name.name.lower().partition(".")[0])}
    # `test-of-wills.txt` is a title. Text holds a split only as the twin of a training file, as `wiki.test.txt` is.
    texts = {name: _split(name) for name in names if suffix_of(name) in TEXT_SUFFIXES}
    trained = {_without_split(name) for name, split in texts.items() if split == "train"}
    found |= {name: split for name, split in texts.items() if split and _without_split(name) in trained}
    return {name: split for name, split in found.items() if split and split != "train"}


def splits_for_other_stages(names: Sequence[PurePath], stage: str | None) -> dict[PurePath, str]:
    """Where there are splits for several stages, those that this one does not read, each with the reason."""
    meant_for = {}
    for name in names:
        words = _words_of(name)
        stages = [each for each, known in STAGE_WORDS.items() if words & known]
        if (
            stage
            and len(stages) == 1
            and suffix_of(name) in ROW_SUFFIXES
            and words & set().union(*SPLIT_WORDS.values())
        ):
            meant_for[name] = stages[0]
    trained = {each for name, each in meant_for.items() if not _words_of(name).isdisjoint(SPLIT_WORDS["train"])}
    if len(trained) < 2:
        return {}
    own = next(each for each in (stage, *STAGE_WORDS) if each in trained)
    reason = f"{OTHER_STAGES_SPLIT} than {own}, which is read only if you name it alone"
    return {name: reason for name, each in meant_for.items() if each != own}


def _words_of(name: PurePath) -> set[str]:
    return set(WORD.findall(name.as_posix().lower()))


def _split(name: PurePath) -> str | None:
    """A folder's name counts before the file's."""
    for words in ({part.lower() for part in name.parts[:-1]}, set(WORD.findall(name.name.lower()))):
        if split := next((split for split, known in SPLIT_WORDS.items() if words & known), None):
            return split
    return None


def _without_split(name: PurePath) -> tuple[str, ...]:
    words = WORD.findall(name.as_posix().lower())
    return tuple(word for word in words if not any(word in known for known in SPLIT_WORDS.values()))
