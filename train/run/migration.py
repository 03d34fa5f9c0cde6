"""The one way for a run of an earlier version to go on, when today's reader makes something else of its data.

A checkpoint knows its data only by the fingerprints of what was read. If those are not today's, either the rules have
changed or the files have. This module tells which, and `LanePosition.carried_over` finds the place in the new order.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from mindling.console import say
from mindling.errors import MindlingError
from mindling.locate import checkpoint_folders
from mindling.train.data.convert.cache import THIS_READER
from mindling.train.data.convert.documents.main import KINDS
from mindling.train.data.convert.kinds import (
    DOCUMENT_SUFFIXES,
    ROW_SUFFIXES,
    SUBTITLE_SUFFIXES,
    UNREAD_DOCUMENTS,
    suffix_of,
)
from mindling.train.data.convert.main import Converter
from mindling.train.data.convert.output import MANY_SMALL_FILES
from mindling.train.data.convert.prose import text_rows
from mindling.train.data.convert.text import TextFile
from mindling.train.data.files.inputs import some
from mindling.train.data.files.paths import OTHER_STAGES_SPLIT
from mindling.train.data.files.sources import Source, fingerprint_of
from mindling.train.data.rows.checking import first_rows
from mindling.train.data.rows.exams import numbered_answer
from mindling.train.data.rows.fields import Fields
from mindling.train.data.rows.reader import Reader
from mindling.train.options import TrainOptions
from mindling.train.options.columns import Columns

READER_VERSION = "version of the reader"
# Readers before this one left documents and subtitles out of a folder, and had other rules for most keys and formats.
FIRST_WITH_DOCUMENTS = 3
# Rows with no other keys, and none of these marks in their texts, have been read alike by every version.
PLAIN_KEYS = {"text", "system", "instruction", "prompt", "input", "output", "completion", "chosen", "rejected", "id"}
PLAIN_KEYS |= {"conversations", "messages", "role", "content", "from", "value"}
MARKS = re.compile(r"</?think>|<tool_|<details|^\[\{")
ROWS_CHECKED = 1000
# Copying a project gives its files new times, which differ by no more than this.
COPYING_SECONDS = 60


def with_what_was_allowed(options: TrainOptions) -> TrainOptions:
    """Earlier versions skipped bad rows, files of other kinds and keys with no role, without being asked to."""
    return replace(options, max_skipped=1, columns=(*options.columns, "ignore=*"))


def migrate(
    identity: Mapping[str, Any], reader: Reader, options: TrainOptions
) -> Literal["same order", "new order"] | None:
    """Say what is now read differently. None if nothing is, or if the user has changed the data."""
    version, saved = identity.get(READER_VERSION, 1), identity["data"]
    kept = "The run keeps its weights, optimizer, schedule and history"
    leak = "Rows that are now held out may have been trained on."
    differs, run = [source.fingerprint() for source in reader.files] != saved, options.out_dir
    if differs and options.data_was_mended:
        say(f"The data has been mended. {kept}, and reads the data in a new order. {leak}")
        return "new order"
    if version == THIS_READER or run is None:
        return None
    if differs:
        if not (changes := changes_in_files(identity, reader, run)):
            return None
        say(
            f"This version reads the run's data differently: {changes}. {kept}, and reads the data in a new order. "
            f"{leak}"
        )
        return "new order"
    if identity["stage"] == "pretrain":
        return None
    is_alike = _is_plain if version < FIRST_WITH_DOCUMENTS else _has_no_new_rule
    names = [
        each.name for index, each in enumerate(reader.files) if not is_alike(first_rows(reader, index, ROWS_CHECKED))
    ]
    if not names:
        return None
    # The same lines lie in the same places, so the position holds, and rows that read as before give the same run.
    say(
        f"This version may train on more of the keys, thoughts, options and tool calls in {some(names)}. {kept}. {leak}"
    )
    return "same order"


def changes_in_files(identity: Mapping[str, Any], reader: Reader, run: Path) -> str | None:
    """What the rules have changed since an earlier version, provided that the user's files are as they were."""
    if not identity or identity.get(READER_VERSION) == THIS_READER:
        return None
    now = {source: source.fingerprint() for source in reader.files}
    missing = set(identity["data"]) - set(now.values())
    new = [source for source, fingerprint in now.items() if fingerprint not in identity["data"]]
    unread = [*(name for source in reader.inputs.validation for name in source.files), *reader.inputs.skipped]

    # 1. Most files are known by their content, in one of the forms in which they were once read.
    found, converter = list[str](), Converter(reader.options)
    for name in (*(source.name for source in new), *unread):
        if matched := missing and missing.intersection(_earlier_fingerprints(Path(name), converter)):
            found.append(name)
            missing -= matched

    # 2. Other conversions cannot be made again as they were. Those files must be older than the checkpoint.
    had_documents = identity.get(READER_VERSION, 1) >= FIRST_WITH_DOCUMENTS
    others = [each for each in new if each.name not in found and (had_documents or not _is_a_new_kind(each))]
    rewritten = [source for source in others if _converter_has_changed(source, had_documents)] if missing else []
    refused = [
        name for name, why in reader.inputs.skipped.items() if name not in found and _may_have_been_read(name, why)
    ]
    refused = refused if had_documents and len(missing) > len(rewritten) else []
    if len(missing) > len(rewritten) + len(refused):
        return None
    for source in others:
        rows = first_rows(reader, reader.sources.index(source), ROWS_CHECKED)
        may_have_been_passed = not source.was_named and not (source.format.startswith("jsonl") and _is_plain(rows))
        if not (source in rewritten or may_have_been_passed):
            return None
        if not are_older(map(Path, source.files), checkpoint_folders(run)[-1]):
            return None

    changed = {*found, *refused, *(source.name for source in rewritten)}
    changes = {
        "no longer trains on": [name for name in unread if name in changed],
        "makes other rows of": [source.name for source in new if source.name in changed],
        "also trains on": [source.name for source in new if source.name not in changed],
    }
    return "; ".join(f"it {change} {some(names)}" for change, names in changes.items() if names)


def are_older(files: Iterable[Path], result: Path) -> bool:
    """Whether they have not been written since `result` was, as far as the times of files can tell."""
    return all(file.stat().st_mtime <= result.stat().st_mtime + COPYING_SECONDS for file in files)


def _may_have_been_read(name: str, why_not: str) -> bool:
    """A document that is now refused, as a scan with a stamp is, or a split that is now left to another stage."""
    is_document = suffix_of(name) in DOCUMENT_SUFFIXES | UNREAD_DOCUMENTS.keys() or name.endswith(".excalidraw.md")
    return is_document or why_not.startswith(OTHER_STAGES_SPLIT)


def _is_a_new_kind(source: Source) -> bool:
    """One that was left out of a folder."""
    return not source.was_named and suffix_of(source.name) in DOCUMENT_SUFFIXES | SUBTITLE_SUFFIXES


def _converter_has_changed(source: Source, had_documents: bool) -> bool:
    if had_documents:
        is_table_in_text = source.format.startswith("a table") and suffix_of(source.name) not in ROW_SUFFIXES
        return is_table_in_text or source.format.startswith((*KINDS.values(), MANY_SMALL_FILES))
    has_new_rule = any(remark.endswith(("left out", "as empty")) for remark in source.notes.remarks)
    return has_new_rule or source.format.startswith(("JSON", "xlsx", "Parquet", MANY_SMALL_FILES))


def _earlier_fingerprints(path: Path, converter: Converter) -> Iterator[str]:
    """A file may have been read as it is, unpacked, decoded, converted, as one document, or as an array's elements."""
    with suppress(MindlingError, OSError, ValueError):
        yield fingerprint_of(path)
        yield fingerprint_of(unpacked := converter.unpacked(path)[0])
        with suppress(MindlingError):
            yield fingerprint_of(converter.convert(path, in_folder=True).path)
        yield fingerprint_of(decoded := TextFile.of(unpacked, str(path), converter.options.encoding).as_utf8())
        with decoded.open(encoding="utf-8", newline="\n") as file:
            if suffix_of(path) in ROW_SUFFIXES:
                yield _fingerprint_of_rows(_elements(file.read()))
            else:
                yield _fingerprint_of_rows(row for row, _ in text_rows(file, "file", converter.options.text_key))


def _elements(array: str) -> Iterator[bytes]:
    """Each as it is spelled, on one line."""
    decoder, between, position = json.JSONDecoder(strict=False), re.compile(r"[\s,]*"), array.index("[") + 1
    while (gap := between.match(array, position)) and not array.startswith("]", gap.end()):
        _, position = decoder.raw_decode(array, gap.end())
        yield re.sub(r"\r?\n", " ", array[gap.end() : position]).encode()


def _fingerprint_of_rows(rows: Iterable[bytes]) -> str:
    with TemporaryDirectory() as folder:
        with (path := Path(folder, "rows")).open("wb") as file:
            file.writelines(row + b"\n" for row in rows)
        return fingerprint_of(path)


def _has_no_new_rule(rows: list[Any]) -> bool:
    """Since the first reader with documents, the rules have changed for passages, exams and lists of wordings."""
    for fields in (Fields(row, Columns()) for row in rows if isinstance(row, dict)):
        if fields.keys_of("passage") or numbered_answer(fields) or isinstance(fields.peek("prompt"), list):
            return False
    return True


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return value.keys() <= PLAIN_KEYS and _is_plain(list(value.values()))
    if isinstance(value, list):
        return all(map(_is_plain, value))
    return not (isinstance(value, str) and (MARKS.search(value) or value in ("function_call", "tool_call", "tool")))
