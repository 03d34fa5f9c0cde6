"""Word files, through `mammoth`.

Word works much out as it shows a file: what a style hides, which number an item has. `mammoth` reads only what is
spelled out. So the file's XML is first rewritten to say just what a reader sees.
"""

import io
import re
import zipfile
from pathlib import Path

import mammoth
from bs4 import BeautifulSoup
from lxml import etree

from mindling.errors import MindlingError
from mindling.train.data.convert.documents.markup import markdown_of, parsed
from mindling.train.data.convert.documents.word_formulas import formula_text
from mindling.train.data.convert.documents.word_styles import Element, Numbering, Styles, added, attribute, value_of
from mindling.train.data.convert.output import Notes

TEXT_PARTS = re.compile(r"word/(document\d*|footnotes|endnotes)\.xml")
# The HTML for each of the styles that `_mark_paragraph` gives.
STYLE_MAP = "\n".join([*(f"p.H{level} => h{level}:fresh" for level in range(1, 7)), "p.Item => section > p:fresh"])
HIDING = ("vanish", "strike", "dstrike")
# HTML drops ordinary spaces at the start of a line.
INDENT = "\xa0" * 3


def read_word(path: Path, name: str, notes: Notes) -> str:
    with zipfile.ZipFile(path) as archive:
        parts = {member: archive.read(member) for member in archive.namelist() if member.endswith((".xml", ".rels"))}
    if any(member.startswith(("word/charts/", "word/diagrams/")) for member in parts):
        notes.remark("the text in charts and diagrams is left out")
    styles = Styles(etree.fromstring(parts.pop("word/styles.xml", b"<none/>")))
    numbering = Numbering(etree.fromstring(parts.pop("word/numbering.xml", b"<none/>")), styles)
    for member in filter(TEXT_PARTS.fullmatch, parts):
        root = etree.fromstring(parts[member])
        if root.find(".//{*}altChunk") is not None:
            raise MindlingError(f"{name} is a Word file with another file pasted in. Open it in Word, and save it.")
        _spell_out(root, styles, numbering)
        parts[member] = etree.tostring(root, encoding="utf-8")
    with zipfile.ZipFile(rewritten := io.BytesIO(), "w") as archive:
        for member, content in parts.items():
            archive.writestr(member, content)
    only_ours = {"style_map": STYLE_MAP, "include_default_style_map": False, "include_embedded_style_map": False}
    page = parsed(mammoth.convert_to_html(rewritten, **only_ours).value, is_xml=True)
    _put_notes_in_place(page)
    for item in page.select("section > p"):  # A list has no blank lines.
        item.append(page.new_tag("br"))
        item.unwrap()
    return markdown_of(page)


def _spell_out(root: Element, styles: Styles, numbering: Numbering) -> None:
    for alternatives in list(root.iter("{*}AlternateContent")):  # The same thing, for new programs and for old ones.
        del alternatives[1:]
    for run in list(root.iter("{*}r")):
        if any(styles.is_on(run, effect) for effect in HIDING):
            del run[:]
    for box in reversed(list(root.iter("{*}txbxContent"))):
        if not list(box.iterancestors("{*}del", "{*}moveFrom")):
            for block in reversed(box):
                next(box.iterancestors("{*}p")).addnext(block)
    for formula in list(root.iter("{*}oMath")):
        text = formula_text(formula)
        is_followed = getattr(formula.getnext(), "tag", None) == formula.tag
        formula.clear()
        added(added(formula, "r", root), "t").text = f"{text}; " if is_followed else text
    # `rt` is the pronunciation above a character.
    etree.strip_elements(root, "{*}drawing", "{*}pict", "{*}object", "{*}rt", "{*}rubyPr")
    wrappers = "AlternateContent Choice Fallback fldSimple dir bdo ruby rubyBase oMathPara oMath".split()  # noqa: SIM905
    etree.strip_tags(root, *(f"{{*}}{name}" for name in wrappers))
    for gap in root.iter("{*}br", "{*}cr", "{*}ptab"):  # The library knows only the plainest kind of break.
        gap.tag = etree.QName(gap, "br").text
        gap.attrib.clear()
    for row in root.iter("{*}tr"):
        for _ in range(min(int(value_of(row, "trPr/gridBefore") or 0), 63)):  # A row may begin at a later column.
            row.insert(0, added(row, "tc"))
    for frame in list(root.iter("{*}framePr")):
        # A large first letter is a paragraph of its own.
        paragraph = next(frame.iterancestors("{*}p"))
        if attribute(frame, "dropCap") in ("drop", "margin") and (rest := paragraph.getnext()) is not None:
            rest[:0] = paragraph.findall("{*}r")
    for paragraph in root.iter("{*}p"):
        _mark_paragraph(paragraph, styles, numbering)


def _mark_paragraph(paragraph: Element, styles: Styles, numbering: Numbering) -> None:
    """Write its number before it, and give it one of the styles of `STYLE_MAP`."""
    if styles.name_of(paragraph).startswith("toc "):  # A table of contents has only the headings and their pages.
        del paragraph[:]
    is_gone = any(
        paragraph.find(f"{{*}}pPr/{{*}}rPr/{{*}}{mark}") is not None for mark in ("del", "moveFrom", "vanish")
    )
    label, depth = ("", 0) if is_gone else numbering.next_label(paragraph)
    level = styles.heading_level(paragraph)
    if not any(text.text for text in paragraph.iter("{*}t")) or not (label or level):
        return
    etree.strip_elements(paragraph, "{*}pPr")
    if label and not (level and label == "-"):
        paragraph.insert(0, run := added(paragraph, "r"))
        added(run, "t").text = f"{label} " if level else f"{INDENT * depth}{label} "
    paragraph.insert(0, properties := added(paragraph, "pPr"))
    added(properties, "pStyle").set(etree.QName(paragraph, "val").text, f"H{level}" if level else "Item")


def _put_notes_in_place(page: BeautifulSoup) -> None:
    """Each follows its paragraph, list or table, where it makes sense without a mark."""
    notes = {f"#{note['id']}": note.extract() for note in page.select("li[id*='note-']")}
    for link in reversed(page.select("a[href]")):
        if (note := notes.pop(str(link["href"]), None)) is not None:
            note.name = "div"
            for way_back in note.select("a[href*='note-ref-']"):
                way_back.extract()
            [link, *link.parents][-2].insert_after(note)
            link.extract()
