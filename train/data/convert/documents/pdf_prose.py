"""A PDF's lines as Markdown: paragraphs that run on over lines and pages, with headings, lists and tables."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

from mindling.train.data.convert.documents.letters import UNSPACED
from mindling.train.data.convert.documents.pdf_lines import BULLETS, Line, grid_of, space_between
from mindling.train.data.convert.documents.pdf_margins import usual_size
from mindling.train.data.convert.markdown import LIST_MARK, table_text
from mindling.train.data.convert.prose import ANSWER, QUESTION

SENTENCE_END = re.compile(r"[.!?:。！？：…][\"'”’)）」』⁰¹²³⁴⁵⁶⁷⁸⁹]*$")
WORD = re.compile(r"[^\W\d_]+(?:-[^\W\d_]+)*")
# A hyphen after one of these, or before one of those, mostly belongs to the word.
FIRST_PARTS = {"well", "self", "non", "half", "all", "cross", "high", "low", "long", "short", "full", "third", "e"}
FIRST_PARTS |= {"one", "two", "three", "four", "five", "twenty", "thirty", "forty", "fifty", "sixty", "ninety"}
LAST_PARTS = {"based", "free", "known", "specific", "related", "friendly", "level", "like", "up", "year", "old"}
LONGEST_HEADING = 150
# Of the body's size.
SMALLEST_HEADING = 1.12
LARGEST_NOTE = 0.92
WIDEST_STEP_IN_A_TABLE = 3.3


@dataclass(frozen=True)
class Setting:
    """How the document's prose is set."""

    size: float
    step: float
    """From one baseline to the next, as a share of the size."""
    words: Counter[str]
    """Those that no line's end has broken."""


def markdown_of(pages: list[list[Line]]) -> str:
    size = usual_size([line for page in pages for line in page])
    lines = _with_notes_after_the_sentence(pages, size)
    pairs = [(first, second) for first, second in pairwise(lines) if first.size == second.size == size]
    steps = Counter(round((second.top - first.bottom) / size, 1) for first, second in pairs)
    step = max((step for step in steps if 0.8 < step < 2.8), key=steps.__getitem__, default=1.2)
    unbroken = re.sub(r"\S+-\n\S+", " ", "\n".join(line.text for line in lines))
    setting = Setting(size, step, Counter(WORD.findall(unbroken.lower())))

    blocks: list[tuple[str, float]] = []
    prose: list[Line] = []
    for rows in _runs_of_rows(lines):
        if grid := grid_of(rows):
            # A table that goes on over several pages repeats its header.
            grid = [grid[0], *(row for row in grid[1:] if row != grid[0])]
            blocks += [*_paragraphs(prose, setting), (table_text(grid), 0)]
            prose = []
        else:
            prose += rows
    blocks += _paragraphs(prose, setting)

    def is_heading(text: str, own_size: float) -> bool:
        is_short = len(text) <= LONGEST_HEADING and not text.endswith((".", "。"))
        return own_size >= SMALLEST_HEADING * size and is_short and bool(WORD.search(text))

    levels = sorted({round(own_size) for text, own_size in blocks if is_heading(text, own_size)}, reverse=True)
    texts = []
    for text, own_size in blocks:
        if is_heading(text, own_size):
            text = "#" * min(levels.index(round(own_size)) + 1, 6) + " " + text.replace("\n", " ")
        texts.append(text)
    return "\n\n".join(texts)


def _runs_of_rows(lines: list[Line]) -> list[list[Line]]:
    """Lines that may be the rows of one table stay together. Any other is by itself."""
    runs = [[line] for line in lines[:1]]
    for before, line in pairwise(lines):
        are_rows = len(before.cells) > 1 and len(line.cells) > 1
        step = (line.top - before.bottom) / line.size
        # After a page break a table goes on only with as many cells as it had.
        is_near = step < WIDEST_STEP_IN_A_TABLE if step > 0 else len(line.cells) == len(runs[-1][0].cells)
        if are_rows and is_near:
            runs[-1].append(line)
        else:
            runs.append([line])
    return runs


def _with_notes_after_the_sentence(pages: list[list[Line]], size: float) -> list[Line]:
    """The small print at the foot of a page would otherwise land in the sentence that goes on overleaf."""
    lines, waiting = list[Line](), list[Line]()
    for page in pages:
        end = len(page)
        while end and page[end - 1].size < LARGEST_NOTE * size:
            end -= 1
        for line in page[:end]:
            if waiting and (not lines or SENTENCE_END.search(lines[-1].text) or line.size != lines[-1].size):
                lines += waiting
                waiting = []
            lines.append(line)
        waiting += page[end:]
    return lines + waiting


def _paragraphs(lines: list[Line], setting: Setting) -> list[tuple[str, float]]:
    """Each with the size of its letters."""
    found: list[tuple[str, float]] = []
    for index, line in enumerate(lines):
        text = re.sub(rf"^[{BULLETS}]\s*", "- ", line.text)
        if not index or _begins_a_paragraph(lines[index - 1], line, setting):
            found.append((text, line.size))
            continue
        before, size = found[-1]
        if _was_wrapped(lines[index - 1], line, text, lines[max(0, index - 6) : index + 5]):
            found[-1] = _joined(before, text, setting.words), size
        else:
            found[-1] = f"{before}\n{text}", size
    return found


def _begins_a_paragraph(before: Line, line: Line, setting: Setting) -> bool:
    if not 1 / SMALLEST_HEADING < line.size / before.size < SMALLEST_HEADING:
        return True
    step, has_ended = (line.top - before.bottom) / line.size, bool(SENTENCE_END.search(before.text))
    if step < 0:  # A new page or column.
        return has_ended
    is_indented = 0.8 * line.size < line.left - before.left < 4 * line.size and not LIST_MARK.match(before.text)
    return step > 1.25 * setting.step or (has_ended and is_indented)


def _was_wrapped(before: Line, line: Line, text: str, around: list[Line]) -> bool:
    """Whether the line before ends only because the next word did not fit."""
    if LIST_MARK.match(text) or QUESTION.match(text) or ANSWER.match(text) or len(before.cells) > 1 < len(line.cells):
        return False
    goes_on = not SENTENCE_END.search(before.text)
    if goes_on and (line.top < before.bottom or text[:1].islower() or re.search(r"\w-$|^\w$", before.text)):
        return True
    edge = max(each.right for each in around if each.left < before.right and each.right > before.left - 1)
    first_word = re.match(rf"[{UNSPACED}]{{1,2}}|[^\s{UNSPACED}]*", text)
    needed = (line.right - line.left) * (len(first_word[0] if first_word else "") + 1) / (len(text) or 1)
    # Verses and addresses may all be of one length too, but are short.
    is_long = before.right - before.left > (13 if goes_on else 20) * before.size
    return is_long and before.right + needed > edge


def _joined(before: str, text: str, words: Counter[str]) -> str:
    broken, rest = re.search(rf"({WORD.pattern})-$", before[-60:]), WORD.match(text)
    if broken and rest and not _is_one_hyphenated_word(broken[1], rest[0], words):
        return before[:-1] + text
    return before + space_between(before, text) + text


def _is_one_hyphenated_word(first: str, second: str, words: Counter[str]) -> bool:
    """Whether the hyphen in `first-second` would be there in mid-line too. The rest of the document knows best."""
    is_a_name = second[0].isupper() != first.isupper()  # As in Anglo-Saxon, or GPU-based.
    first, second = first.lower(), second.lower()
    with_hyphen, without = words[f"{first}-{second}"], words[first + second]
    if with_hyphen or without:
        return with_hyphen > without
    if is_a_name or "-" in first + second or first in FIRST_PARTS or second in LAST_PARTS:
        return True
    return min(len(first), len(second)) > 3 and bool(words[first] and words[second])
