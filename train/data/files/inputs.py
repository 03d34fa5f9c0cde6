"""All of `--data_path`, opened: every file is either a source or left out for a reason."""

import math
import mimetypes
import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mindling.console import say, warn
from mindling.errors import MindlingError
from mindling.train.data.convert import cache
from mindling.train.data.convert.kinds import ROW_SUFFIXES, TEXT_SUFFIXES, suffix_of
from mindling.train.data.convert.main import Converted, Converter, reason_in
from mindling.train.data.convert.text import read_head
from mindling.train.data.files.paths import TEST_SPLIT, UNUSUAL, Listing, list_files, splits_for_other_stages, splits_of
from mindling.train.data.files.sources import Source
from mindling.train.options.data import DataOptions

MANY_FILES, SMALL_FILE_BYTES = 50, 1 << 20
UNREAD_SUFFIXES = {
    ".xls",
    ".xlsm",
    ".ods",
    ".ppt",
    ".wps",
    ".et",
    ".pages",
    ".numbers",
    ".mobi",
    ".azw3",
    ".caj",
    ".djvu",
}
# Text that is no prose: what Obsidian, a browser or the system keeps beside the user's notes and saved pages.
APPS_SUFFIXES = {".base", ".canvas", ".excalidraw", ".drawio", ".css", ".ini", ".url", ".webloc"}
GROUPS_SHOWN, NAMES_SHOWN = 8, 3


@dataclass
class Inputs:
    entries: list[str] = field(default_factory=list)
    """What each source's `entry` stands for."""
    sources: list[Source] = field(default_factory=list)
    validation: list[Source] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    lost: set[str] = field(default_factory=set)
    """The skipped files that may well have been meant as data, unlike a licence or a picture."""
    opened: set[str] = field(default_factory=set)
    """The real path of every file that was taken."""
    is_val_path: bool = False
    """Whether one and the same data was given to both flags, to see how well it is learned by heart."""
    was_accepted: bool = False
    """Whether a run has begun on this data, perhaps under an earlier version."""

    def leave_out_validation(self, why: str) -> None:
        self.skipped |= {source.name: f"a validation split, but {why}" for source in self.validation}
        self.validation = []

    def refuse_lost_files(self, limit: float) -> None:
        """A stray file does not refuse its folder. But a run should not start on a part of the data, unawares."""
        if not (lost := {name: Path(name).stat().st_size for name in sorted(self.lost)}):
            return
        total = sum(Path(name).stat().st_size for name in self.opened | set(map(os.path.realpath, lost)))
        if (share := sum(lost.values()) / total) > limit:
            largest_first = [(name, self.skipped[name]) for name in sorted(lost, key=lambda name: -lost[name])]
            reasons = "\n".join(_grouped("Left out", largest_first))
            raise MindlingError(
                f"{share:.0%} of the data's bytes would be skipped:\n{reasons}\nMend or move those files, or name only "
                f"the others. {how_to_allow(share, limit)}"
            )

    def name_skipped(self) -> None:
        for line in _grouped("Left out", list(self.skipped.items())):
            say(line)

    def summary(self) -> Iterator[str]:
        """A few lines, however many files there are."""
        for label, sources in (("Read", self.sources), ("Held out", self.validation)):
            parts = [part for source in sources for part in source.parts]
            yield from _grouped(label, parts)
        yield from _grouped("Note", [(source.name, each) for source in self.sources for each in source.notes.remarks])
        yield from _grouped("Left out", list(self.skipped.items()))


def open_inputs(
    patterns: Sequence[str],
    options: DataOptions,
    *,
    splits: bool = True,
    held_out: Collection[str] = (),
    is_resumed: bool = False,
    most_bytes: float = math.inf,
    joins_small_files: bool = True,
) -> Inputs:
    """`held_out` are the real paths of `--val_path`, which a folder or a glob easily takes in too."""
    if not patterns:
        raise MindlingError("No data was given. Pass a file, a folder or a glob to --data_path.")
    cache.evict()
    inputs, converter = Inputs(), Converter(options, most_bytes)
    inputs.was_accepted = is_resumed and not getattr(options, "data_was_mended", False)
    # The tokenizer has no stage, and learns from the splits of all. `inspect` has one, which may be left open.
    stage = (options.stage or "any") if hasattr(options, "stage") and splits else None
    has_weights = bool(getattr(options, "data_weights", ()))
    # The shell spells out a glob that is not in quotes. Weights show that each entry is meant.
    if has_weights:
        groups = [[pattern] for pattern in patterns]
    elif len(patterns) > MANY_FILES:
        groups = [list(patterns)]
    else:
        groups = _joined_by_splits(patterns) if splits else [[pattern] for pattern in patterns]
    inputs.entries = [f"{each[0]} and {len(each) - 1:,} more" if each[1:] else each[0] for each in groups]
    listings = [
        _as_one(each, splits, stage) if each[1:] else list_files(each[0], splits, is_resumed, stage) for each in groups
    ]
    for entry, listing in zip(inputs.entries, listings, strict=True):
        _refuse_empty(entry, listing.files, listing)
    inputs.is_val_path = _leave_out(listings, held_out)
    for index, (entry, listing) in enumerate(zip(inputs.entries, listings, strict=True)):
        files, validation = (
            _first_time(each, inputs.opened, has_weights) for each in (listing.files, listing.validation)
        )
        inputs.lost |= {name for name, why in listing.skipped.items() if UNUSUAL in why and _may_hold_text(Path(name))}
        sources = _open_all(files, index, listing, converter, inputs, joins_small_files)
        if files:
            _refuse_empty(entry, sources, listing)
        inputs.sources += sources
        inputs.validation += _open_all(validation, index, listing, converter, inputs)
        inputs.skipped |= listing.skipped
    # What one entry passes over, another may name.
    read = {name for source in inputs.sources for name in source.files}
    inputs.skipped = {name: why for name, why in inputs.skipped.items() if name not in read}
    inputs.lost -= read
    return inputs


def _as_one(patterns: Sequence[str], splits: bool, stage: str | None) -> Listing:
    whole = Listing()
    for pattern in patterns:
        is_empty = Path(pattern).is_file() and not Path(pattern).stat().st_size
        listing = Listing(skipped={pattern: "empty"}) if is_empty else list_files(pattern, splits)
        whole.files += listing.files
        whole.validation += listing.validation
        whole.skipped |= listing.skipped
    if splits and whole.files:
        top = Path(os.path.commonpath([file.absolute().parent for file in whole.files]))
        names = {file: file.absolute().relative_to(top) for file in whole.files}
        others = splits_for_other_stages(list(names.values()), stage)
        whole.skipped |= {str(file): others[name] for file, name in names.items() if name in others}
        names = {file: name for file, name in names.items() if name not in others}
        apart = splits_of(list(names.values()))
        whole.validation += [file for file, name in names.items() if apart.get(name) == "validation"]
        whole.skipped |= {str(file): TEST_SPLIT for file, name in names.items() if apart.get(name) == "test"}
        whole.files = [file for file, name in names.items() if name not in apart]
    return whole


def _joined_by_splits(patterns: Sequence[str]) -> list[list[str]]:
    """Entries that lie side by side count as one if some are a split, as `data/*.jsonl` in quotes would."""
    near = defaultdict[Path, dict[str, Path]](dict)
    for pattern in patterns:
        path = Path(pattern).expanduser().absolute()
        if path.is_dir() or (path.is_file() and suffix_of(path) in ROW_SUFFIXES | TEXT_SUFFIXES):
            near[path.parent.parent][pattern] = path / "any.jsonl" if path.is_dir() else path
    joined: dict[str, list[str]] = {}
    for paths in near.values():
        top = os.path.commonpath([path.parent for path in paths.values()])
        if 0 < len(splits_of([path.relative_to(top) for path in paths.values()])) < len(paths):
            first, *others = paths
            joined |= {first: list(paths)} | {pattern: [] for pattern in others}
    return [group for pattern in patterns if (group := joined.get(pattern, [pattern]))]


def _leave_out(listings: list[Listing], held_out: Collection[str]) -> bool:
    """Returns whether nothing would be left, in which case all stays."""
    if not held_out:
        return False
    others = [[file for file in listing.files if os.path.realpath(file) not in held_out] for listing in listings]
    if not any(others):
        warn("--val_path is the training data itself, so its loss shows only how much is learned by heart.")
    elif others != [listing.files for listing in listings]:
        say("--data_path includes --val_path, which is left out of training.")
        for listing, files in zip(listings, others, strict=True):
            listing.files = files
    return not any(others)


def _first_time(files: list[Path], opened: set[str], has_weights: bool) -> list[Path]:
    new, again = list[Path](), list[Path]()
    for file in files:
        real = os.path.realpath(file)
        (again if real in opened else new).append(file)
        opened.add(real)
    if again:
        twice = f"{some([str(file) for file in again])} is given twice in --data_path"
        if has_weights:
            raise MindlingError(f"{twice}, so it would have two weights. Give each file once.")
        warn(f"{twice}, and is read only once in each epoch. To train more on it, use --data_weights.")
    return new


def _open_all(
    files: list[Path],
    entry: int,
    listing: Listing,
    converter: Converter,
    inputs: Inputs,
    joins_small_files: bool = True,
) -> list[Source]:
    small = defaultdict[str, list[Path]](list)
    for file in files if joins_small_files and len(files) > MANY_FILES else ():
        if file.stat().st_size <= SMALL_FILE_BYTES:
            # Rows and prose are joined apart, since a stage may have a use for only one of them.
            small["its rows" if suffix_of(file) in ROW_SUFFIXES else "its text"].append(file)
    groups = {f"{inputs.entries[entry]} ({kind})": paths for kind, paths in small.items() if len(paths) > MANY_FILES}
    found: dict[str, Converted] = {name: converter.join(paths, name) for name, paths in groups.items()}
    joined = {path for paths in groups.values() for path in paths}
    for file in (file for file in files if file not in joined):
        try:
            found[str(file)] = converter.convert(file, in_folder=not listing.is_one_file)
        except (MindlingError, OSError) as error:
            if listing.is_one_file:
                raise
            listing.skipped[str(file)] = reason_in(error, file)
            inputs.lost.add(str(file))
    sources = []
    for name, (path, format, notes, is_partial) in found.items():
        listing.skipped |= notes.skipped
        inputs.lost |= set(notes.unreadable)
        if (size := path.stat().st_size) or listing.is_one_file or not notes.skipped:
            sources.append(Source(name, path, size, format, notes, entry, listing.is_one_file, is_partial))
    return sources


def _may_hold_text(file: Path) -> bool:
    """For a file of a kind that is not read. One on a hub has not been fetched."""
    if not os.access(file, os.R_OK) or (mimetypes.guess_type(file)[0] or "").startswith("image/"):
        return False
    if suffix_of(file) in APPS_SUFFIXES:
        return False
    return suffix_of(file) in UNREAD_SUFFIXES or b"\0" not in read_head(file)


def _refuse_empty(entry: str, usable: Sequence[object], listing: Listing) -> None:
    if not usable:
        apart = [(str(file), "a validation split") for file in listing.validation]
        reasons = "".join(f"\n{line}" for line in _grouped("Left out", [*apart, *listing.skipped.items()]))
        raise MindlingError(
            f"{entry} holds no data to train on. Mindling reads jsonl, JSON, text, documents, tables, Parquet and "
            f"Arrow, and any file that is named by itself.{reasons}"
        )


def _grouped(label: str, described: list[tuple[str, str]]) -> Iterator[str]:
    groups = defaultdict[str, list[str]](list)
    for name, description in described:
        groups[description].append(name)
    largest_first = sorted(groups.items(), key=lambda group: -len(group[1]))
    for description, names in largest_first[:GROUPS_SHOWN]:
        yield f"{label:<11}{some(names)}: {description}"
    if rest := [name for _, names in largest_first[GROUPS_SHOWN:] for name in names]:
        yield f"{label:<11}{some(rest)}; `mindling inspect --json` lists each"


def how_to_allow(share: float, limit: float) -> str:
    flag = f"--max_skipped {min(1, math.ceil(share * 10 + 0.1) / 10):g}"
    return f"To go on without them, pass {flag}{'' if limit else ', and leave out --strict'}."


def some(names: list[str]) -> str:
    more = f" and {len(names) - NAMES_SHOWN:,} more" if len(names) > NAMES_SHOWN else ""
    return ", ".join(names[:NAMES_SHOWN]) + more
