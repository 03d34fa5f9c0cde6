"""What is refused before training, judging by rows from all across each file. `mindling inspect` asks the same."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

from mindling.console import say
from mindling.errors import MindlingError
from mindling.text import counted
from mindling.train.data.convert.text import encoding_advice
from mindling.train.data.files.blocks import BlockIds, Blocks, Line
from mindling.train.data.files.inputs import Inputs, how_to_allow
from mindling.train.data.files.sources import Source
from mindling.train.data.rows.by_columns import OTHER_STAGE, ByColumns
from mindling.train.data.rows.decoding import BLANK, NOT_UTF8
from mindling.train.data.rows.examples import BadRowError, RowFormat
from mindling.train.data.rows.fields import Fields
from mindling.train.data.rows.reader import Problem, Reader, Rows
from mindling.train.options.columns import plain_name
from mindling.train.options.data import DataOptions

CHECKED_BYTES, SMALLEST_CHECK, LARGEST_CHECK = 16 << 20, 64 << 10, 1 << 20
FIT_SAMPLE_BYTES, MOST_STRAY_ROWS = 400_000, 20


def reader_of(inputs: Inputs, row_format: RowFormat[Any], options: DataOptions) -> Reader:
    """A file in a folder that the format has no use for is left out, unless the folder holds nothing better."""
    reader = Reader(Blocks(inputs.sources), row_format, options, inputs)
    for source in reader.sources:
        _remark_on_habits(reader, source)
    if options.strict:
        return reader
    verdicts = {source: verdict(reader, i) for i, source in enumerate(reader.sources) if not source.was_named}
    fed = {source.entry for source in reader.sources if not verdicts.get(source)}
    strays = {source: why for source, why in verdicts.items() if why and source.entry in fed}
    kept = [source for source in reader.sources if source not in strays]
    skipped = {name: why for source, why in strays.items() for name in source.files}
    lost = {name for name, why in skipped.items() if why != "empty"}
    inputs = replace(inputs, sources=kept, skipped=inputs.skipped | skipped, lost=inputs.lost | lost)
    return Reader(Blocks(kept), row_format, options, inputs)


def _remark_on_habits(reader: Reader, source: Source) -> None:
    if isinstance(own := reader.format_of(source), ByColumns):
        for role, key in own.columns.given[len(reader.columns.given) :]:
            found = f"its text is what stands under {key!r}" if role == "text" else f"its answers count from {key}"
            source.notes.remark(found)


def check_and_announce(reader: Reader) -> None:
    """Say what is read and what is not, or refuse."""
    is_plain = all(each.format == "jsonl" and not each.notes.remarks for each in reader.sources)
    if reader.inputs.skipped or len(reader.sources) > 1 or not is_plain:
        say("\n".join(reader.inputs.summary()))
    checked = check_sources(reader)
    reader.report_unused(checked.unused, checked.left_out)


def check_sources(reader: Reader, is_held_out: bool = False) -> Rows:
    """Return what the rows that were checked leave unused. Held-out data need not have every key of `--columns`."""
    found, samples, options = Rows(), list[Rows](), reader.options
    # A run that has begun goes on, even if this version finds more of its data unusable.
    limit = 1 if reader.inputs.was_accepted else options.max_skipped
    reader.inputs.refuse_lost_files(0 if options.strict and not reader.inputs.was_accepted else limit)
    for index, source in enumerate(reader.sources):
        rows = reader.read(_checked_blocks(reader, index))
        if _is_mostly_bad(rows) and (not rows.good or len(rows.problems) > limit * rows.count):
            raise MindlingError(f"{source.name} is mostly unusable: {_bad_rows_in(reader, rows)}")
        if options.strict:
            reader.report(rows.problems)
        if not rows.good and source.size <= SMALLEST_CHECK:
            why = f"all its rows are {next(iter(rows.left_out))}" if rows.left_out else "it holds no rows"
            raise MindlingError(f"{source.name} is empty: {why}. Give a file with data in it.")
        found.unused.add(rows.unused)
        found.left_out += rows.left_out
        samples.append(replace(rows, records=[]))
    if not is_held_out:
        refuse_absent_keys(reader)
    _refuse_lost_rows(reader, samples, limit)
    return found


def _refuse_lost_rows(reader: Reader, samples: list[Rows], limit: float) -> None:
    """Each source's sample stands for all of that source."""
    scaled = [(rows, each.size / max(rows.size_bytes, 1)) for rows, each in zip(samples, reader.sources, strict=True)]
    bad_rows = sum(len(rows.problems) * scale for rows, scale in scaled)
    shares = {
        "rows": bad_rows / max(1, sum(rows.count * scale for rows, scale in scaled)),
        "bytes": sum(rows.bad_bytes * scale for rows, scale in scaled) / max(1, reader.blocks.total_bytes),
    }
    for unit, share in shares.items():
        if round(share, 9) > limit:
            worst, _ = max(scaled, key=lambda pair: pair[0].bad_bytes * pair[1])
            name = reader.sources[worst.problems[0].source].name
            raise MindlingError(
                f"{share:.0%} of the data's {unit} would be skipped. In {name}, {_bad_rows_in(reader, worst)}\n"
                f"Mend the bad rows, which `mindling inspect` lists. {how_to_allow(max(shares.values()), limit)}"
            )


def _bad_rows_in(reader: Reader, rows: Rows) -> str:
    problem, advice = _typical(rows.problems), ""
    if problem.reason == NOT_UTF8:
        lines = [_line_of(reader, each).content or b"" for each in rows.problems[:200] if each.reason == NOT_UTF8]
        advice = f" It is not UTF-8. {encoding_advice(b''.join(lines))}"
    return (
        f"{len(rows.problems):,} of the {counted(rows.count, 'row')} checked {'are' if rows.problems[1:] else 'is'} "
        f"bad. For example, {reader.describe(problem)}.{advice}"
    )


def verdict(reader: Reader, index: int) -> str | None:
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


def first_rows(reader: Reader, index: int, count: int) -> list[Any]:
    """Some rows of a source, as JSON values."""
    found: list[Any] = []
    for line in reader.blocks.lines(_checked_blocks(reader, index)):
        with suppress(BadRowError):
            found += [row for row in [reader.decode(line)] if row is not BLANK]
        if len(found) == count:
            break
    return found


def _checked_blocks(reader: Reader, index: int) -> BlockIds:
    size = min(max(CHECKED_BYTES // len(reader.sources), SMALLEST_CHECK), LARGEST_CHECK)
    return reader.blocks.spread_over(index, -(-size // reader.blocks.block_bytes))


def _is_mostly_bad(rows: Rows) -> bool:
    return 2 * len(rows.problems) > rows.count


def _typical(problems: list[Problem]) -> Problem:
    reason = Counter(problem.reason for problem in problems).most_common(1)[0][0]
    return next(problem for problem in problems if problem.reason == reason)


def _line_of(reader: Reader, problem: Problem) -> Line:
    block = reader.blocks.first_ids[problem.source] + problem.offset // reader.blocks.block_bytes
    return next(line for line in reader.blocks.lines(block[None]) if line.offset == problem.offset)


def refuse_absent_keys(reader: Reader) -> None:
    """A mistyped key of `--columns` would otherwise leave the usual names in force, without a word."""
    given = [(role, key) for role, key in reader.columns.keys_given if key not in ("", "*")]
    # After a dot, a number is a position in a list.
    absent = {plain_name(key.rpartition(".")[2]): (role, key) for role, key in given if not re.search(r"\.\d+$", key)}
    example: dict[str, Any] = {}
    for index in range(len(reader.sources)):
        for row in first_rows(reader, index, 10_000) if absent else ():
            # A key may stand at any depth, be empty, or be a speaker's name.
            for name in _names_in(row):
                absent.pop(plain_name(name), None)
            example = example or (row if isinstance(row, dict) else {})
    if absent:
        role, key = absent[min(absent)]
        found = f" ({Fields(example, reader.columns).keys_found()})" if example else ""
        if key.isdigit() and all("text" in source.format for source in reader.sources):
            found = ". The file is read as text, since its lines are not split into columns by tabs, commas or the like"
        elif len(absent) == 1 and (close := get_close_matches(key, list(example), 1)):
            found += f". If you meant {close[0]!r}, pass {reader.columns.flag(f'{role}={close[0]}')} instead"
        raise MindlingError(f"--columns names {key!r}, which none of the rows checked has{found}.")


def _names_in(value: Any) -> list[str]:
    if isinstance(value, dict):
        keys = [part for key in value for part in key.split(".")]
        return keys + [name for item in value.values() for name in _names_in(item)]
    if isinstance(value, list):
        return [name for item in value for name in _names_in(item)]
    return [str(value)] if isinstance(value, str | int) and len(str(value)) < 40 else []
