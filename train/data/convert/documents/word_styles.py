"""What Word's styles and numberings make of a paragraph. The names are those of ECMA-376, which defines the format."""

import re
from collections import defaultdict
from string import ascii_lowercase
from typing import TypeAlias

from lxml import etree

Element: TypeAlias = etree._Element
ROMAN = {"m": 1000, "cm": 900, "d": 500, "cd": 400, "c": 100, "xc": 90, "l": 50, "xl": 40, "x": 10, "ix": 9, "v": 5}
ROMAN |= {"iv": 4, "i": 1}


def child(element: Element | None, path: str) -> Element | None:
    """In any namespace, since Word's strict format has other ones."""
    return None if element is None else element.find("/".join(f"{{*}}{name}" for name in path.split("/")))


def attribute(element: Element, name: str) -> str | None:
    value: str | None = element.get(etree.QName(element, name).text)
    return value


def value_of(element: Element | None, path: str) -> str | None:
    """None if there is no such setting. A switch with no value is on."""
    found = child(element, path)
    if found is None:
        return None
    value = attribute(found, "val")
    return "1" if value is None else value


def added(parent: Element, name: str, in_namespace_of: Element | None = None) -> Element:
    return etree.SubElement(parent, etree.QName(parent if in_namespace_of is None else in_namespace_of, name).text)


class Styles:
    def __init__(self, root: Element) -> None:
        self.by_id = {attribute(style, "styleId"): style for style in root.iter("{*}style")}

    def lineage(self, style_id: str | None) -> list[Element]:
        """A style, and those that it is based on."""
        found: list[Element] = []
        while style_id and (style := self.by_id.get(style_id)) is not None and style not in found:
            found.append(style)
            style_id = value_of(style, "basedOn")
        return found

    def setting(self, paragraph: Element, path: str) -> str | None:
        return _first_value([paragraph, *self.lineage(value_of(paragraph, "pPr/pStyle"))], path)

    def name_of(self, paragraph: Element) -> str:
        style_id = value_of(paragraph, "pPr/pStyle") or ""
        return (value_of(self.by_id.get(style_id), "name") or style_id).lower()

    def is_on(self, run: Element, effect: str) -> bool:
        owners = [run, *self.lineage(value_of(run, "rPr/rStyle"))]
        owners += self.lineage(value_of(next(run.iterancestors("{*}p"), None), "pPr/pStyle"))
        return _first_value(owners, f"rPr/{effect}") in ("1", "true", "on")

    def heading_level(self, paragraph: Element) -> int:
        """0 for the body's text."""
        name, outline = self.name_of(paragraph), self.setting(paragraph, "pPr/outlineLvl")
        if found := re.fullmatch(r"heading ?([1-9])", name):
            return min(int(found[1]), 6)
        if outline and int(outline) < 9:
            return min(int(outline) + 1, 6)
        return 1 if name == "title" else 0


def _first_value(owners: list[Element], path: str) -> str | None:
    return next((value for owner in owners if (value := value_of(owner, path)) is not None), None)


class Numbering:
    """Counts the items of each list, which goes on after a paragraph in between unless it is told to start again."""

    def __init__(self, root: Element, styles: Styles) -> None:
        self.styles = styles
        self.lists = {attribute(each, "numId"): each for each in root.iter("{*}num")}
        self.designs = {attribute(each, "abstractNumId"): each for each in root.iter("{*}abstractNum")}
        # The lists of one design share their counts, of which there is one for each depth.
        self.counts = defaultdict[Element, dict[int, int]](dict)
        self.begun = set[tuple[Element, int]]()

    def next_label(self, paragraph: Element) -> tuple[str, int]:
        """Such as `2.1`, `(b)`, `第三条` or `-`, with its depth. It is empty for a paragraph that is in no list."""
        own_list = self.lists.get(self.styles.setting(paragraph, "pPr/numPr/numId") or "")
        if own_list is None or (design := self._design_of(own_list)) is None:
            return "", 0
        # The list's own levels come last, and so replace those of its design.
        levels = {
            int(attribute(each, "ilvl") or 0): each for owner in (design, own_list) for each in owner.iter("{*}lvl")
        }
        depth = int(self.styles.setting(paragraph, "pPr/numPr/ilvl") or 0)
        if depth not in levels:
            return "", 0
        counts = self._count(own_list, design, levels, depth)
        if value_of(levels[depth], "numFmt") == "bullet":
            return "-", depth

        def number(found: re.Match[str]) -> str:
            level = levels.get(at := int(found[1]) - 1)
            form = "decimal" if value_of(levels[depth], "isLgl") == "1" else value_of(level, "numFmt")
            return spelled(counts.get(at, int(value_of(level, "start") or 1)), form or "decimal")

        pattern = value_of(levels[depth], "lvlText")
        return re.sub(r"%(\d)", number, f"%{depth + 1}." if pattern is None else pattern).strip(), depth

    def _design_of(self, own_list: Element) -> Element | None:
        design = self.designs.get(value_of(own_list, "abstractNumId"))
        if link := value_of(design, "numStyleLink"):
            return next((each for each in self.designs.values() if value_of(each, "styleLink") == link), None)
        return design

    def _count(self, own_list: Element, design: Element, levels: dict[int, Element], depth: int) -> dict[int, int]:
        counts = {at: count for at, count in self.counts[design].items() if at <= depth}
        counts[depth] = counts[depth] + 1 if depth in counts else int(value_of(levels[depth], "start") or 1)
        for override in own_list.iter("{*}lvlOverride"):
            start = value_of(override, "startOverride")
            if start and attribute(override, "ilvl") == str(depth) and (own_list, depth) not in self.begun:
                counts[depth] = int(start)
        self.begun.add((own_list, depth))
        self.counts[design] = counts
        return counts


def spelled(number: int, form: str) -> str:
    if form == "none":
        return ""
    if not 0 < number < 4000:
        return str(number)
    if form.endswith("Letter"):  # After z comes aa, and then bb.
        letters = ascii_lowercase[(number - 1) % 26] * ((number + 25) // 26)
        return letters.upper() if form.startswith("upper") else letters
    if form.endswith("Roman"):
        letters = ""
        for letter, worth in ROMAN.items():
            times, number = divmod(number, worth)
            letters += letter * times
        return letters.upper() if form.startswith("upper") else letters
    if form.startswith(("chinese", "japanese", "taiwanese", "ideographDigital")):
        import cn2an  # It takes half a second to load.

        return str(cn2an.an2cn(number, "up" if "Legal" in form else "low"))
    if form == "ideographTraditional" and number <= 10:
        return "甲乙丙丁戊己庚辛壬癸"[number - 1]
    if form.startswith("decimalEnclosedCircle") and number <= 20:
        return chr(ord("①") + number - 1)
    return f"{number:02}" if form == "decimalZero" else str(number)
