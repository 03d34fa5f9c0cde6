"""A PDF says only where each letter is drawn. `pypdfium2` reads that, and the letters are put into lines here."""

import ctypes
import math
import re
from bisect import bisect
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import pypdfium2
from pypdfium2 import raw

from mindling.console import Progress
from mindling.errors import MindlingError
from mindling.text import counted
from mindling.train.data.convert.documents.letters import UNSPACED, lowered, raised
from mindling.train.data.convert.documents.pdf_lines import Cell, Line, Page, with_wrapped_cells_joined
from mindling.train.data.convert.documents.pdf_margins import is_scanned, without_running_lines
from mindling.train.data.convert.documents.pdf_prose import markdown_of
from mindling.train.data.convert.output import Notes

# These are shares of the font's size.
GAP_BETWEEN_CELLS = 0.8
STEP_TO_THE_NEXT_LINE = 0.65
SHIFT_OF_A_SUPERSCRIPT = 0.12
THICKEST_RULE = 2.5  # In points.
RIGHT_TO_LEFT = re.compile("[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]")
# How PDFium gives a hyphen at the end of a line.
HYPHENS = ("\x02", "\ufffe", "\xad")


class Glyph(NamedTuple):
    text: str
    """With the space before it, if there is one."""
    left: float
    right: float
    baseline: float
    """From the top of the page."""
    size: float
    is_visible: bool


class Pen(NamedTuple):
    """How a stretch of text is drawn."""

    cosine: float
    sine: float
    size: float
    is_visible: bool


def read_pdf(path: Path, name: str, notes: Notes) -> str:
    try:
        document = pypdfium2.PdfDocument(path.read_bytes())
    except pypdfium2.PdfiumError as error:
        if "password" in str(error):
            raise MindlingError(f"{name} is locked with a password. Save a copy without one.") from None
        raise
    pages = []
    with document, Progress(f"Converting {name}", len(document)) as progress:
        for page in document:
            pages.append(_read_page(page))
            page.close()
            progress.advance(1)
    scanned = is_scanned(pages)
    if 2 * sum(scanned) > len(pages):
        raise MindlingError(
            f"{name} is a scan, with no text on {sum(scanned):,} of its {counted(len(pages), 'page')}, or only a "
            "stamp or a number. Run it through a program for text recognition (OCR) first."
        )
    if any(scanned):
        notes.remark(f"{Path(name).name} has no text on {sum(scanned):,} of its {len(pages):,} pages")
    pages = without_running_lines(pages)
    return markdown_of([with_wrapped_cells_joined(page.lines) for page in pages])


def _read_page(page: Any) -> Page:
    width, height = page.get_size()
    pictures = (each.get_bounds() for each in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE, raw.FPDF_PAGEOBJ_FORM], 1))
    has_picture = next(page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]), None) is not None
    covered = sum((right - left) * (top - bottom) for left, bottom, right, top in pictures) if has_picture else 0
    is_pictured = covered > width * height / 3
    glyphs = list(_glyphs(page))
    # Text that is not drawn is hidden, except over a scan, where it is what text recognition has found.
    glyphs = [glyph for glyph in glyphs if glyph.is_visible or is_pictured]
    glyphs = _without_struck(glyphs, page)
    lines = [_line_of(each) for each in _in_lines(glyphs)]
    return Page([line for line in lines if line.text.strip()], height, is_pictured)


def _without_struck(glyphs: list[Glyph], page: Any) -> list[Glyph]:
    """Text is struck out by a thin rule through its middle, which ends where the text does."""
    page_top, struck = page.get_bbox()[3], set[Glyph]()
    by_height = sorted(glyphs, key=lambda glyph: glyph.baseline)
    baselines = [glyph.baseline for glyph in by_height]
    for left, bottom, right, top in (each.get_bounds() for each in page.get_objects([raw.FPDF_PAGEOBJ_PATH], 1)):
        if top - bottom > THICKEST_RULE:
            continue
        height = page_top - (top + bottom) / 2
        near = by_height[bisect(baselines, height) : bisect(baselines, height + 12)]
        crossed = [
            glyph
            for glyph in near
            if 0.18 < (glyph.baseline - height) / glyph.size < 0.42 and left < (glyph.left + glyph.right) / 2 < right
        ]
        if sum(glyph.right - glyph.left for glyph in crossed) > 0.7 * (right - left):
            struck.update(crossed)
    if not struck:
        return glyphs
    # They keep their room, or the gap would be taken for a table's.
    return [glyph._replace(text=glyph.text[:-1]) if glyph in struck else glyph for glyph in glyphs]


def _glyphs(page: Any) -> Iterator[Glyph]:
    """Each is measured along its own direction of writing, so that a page may be turned."""
    text, (left, bottom, right, top) = page.get_textpage(), page.get_bbox()
    box, x, y, space = raw.FS_RECTF(), ctypes.c_double(), ctypes.c_double(), ""
    before, is_guessed = "", False
    pens: dict[int | None, Pen] = {}
    for index in range(text.count_chars()):
        letter = chr(min(raw.FPDFText_GetUnicode(text, index), 0x10FFFF))
        if letter.isspace() and letter != "\u3000":
            if letter not in "\r\n":
                space, is_guessed = " ", bool(raw.FPDFText_IsGenerated(text, index))
            continue
        drawn = raw.FPDFText_GetTextObject(text, index)
        address = ctypes.cast(drawn, ctypes.c_void_p).value
        pen = pens.get(address) or pens.setdefault(address, _pen(text, index, drawn))
        raw.FPDFText_GetCharOrigin(text, index, x, y)
        is_on_the_page = left - pen.size <= x.value <= right and bottom <= y.value <= top
        is_a_watermark = min(abs(pen.cosine), abs(pen.sine)) > 0.3  # It runs across the page at a slant.
        if is_on_the_page and not is_a_watermark:
            raw.FPDFText_GetLooseCharBox(text, index, box)
            ends = box.left * pen.cosine + box.bottom * pen.sine, box.right * pen.cosine + box.top * pen.sine
            page_top = max(top * pen.cosine, bottom * pen.cosine) - min(left * pen.sine, right * pen.sine)
            baseline = page_top - (y.value * pen.cosine - x.value * pen.sine)
            letter = "-" if letter in HYPHENS else letter
            # PDFium guesses a space at any small gap, such as Word leaves between Chinese and a number.
            if space and is_guessed and re.search(f"[{UNSPACED}]", before + letter):
                space = ""
            yield Glyph(space + letter, min(ends), max(ends), baseline, pen.size, pen.is_visible)
            before, space = letter, ""


def _pen(text: Any, index: int, drawn: Any) -> Pen:
    raw.FPDFText_GetMatrix(text, index, matrix := raw.FS_MATRIX())
    angle = math.atan2(matrix.b, matrix.a)
    size = abs(raw.FPDFText_GetFontSize(text, index)) * math.hypot(matrix.c, matrix.d)
    raw.FPDFText_GetLooseCharBox(text, index, box := raw.FS_RECTF())
    size = size if size > 2 else box.top - box.bottom  # A font that the file draws itself has no true size.
    is_visible = raw.FPDFTextObj_GetTextRenderMode(drawn) != raw.FPDF_TEXTRENDERMODE_INVISIBLE
    return Pen(math.cos(angle), math.sin(angle), max(round(size, 1), 0.1), is_visible)


def _in_lines(glyphs: list[Glyph]) -> Iterator[list[Glyph]]:
    line: list[Glyph] = []
    for glyph in glyphs:
        if line and not _are_on_one_line(line[-1], glyph):
            yield line
            line = []
        line.append(glyph)
    if line:
        yield line


def _are_on_one_line(first: Glyph, second: Glyph) -> bool:
    size = max(first.size, second.size)
    # A superscript is off the baseline too, but close by. A cell that is centred beside a taller one is not.
    is_far = second.left - first.right > GAP_BETWEEN_CELLS * size
    return abs(second.baseline - first.baseline) <= STEP_TO_THE_NEXT_LINE * size * (0.5 if is_far else 1)


def _line_of(glyphs: list[Glyph]) -> Line:
    # Three quarters of the way up is the text's own size, even beside a long superscript or a large first letter.
    usual = sorted(glyphs, key=lambda glyph: glyph.size)[len(glyphs) * 3 // 4]
    is_right_to_left = any(RIGHT_TO_LEFT.search(glyph.text) for glyph in glyphs)
    groups = [glyphs[:1]]
    for glyph in glyphs[1:]:
        before = groups[-1][-1]
        gap = max(glyph.left - before.right, before.left - glyph.right)
        if gap > GAP_BETWEEN_CELLS * usual.size and not is_right_to_left:
            groups.append([])
        groups[-1].append(glyph)
    cells = [
        Cell(_text_of(group, usual), min(each.left for each in group), max(each.right for each in group))
        for group in groups
    ]
    return Line(cells, usual.baseline, usual.baseline, usual.size)


def _text_of(glyphs: list[Glyph], usual: Glyph) -> str:
    def shift(glyph: Glyph) -> int:
        rise = usual.baseline - glyph.baseline
        if glyph.size > 0.85 * usual.size or abs(rise) < SHIFT_OF_A_SUPERSCRIPT * usual.size * (1 if rise > 0 else 0.6):
            return 0
        return 1 if rise > 0 else -1

    text = ""
    for direction, stretch in groupby(glyphs, key=shift):
        letters = ""
        for _, together in groupby(stretch, key=lambda glyph: (glyph.left, glyph.right)):
            drawn = "".join(glyph.text for glyph in together)
            # PDFium turns an Arabic line round, and with it the letters of a ligature, which were in order.
            word = drawn.lstrip()
            letters += drawn.removesuffix(word) + word[::-1] if RIGHT_TO_LEFT.match(word) else drawn
        if direction:
            letters = raised(letters) if direction > 0 else lowered(letters)
        text += letters
    # A character beyond the first 65,536 may come in two halves.
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return re.sub(" +", " ", text).strip()
