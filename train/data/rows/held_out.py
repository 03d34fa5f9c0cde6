"""Choosing the rows that measure a model and are never trained on."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from itertools import groupby
from typing import Any

from mindling.console import say
from mindling.errors import MindlingError
from mindling.train.data.files.inputs import Inputs
from mindling.train.data.rows.checking import check_sources, reader_of
from mindling.train.data.rows.documents import Piece, pieces_of
from mindling.train.data.rows.reader import Reader

HELD_OUT_BYTES = 400_000
LARGEST_SEARCH_BYTES = 20_000_000
LARGEST_VAL_BYTES = 16_000_000
FEWEST_ROWS_TO_SPLIT = 20
PROMPT_SAMPLE_BYTES, MOST_ANSWERS = 4_000_000, 10
# A small source beside a large one still needs enough rows for a loss of its own.
SMALLEST_SHARE = 0.1


def split_off(
    reader: Reader, fraction: float, entry: int | None = None, share: float = 1, by_prompt: bool = True
) -> dict[int, Any]:
    """Records from all across the input, by content hash. `by_prompt` keeps chats that open alike together.

    The choice does not depend on `--seed`, so that runs on the same data can be compared. With an `entry`, only that
    part of `--data_path` is searched, and it gets a `share` of the usual amount.
    """
    if fraction == 0:
        return {}
    search_bytes = int(share * min(int(HELD_OUT_BYTES / fraction), LARGEST_SEARCH_BYTES))
    distinct = {reader.content_hash(record): record for record in reader.sample(search_bytes, entry)}
    groups, common = defaultdict[int, list[Any]](list), _common_prompts(reader, distinct.values())
    for content_hash, record in distinct.items():
        prompt = reader.prompt_hash(record) if by_prompt else None
        groups[content_hash if prompt is None or prompt in common else prompt].append(record)
    if len(groups) < FEWEST_ROWS_TO_SPLIT:
        return {}
    chosen, room = dict[int, Any](), 2 * HELD_OUT_BYTES * share
    for key in sorted(groups)[: max(1, int(len(groups) * fraction))]:
        # One giant row must not become the whole yardstick.
        size = sum(len(text.encode()) for record in groups[key] for text in reader.format.texts(record))
        if size <= room:
            chosen |= {reader.content_hash(record): record for record in groups[key]}
            room -= size
    return chosen


def hold_out(reader: Reader, fraction: float, by_prompt: bool = True) -> list[list[Any]]:
    """The held-out records of each entry of `--data_path`. Its validation split comes first."""
    inputs, by_entry, splits = reader.inputs, list[list[Any]](), validation_records(reader, by_prompt)
    for entry in range(len(inputs.entries)):
        if entry in splits:
            by_entry.append(splits[entry])
        else:
            size = sum(source.size for source in reader.files if source.entry == entry)
            share = max(size / sum(source.size for source in reader.files), SMALLEST_SHARE)
            by_entry.append(list(split_off(reader, fraction, entry, share, by_prompt).values()))
    # Entries that are too small to split may not be so together.
    return by_entry if any(by_entry) else [list(split_off(reader, fraction, by_prompt=by_prompt).values())]


def hashes_to_skip(reader: Reader, held_out: Sequence[Any], piece_bytes: int | None = None) -> frozenset[int]:
    """Training skips every copy of a held-out row, and every other answer to a held-out prompt."""
    hashes = set(map(reader.content_hash, held_out))
    if prompts := {prompt for record in held_out if (prompt := reader.prompt_hash(record)) is not None}:
        distinct = {reader.content_hash(record): record for record in reader.sample(PROMPT_SAMPLE_BYTES)}
        hashes |= prompts - _common_prompts(reader, distinct.values())
    if piece_bytes:  # In the training data, a copy of a long document is in pieces.
        pieces = (piece for each in held_out if not isinstance(each, Piece) for piece in pieces_of(each, piece_bytes))
        hashes |= set(map(reader.content_hash, pieces))
    return frozenset(hashes)


def refuse_if_all_held_out(reader: Reader, hashes: Collection[int], where: str) -> None:
    if hashes and all(reader.is_held_out(record, hashes) for record in reader.sample(LARGEST_SEARCH_BYTES)):
        raise MindlingError(
            f"Every training row, or its prompt, is in {where} too, and would be held out. Use different rows for "
            "training and for validation."
        )


def validation_records(reader: Reader, by_prompt: bool = True) -> dict[int, list[Any]]:
    """For each entry of `--data_path` that has a validation split."""
    splits = {entry: list(sources) for entry, sources in groupby(reader.inputs.validation, lambda each: each.entry)}
    readers = {entry: reader_of(Inputs(sources=splits[entry]), reader.format, reader.options) for entry in splits}
    found = {entry: read_whole(each) for entry, each in readers.items()}
    records = [record for each in found.values() for record in each]
    hashes = hashes_to_skip(reader, records) if by_prompt else set(map(reader.content_hash, records))
    refuse_if_all_held_out(reader, hashes, "the validation split")
    return found


def read_whole(reader: Reader) -> list[Any]:
    """The records of data that is only for evaluating."""
    check_sources(reader, is_held_out=True)
    if reader.blocks.total_bytes > LARGEST_VAL_BYTES:
        say(f"The held-out data is large, so evaluation uses {LARGEST_VAL_BYTES // 10**6} MB from across it.")
    rows = reader.read(reader.blocks.sample(LARGEST_VAL_BYTES))
    reader.report(rows.problems)
    return rows.records


def _common_prompts(reader: Reader, records: Collection[Any]) -> set[int | None]:
    """One that opens many chats, such as "Hello" or "Tell me a story", is no question that could be kept back."""
    counts = Counter(reader.prompt_hash(record) for record in records)
    return {prompt for prompt, count in counts.items() if count > max(MOST_ANSWERS, len(records) / 100)}
