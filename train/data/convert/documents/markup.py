"""HTML as Markdown, through `markdownify`. Word files, books and mail all come this way."""

import re
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from bs4 import BeautifulSoup, Tag, UnusualUsageWarning
from markdownify import MarkdownConverter

from mindling.train.data.convert.documents.letters import UNSPACED, lowered, raised
from mindling.train.data.convert.markdown import table_text

# What is not read as part of the text. `rt` is the pronunciation above a character, and the last three are struck out.
NOT_TEXT = ["title", "script", "style", "template", "noscript", "svg", "img", "nav", "select", "annotation", "rt", "rp"]
NOT_TEXT += ["xml", "del", "s", "strike"]
# Of these, only the words are kept.
DECORATIONS = ["a", "b", "strong", "i", "em", "video", "hr"]
# A browser gives each of these its own lines, of which `markdownify` does not know.
BLOCKS = ["address", "aside", "center", "details", "fieldset", "figure", "footer", "form", "header", "legend", "main"]
BLOCKS += ["summary"]
HEADINGS = ["h1", "h2", "h3", "h4", "h5", "h6"]
SCRIPTS = {"msup": ["sup"], "msub": ["sub"], "msubsup": ["sub", "sup"]}
MARK_ROLE = re.compile(r"noteref|backlink|pagebreak")
LONGEST_MARK, WIDEST_SPAN = 8, 100


class Writer(MarkdownConverter):
    def __init__(self) -> None:
        # The text is for a model to read, so `*` and `_` get no backslash, and the source's line ends become spaces.
        escapes: dict[str, Any] = {"escape_asterisks": False, "escape_underscores": False}
        super().__init__(heading_style="atx", bullets="-", strip=DECORATIONS, wrap=True, wrap_width=None, **escapes)

    def convert_sup(self, element: Tag, text: str, parent_tags: set[str]) -> str:
        return raised(text)

    def convert_sub(self, element: Tag, text: str, parent_tags: set[str]) -> str:
        return lowered(text)

    def convert_input(self, element: Tag, text: str, parent_tags: set[str]) -> str:
        if element.get("type") != "checkbox":
            return ""
        return "[x] " if element.has_attr("checked") else "[ ] "

    def convert_table(self, element: Tag, text: str, parent_tags: set[str]) -> str:
        """`_lay_out` has left only the finished lines in it."""
        return f"\n\n{element['data-lines']}\n\n"


def read_html(html: str) -> str:
    return markdown_of(parsed(html, is_xml=html.lstrip().startswith("<?xml")))


def parsed(html: str, is_xml: bool) -> BeautifulSoup:
    """lxml closes the tags that HTML may leave open. Python's own parser knows XML's `<tag/>`."""
    # Chinese has no spaces, so a line end in the source is none either.
    html = re.sub(rf"(?<=[{UNSPACED}])\r?\n[ \t]*(?=[{UNSPACED}])", "", html) if "<pre" not in html else html
    html = re.sub(r"(?i)<\?xml[^>]*>|</(?:body|html)>", "", html)  # A browser shows what follows the end, too.
    with warnings.catch_warnings(action="ignore", category=UnusualUsageWarning):
        return BeautifulSoup(html, "html.parser" if is_xml else "lxml")


def markdown_of(page: BeautifulSoup) -> str:
    _remove(page.find_all(NOT_TEXT))
    _remove(page.find_all(_is_a_mark))
    hidden = page.find_all(_is_hidden)
    outermost = [tag for tag in hidden if not tag.find_parent(_is_hidden)]
    # Where most of a page is hidden, a script shows it, as it does the answers of a folded FAQ.
    if 2 * sum(len(tag.get_text(strip=True)) for tag in outermost) < len(page.get_text(strip=True)):
        _remove(outermost)
    for block in page.find_all(BLOCKS):
        block.name = "div"
    for tag in page.find_all(["font", "span"]):  # Old pages never close these, and so nest them by the thousand.
        tag.unwrap()
    _spell_out_formulas(page)
    writer = Writer()
    for table in reversed(page.find_all("table")):  # The inner ones first.
        _lay_out(table, writer)
    text: str = writer.convert_soup(page)
    return text


def _remove(tags: Iterable[Tag]) -> None:
    for tag in tags:
        tag.extract()


def _is_hidden(tag: Tag) -> bool:
    return tag.has_attr("hidden") or bool(re.search(r"(?i)display\s*:\s*none", str(tag.get("style", ""))))


def _is_a_mark(tag: Tag) -> bool:
    """The number of a note or of a page, which would run into the text around it."""
    has_role = MARK_ROLE.search(f"{tag.get('epub:type', '')} {tag.get('role', '')}")
    is_link = tag.name == "a" and "#" in str(tag.get("href", ""))
    is_raised_link = is_link and (tag.find("sup") or tag.find_parent("sup"))
    return bool(has_role or is_raised_link) and len(tag.get_text(strip=True)) <= LONGEST_MARK


def _spell_out_formulas(page: BeautifulSoup) -> None:
    """MathML's letters alone would turn a half into 12."""
    for formula in page.find_all([*SCRIPTS, "mfrac", "msqrt"]):
        parts = formula.find_all(True, recursive=False)
        for part, name in zip(parts[1:], SCRIPTS.get(formula.name, ()), strict=False):
            part.wrap(page.new_tag(name))
        if formula.name == "msqrt":
            formula.insert(0, "√(")
            formula.append(")")
        elif formula.name == "mfrac" and len(parts) == 2:
            formula.insert(0, "(")
            parts[0].insert_after(")/(")
            formula.append(")")


def _lay_out(table: Tag, writer: Writer) -> None:
    rows = [row.find_all(["td", "th"], recursive=False) for row in table.find_all("tr")]
    is_one_line = len(rows) < 2 or max(map(len, rows)) < 2
    holds_sections = any(cell.find(HEADINGS) and cell.find("p") for row in rows for cell in row)
    if is_one_line or holds_sections or table.find("table"):
        # Such a table only places things on the page.
        for part in [table, *table.find_all(["thead", "tbody", "tfoot", "tr", "td", "th"])]:
            part.name = "div"
        return
    if caption := table.find("caption"):
        caption.name = "p"
        table.insert_before(caption)
    for heading in table.find_all(HEADINGS):
        heading.name = "p"
    table["data-lines"] = table_text(_grid(rows, writer))
    table.clear()


def _grid(rows: Sequence[Sequence[Tag]], writer: Writer) -> list[list[str]]:
    """A merged cell is repeated, so that each row can be read by itself. One that fills its row stands once."""
    grid: list[dict[int, str]] = [{} for _ in rows]
    for top, row in enumerate(rows):
        left = 0
        for cell in row:
            while left in grid[top]:
                left += 1
            height, width = _span(cell, "rowspan"), _span(cell, "colspan")
            cell.name = "div"
            text = writer.convert_soup(cell).strip()
            width = 1 if len(row) == 1 and not grid[top] else width
            for cells in grid[top : top + height]:
                cells.update(dict.fromkeys(range(left, left + width), text))
    return [[cells.get(column, "") for column in range(max(cells, default=-1) + 1)] for cells in grid]


def _span(cell: Tag, name: str) -> int:
    value = str(cell.get(name, "")).strip()
    return min(max(1, int(value)), WIDEST_SPAN) if value.isdecimal() else 1
