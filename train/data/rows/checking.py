"""What is refused before training, judging by rows from all across each file. `mindling inspect` asks the same."""

from collections import Counter
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from mindling.errors import MindlingError
from mindling.text import counted
from mindling.train.data.files.blocks import BlockIds
from mindling.train.data.rows.by_columns import OTHER_STAGE
from mindling.train.data.rows.decoding import BLANK
from mindling.train.data.rows.examples import BadRowError
from mindling.train.data.rows.fields import Fields
from mindling.train.data.rows.records import Problem, Rows
from mindling.train.options.columns import plain_name

if TYPE_CHECKING:
    from mindling.train.data.rows.reader import Reader

CHECKED_BYTES, SMALLEST_CHECK, LARGEST_CHECK = 16 << 20, 64 << 10, 1 << 20
FIT_SAMPLE_BYTES, MOST_STRAY_ROWS = 400_000, 20


def check_sources(reader: "Reader", is_held_out: bool = False) -> Rows:
    """Return what the rows that were checked leave unused. Held-out data need not have every key of `--columns`."""
    found = Rows()
    for index, source in enumerate(reader.sources):
        rows = reader.read(_checked_blocks(reader, index))
        if _is_mostly_bad(rows):
            problem, checked = _typical(rows.problems), len(rows.problems) + len(rows.records)
            raise MindlingError(
                f"{source.name} is mostly unusable: {len(rows.problems):,} of the {counted(checked, 'row')} checked "
                f"{'are' if rows.problems[1:] else 'is'} bad. "
                f"For example, {reader.describe(problem)}."
            )
        if reader.options.strict:
            reader.report(rows.problems)
        if not rows.records and source.size <= SMALLEST_CHECK:
            why = f"all its rows are {next(iter(rows.left_out))}" if rows.left_out else "it holds no rows"
            raise MindlingError(f"{source.name} is empty: {why}. Give a file with data in it.")
        found.unused.add(rows.unused)
        found.left_out += rows.left_out
    if not is_held_out:
        refuse_absent_keys(reader)
    return found


def verdict(reader: "Reader", index: int) -> str | None:
    """Why a source in a folder is only a stray, if it is one.

    Many rows in an unknown layout that are most of the data are no stray. They stay, and are refused with a cure.
    """
    source, rows = reader.sources[index], reader.read(_checked_blocks(reader, index))
    if not _is_mostly_bad(rows):
        return "empty" if not rows.records and source.size <= SMALLEST_CHECK else None
    if OTHER_STAGE in (problem := _typical(rows.problems)).reason:
        return problem.reason
    if len(rows.problems) > MOST_STRAY_ROWS and 2 * source.size > reader.blocks.total_bytes:
        return None
    return problem.reason


def first_rows(reader: "Reader", index: int, count: int) -> list[Any]:
    """Some rows of a source, as JSON values."""
    found: list[Any] = []
    for line in reader.blocks.stream(_checked_blocks(reader, index)):
        with suppress(BadRowError):
            found += [row for row in [reader.decode(line)] if row is not BLANK]
        if len(found) == count:
            break
    return found


def _checked_blocks(reader: "Reader", index: int) -> BlockIds:
    size = min(max(CHECKED_BYTES // len(reader.sources), SMALLEST_CHECK), LARGEST_CHECK)
    return reader.blocks.spread_over(index, -(-size // reader.blocks.block_bytes))


def _is_mostly_bad(rows: Rows) -> bool:
    return len(rows.problems) > len(rows.records) + rows.left_out.total()


def _typical(problems: list[Problem]) -> Problem:
    reason = Counter(problem.reason for problem in problems).most_common(1)[0][0]
    return next(problem for problem in problems if problem.reason == reason)


def refuse_absent_keys(reader: "Reader") -> None:
    """A mistyped key of `--columns` would otherwise leave the usual names in force, without a word."""
    wanted = {plain_name(key.rpartition(".")[2]): key for _, key in reader.columns.given if key not in ("", "*")}
    absent, example = {name for name in wanted if not name.isdigit()}, ""
    for index in range(len(reader.sources)):
        for row in first_rows(reader, index, 10_000) if absent else ():
            # A key may stand at any depth, be empty, or be a speaker's name.
            absent -= {plain_name(name) for name in _names_in(row)}
            example = example or (isinstance(row, dict) and f" ({Fields(row, reader.columns).keys_found()})") or ""
    if absent:
        raise MindlingError(f"--columns names {wanted[min(absent)]!r}, which none of the rows checked has{example}.")


def _names_in(value: Any) -> list[str]:
    if isinstance(value, dict):
        keys = [part for key in value for part in key.split(".")]
        return keys + [name for item in value.values() for name in _names_in(item)]
    if isinstance(value, list):
        return [name for item in value for name in _names_in(item)]
    return [value] if isinstance(value, str) and len(value) < 40 else []
