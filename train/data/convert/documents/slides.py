"""PowerPoint's slides, through `python-pptx`: a heading for each title, and the rest from top to bottom."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pptx import Presentation
from pptx.enum.shapes import PP_PLACEHOLDER
from pptx.shapes.group import GroupShape

from mindling.train.data.convert.documents.letters import lowered, raised
from mindling.train.data.convert.markdown import table_text
from mindling.train.data.convert.output import Notes

ON_EVERY_SLIDE = (PP_PLACEHOLDER.SLIDE_NUMBER, PP_PLACEHOLDER.FOOTER, PP_PLACEHOLDER.DATE)
TITLES = (PP_PLACEHOLDER.TITLE, PP_PLACEHOLDER.CENTER_TITLE)


def read_slides(path: Path, notes: Notes) -> str:
    blocks: list[str] = []
    for slide in Presentation(str(path)).slides:
        if slide.element.get("show") not in ("0", "false"):
            blocks += _blocks(slide.shapes, notes)
            if slide.has_notes_slide and slide.notes_slide.notes_text_frame:
                blocks.append(_text(slide.notes_slide.notes_text_frame))
    return "\n\n".join(blocks)


def _blocks(shapes: Iterable[Any], notes: Notes) -> Iterator[str]:
    for shape in sorted(shapes, key=lambda shape: (_role(shape) not in TITLES, shape.top or 0, shape.left or 0)):
        if _role(shape) in ON_EVERY_SLIDE or shape.element.xpath("./*/p:cNvPr[@hidden='1']"):
            continue
        if isinstance(shape, GroupShape):
            yield from _blocks(shape.shapes, notes)
        elif getattr(shape, "has_table", False):
            yield table_text(_grid(shape.table))
        elif shape.has_text_frame and (text := _text(shape.text_frame)):
            yield f"# {' '.join(text.split())}" if _role(shape) in TITLES else text
        elif shape.element.tag.endswith("graphicFrame"):
            notes.remark("the text in charts and diagrams is left out")


def _role(shape: Any) -> Any:
    return shape.placeholder_format.type if shape.is_placeholder else None


def _grid(table: Any) -> list[list[str]]:
    grid = [[_text(cell.text_frame) for cell in row.cells] for row in table.rows]
    for top, row in enumerate(table.rows):
        for left, cell in enumerate(row.cells):
            for cells in grid[top : top + cell.span_height] if cell.is_merge_origin else ():
                cells[left : left + cell.span_width] = [grid[top][left]] * cell.span_width
    return grid


def _text(frame: Any) -> str:
    lines, counts = [], dict[int, int]()
    for paragraph in frame.paragraphs:
        element, level = paragraph._p, paragraph.level
        if not (text := "".join(map(_run_text, element.content_children)).strip()):
            continue
        counts = {above: count for above, count in counts.items() if above <= level}
        if numbering := element.xpath("./a:pPr/a:buAutoNum"):
            counts[level] = counts.get(level, int(numbering[0].get("startAt", 1)) - 1) + 1
            text = f"{counts[level]}. {text}"
        else:
            counts.pop(level, None)
            text = f"- {text}" if level or element.xpath("./a:pPr/a:buChar") else text
        lines.append("   " * level + text)
    return "\n".join(lines)


def _run_text(run: Any) -> str:
    style, text = run.find("{*}rPr"), str(run.text).replace("\v", "\n").replace("\t", " ")
    if style is not None and style.get("strike", "noStrike") != "noStrike":
        return ""
    if style is None or not (shift := float(style.get("baseline", "0").rstrip("%"))):
        return text
    return raised(text) if shift > 0 else lowered(text)
