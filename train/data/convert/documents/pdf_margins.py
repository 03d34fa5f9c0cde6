"""What a PDF repeats from page to page: running headers, page numbers, and a scanner's stamp."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator

from mindling.train.data.convert.documents.pdf_lines import Line, Page

# The share of a page's height, at its top and at its bottom, in which they stand.
MARGIN = 0.22
MOST_LINES_IN_A_MARGIN = 3
# Headers on different pages stand at the same height, to within this many points.
DRIFT = 4
LONGEST_STAMP = 30
PAGE_NUMBER = re.compile(r"(?i)\W*(page |第 ?)?(\d{1,4}|[ivx]{1,5})( ?(/|of) ?\d+| ?页.{0,9})?\W*")


def usual_size(lines: list[Line]) -> float:
    """That of the body's text."""
    sizes = Counter[float]()
    for line in lines:
        sizes[line.size] += len(line.text)
    return max(sizes, key=sizes.__getitem__, default=0.0)


def is_scanned(pages: list[Page]) -> list[bool]:
    """For each page, whether it has no text, or is a picture with at most a stamp on it."""
    repeats = Counter(text for page in pages for text in {_without_numbers(line) for line in page.lines})

    def own_letters(page: Page) -> int:
        inside = [line for line in page.lines if MARGIN / 2 < line.top / page.height < 1 - MARGIN / 2]
        return sum(
            len(line.text.encode()) for line in inside if repeats[_without_numbers(line)] <= max(1, len(pages) / 2)
        )

    return [
        all(PAGE_NUMBER.fullmatch(line.text) for line in page.lines)
        or (page.is_pictured and own_letters(page) < LONGEST_STAMP)
        for page in pages
    ]


def without_running_lines(pages: list[Page]) -> list[Page]:
    size = usual_size([line for page in pages for line in page.lines])
    candidates = [list(_in_margins(page, size)) for page in pages]
    places = defaultdict[Hashable, list[tuple[int, float]]](list)
    for number, lines in enumerate(candidates):
        for line in lines:
            for mark in _marks(line, number):
                places[mark].append((number, line.top))

    def is_running(line: Line, number: int) -> bool:
        # Left and right pages may take turns, so a short document shows a header only twice.
        enough = 2 if len(pages) <= 5 else 3
        for mark in _marks(line, number):
            near = {page for page, top in places[mark] if abs(page - number) <= 10 and abs(top - line.top) <= DRIFT}
            if len(near) >= enough:
                return True
        return line.text.strip("-– ") == str(number + 1)

    kept = []
    for number, (page, lines) in enumerate(zip(pages, candidates, strict=True)):
        running = [line for line in lines if is_running(line, number)]
        kept.append(page._replace(lines=[line for line in page.lines if line not in running]))
    return kept


def _in_margins(page: Page, size: float) -> Iterator[Line]:
    """The outermost lines that a gap parts from the body. A table's first row has none, and a title is larger."""
    from_the_top = sorted(page.lines, key=lambda line: line.top)
    for lines, edge in ((from_the_top, 0.0), (from_the_top[::-1], page.height)):
        outer = [line for line in lines if abs(line.top - edge) < MARGIN * page.height]
        for count in range(min(len(outer), MOST_LINES_IN_A_MARGIN), 0, -1):
            gap = abs(lines[count].top - lines[count - 1].top) if lines[count:] else 0
            step = abs(lines[count + 1].top - lines[count].top) if lines[count + 1 :] else 0
            is_in_a_table = bool(lines[count:]) and len(lines[count].cells) == len(lines[count - 1].cells) > 1
            is_a_number = count == 1 and PAGE_NUMBER.fullmatch(outer[0].text)
            if gap > 1.5 * size and (is_a_number or not (is_in_a_table or 0.9 * step < gap < 1.1 * step)):
                yield from (line for line in outer[:count] if line.size < 1.25 * size)
                break


def _marks(line: Line, page_number: int) -> Iterator[Hashable]:
    """What two running lines share: their words, or a number that rises with the page's."""
    yield line.text
    numbers = list(re.finditer(r"\d{1,4}", line.text))
    for found in numbers:
        offset = int(found[0]) - page_number
        yield line.text[: found.start()], offset, line.text[found.end() :]
        # Beside the page's number may stand the chapter's name, which changes.
        if found[0] in (line.cells[0].text, line.cells[-1].text):
            yield offset
            yield line.text.replace(found[0], ""), "beside a number"
    if PAGE_NUMBER.fullmatch(line.text) and not numbers:
        yield "a Roman number"


def _without_numbers(line: Line) -> str:
    return re.sub(r"\d+", "", line.text)
