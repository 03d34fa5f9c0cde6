"""What one row leaves open, and the rows of its file together show. Each file is judged by itself."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from mindling.train.data.convert.output import MAX_ROW_BYTES
from mindling.train.data.files.blocks import Line
from mindling.train.data.files.sources import Source
from mindling.train.data.rows.by_columns import SPEAKER_HINT, TITLES, stage_for
from mindling.train.data.rows.decoding import decode_line
from mindling.train.data.rows.examples import BadRowError
from mindling.train.data.rows.exams import numbered_answer
from mindling.train.data.rows.fields import Fields, leaves
from mindling.train.data.rows.unused import holds_sentences
from mindling.train.options.columns import LOOSE_TEXT_NAMES, Columns, plain_name

PLACES, ROWS_AT_A_PLACE, BYTES_AT_A_PLACE = 16, 25, 16_000
# Of the rows, the share in which a second key may hold a sentence, as a song's title sometimes does.
STRAY_SENTENCES = 0.3
# A few wrong answers must not hide how the others count.
CLEAR_MAJORITY = 4


def with_habits(columns: Columns, source: Source, is_for_text: bool, was_accepted: bool) -> Columns:
    """`was_accepted` says that a run has begun on this file, and so cannot be asked about it any more."""
    rows = [Fields(row, columns) for row in _sample(source) if isinstance(row, dict)]
    if is_for_text and (key := _only_text_key(rows, columns)):
        return replace(columns, given=(*columns.given, ("text", key)))
    columns = replace(columns, keys_beside_passage=_keys_beside_passage(rows))
    if columns.first_option is not None or not (answers := list(filter(None, map(numbered_answer, rows)))):
        return columns
    # An answer of 0 shows that they count from 0. One as high as the number of options shows that they count from 1.
    positions = [each for each in answers if not each.is_an_options_text]
    zeros, tops = sum(each.number == 0 for each in positions), sum(each.number == each.options for each in positions)
    if 2 * len(positions) <= len(answers):
        return columns
    if max(zeros, tops) > CLEAR_MAJORITY * min(zeros, tops):
        return replace(columns, given=(*columns.given, ("first_option", "0" if zeros > tops else "1")))
    is_open = len(positions) > 1 and not all(each.is_a_label for each in positions)
    return replace(columns, is_first_option_unclear=is_open and not was_accepted)


def _sample(source: Source) -> Iterator[Any]:
    """From all across the file, and always the same."""
    with source.path.open("rb") as file:
        for place in range(PLACES):
            if (start := source.size * place // PLACES) > file.tell():
                file.seek(start - 1)
                file.readline(MAX_ROW_BYTES)
            end = min(file.tell() + BYTES_AT_A_PLACE, source.size)
            for _ in range(ROWS_AT_A_PLACE):
                if (offset := file.tell()) >= end:
                    break
                with suppress(BadRowError):
                    yield (row := decode_line(Line(0, offset, file.readline(MAX_ROW_BYTES)), source))
                    # The commonest rows leave nothing open, and may be whole books.
                    if isinstance(row, dict) and row.keys() in ({"text"}, {"messages"}, {"conversations"}):
                        return


def _only_text_key(rows: list[Fields], columns: Columns) -> str | None:
    """The one key that holds sentences, in rows that no usual name explains."""
    if columns.chooses_text or columns.asks_for_chats or not rows:
        return None
    for row in rows:
        is_a_message = any(SPEAKER_HINT.search(key) for key, _ in leaves("", row.left))
        if row.keys_of("text") or stage_for(row) in ("sft", "dpo") or is_a_message or _asks(row):
            return None
    # A story is whole without its summary, or the words that it was made from.
    if all(holds_sentences("story", row.left.get("story")) for row in rows):
        return "story"
    counts = Counter(key for row in rows for key in _keys_with_sentences(row))
    (key, count), *others = counts.most_common() or [("", 0)]
    if 2 * count <= len(rows) or any(other > STRAY_SENTENCES * len(rows) for _, other in others):
        return None
    values = [row.left[key] for row in rows if key in row.left]
    is_text = all(isinstance(each, str) for value in values for each in (value if isinstance(value, list) else [value]))
    are_questions = 2 * sum(str(value).rstrip().endswith(("?", "？")) for value in values) > len(values)
    # A short `content` beside it may be what the sentences answer.
    has_other_half = any(plain_name(each) in LOOSE_TEXT_NAMES and each != key for row in rows for each in row.left)
    return key if values and is_text and not are_questions and not has_other_half else None


def _asks(row: Fields) -> bool:
    """Whether the row is a question, whose answer may be missing or under an unusual key."""
    return any(isinstance(row.peek(role), str | list) for role in ("prompt", "input", "options"))


def _keys_with_sentences(row: Fields) -> set[str]:
    found = leaves("", {key: value for key, value in row.left.items() if plain_name(key) not in TITLES})
    return {key for key, value in found if holds_sentences(key, value)}


def _keys_beside_passage(rows: list[Fields]) -> frozenset[str]:
    """The keys of the rows that have a passage, if most questions have one. Some exams never have any."""
    questions = [row for row in rows if row.keys_of("prompt")]
    with_passage = [row for row in questions if row.peek("passage")]
    if 2 * len(with_passage) < len(questions):
        return frozenset()
    return frozenset(key for row in with_passage for key in row.whole)
