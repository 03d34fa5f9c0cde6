"""Word's formulas on one line, as people type them. Their letters alone would turn a half into 12."""

from lxml import etree

from mindling.train.data.convert.documents.letters import lowered, raised
from mindling.train.data.convert.documents.word_styles import Element, child, value_of


def formula_text(element: Element | None) -> str:
    if element is None:
        return ""

    def part(name: str) -> str:
        return formula_text(child(element, name))

    def sign(path: str, usual: str) -> str:
        return usual if (given := value_of(element, path)) is None else given

    def each(name: str) -> list[str]:
        return [formula_text(inner) for inner in element.findall(f"{{*}}{name}")]

    match etree.QName(element).localname:
        case "t":
            return element.text or ""
        case "del":
            return ""
        case "f":
            return f"{_grouped(part('num'))}/{_grouped(part('den'))}"
        case "sSup" | "sSub" | "sSubSup":
            return part("e") + lowered(part("sub")) + raised(part("sup"))
        case "limLow":
            return part("e") + lowered(part("lim"))
        case "rad":
            return f"{raised(part('deg'))}√{_grouped(part('e'))}"
        case "nary":  # A sum, a product or an integral.
            return f"{sign('naryPr/chr', '∫')}{lowered(part('sub'))}{raised(part('sup'))} {part('e')}"
        case "func":
            return f" {part('fName')} {part('e')}"
        case "d":  # Brackets.
            return sign("dPr/begChr", "(") + sign("dPr/sepChr", "|").join(each("e")) + sign("dPr/endChr", ")")
        case "m":  # A matrix.
            return "; ".join(each("mr"))
        case "mr" | "eqArr":
            return ", ".join(each("e"))
    return "".join(map(formula_text, element.iterchildren("*")))


def _grouped(text: str) -> str:
    return text if len(text) == 1 or text.isdecimal() else f"({text})"
