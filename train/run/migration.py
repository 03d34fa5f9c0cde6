"""The one way for a run of an earlier version to go on, when today's reader makes something else of its data.

A checkpoint knows its data only by the fingerprints of what was read. If those are not today's, either the rules have
changed or the files have. This module tells which, and `LanePosition.carried_over` finds the place in the new order.
"""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from mindling.errors import MindlingError
from mindling.locate import checkpoint_folders
from mindling.train.data.files.inputs import some
from mindling.train.data.files.opening import Opener
from mindling.train.data.files.sources import Source, fingerprint_of
from mindling.train.data.rows.checking import first_rows
from mindling.train.data.rows.fields import leaves
from mindling.train.data.rows.markers import turns_in, without_end_marker
from mindling.train.data.rows.reader import Reader

# Raise the number whenever the same files come to give other rows. It selects no rules: there is only one reader.
READER_VERSION, THIS_READER = "version of the reader", 3
# Rows with no other keys have always been read alike, even by the runs that record no version.
PLAIN_KEYS = {"text", "system", "instruction", "prompt", "input", "output", "completion", "chosen", "rejected"}
PLAIN_KEYS |= {"role", "content", "from", "value"}
ROWS_CHECKED = 1000


def changes_in_reading(identity: Mapping[str, Any], reader: Reader, run: Path | None) -> list[str]:
    """What is now read differently. Nothing if all reads as it did, or if the user has changed the data."""
    version, saved = identity.get(READER_VERSION, 1), identity["data"]
    if version == THIS_READER or run is None:
        return []
    now = {source: source.fingerprint() for source in reader.files}
    if list(now.values()) == saved:
        return _changes_in_rows(reader) if version == 1 else []

    # Each file that was read then has to be still there, with the same content.
    opener, missing = Opener(reader.options), set(saved) - set(now.values())
    new = [name for source, mark in now.items() if mark not in saved for name, _ in source.parts]
    unread = [*_names(reader.inputs.validation), *reader.inputs.skipped]
    marks = {name: _fingerprints(name, opener) & missing for name in (*new, *unread)}
    found = [name for name in marks if marks[name]]
    missing = missing.difference(*marks.values())

    # A file that was not read then has to have lain in the folder already, and be of a kind that may have been passed.
    saved_at = checkpoint_folders(run)[-1].stat().st_mtime
    passed = {name for each in now if not each.was_named for name, kind in each.parts if not kind.startswith("jsonl")}
    # Parquet was once converted with its nulls, and that fingerprint cannot be made again.
    parquet = {name for each in now for name, kind in each.parts if kind.startswith("Parquet") and version == 1}
    added = [name for name in new if name not in found]
    if len(missing) > len(parquet.intersection(added)) or not all(
        name in passed | parquet and _file_of(name).stat().st_mtime <= saved_at for name in added
    ):
        return []
    changes = {
        "no longer trains on {}": [name for name in found if name in unread],
        "makes other rows of {}": [name for name in new if name in found or (missing and name in parquet)],
        "also trains on {}": [name for name in added if not (missing and name in parquet)],
    }
    return [f"it {change.format(some(names))}" for change, names in changes.items() if names]


def _names(sources: list[Source]) -> list[str]:
    return [name for source in sources for name, _ in source.parts]


def _file_of(name: str) -> Path:
    """A workbook's sheet is named `book.xlsx [title]`."""
    return Path(name if Path(name).exists() else name.rpartition(" [")[0])


def _fingerprints(name: str, opener: Opener) -> set[str]:
    """Those that a file may have had: as it is, unpacked and decoded, or converted."""
    found, file = set[str](), _file_of(name)
    with suppress(MindlingError, OSError):
        if file.is_file():
            found.add(fingerprint_of(file))
            found.add(opener.open(file, was_named=False).fingerprint())
            found.add(opener.open(file).fingerprint())
            found.add(fingerprint_of(opener.unwrapped(file)[0]))
    return found


def _changes_in_rows(reader: Reader) -> list[str]:
    """Since the runs that record no version, more keys have a role, templates are parsed, and sources are mixed."""

    def is_plain(key: str, value: Any) -> bool:
        has_markers = isinstance(value, str) and (
            turns_in(value) or "<|endoftext|>" in value or (key != "text" and without_end_marker(value) != value)
        )
        return key.rpartition(".")[2] in PLAIN_KEYS and not has_markers

    names = [
        source.name
        for index, source in enumerate(reader.files)
        if not all(is_plain(*leaf) for row in first_rows(reader, index, ROWS_CHECKED) for leaf in leaves("", row))
    ]
    changes = [f"it may make more of the keys and markers in {some(names)}"] if names else []
    return changes + (["it mixes the entries of --data_path evenly"] if reader.inputs.entries[1:] else [])
