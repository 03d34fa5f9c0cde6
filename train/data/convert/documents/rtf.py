"""RTF that is plain prose, through `striprtf`."""

import re
from pathlib import Path

from striprtf.striprtf import rtf_to_text

from mindling.errors import MindlingError

# What the library drops or runs together, each with the control words that begin it.
NOT_READ = {
    "a table": r"\\cell",
    "notes": r"\{(?:\\\*)?\\footnote",
    "a text box": r"\{\\shp",
    "formulas": r"\{\\mmath",
    "raised or lowered text": r"\\(?:super|sub|up[1-9]|dn[1-9])",
    "hidden or struck text": r"\\(?:v|strike|striked|deleted)(?!0)",
}
# A character that no text has.
FLAG = "\U000f0000"


def read_rtf(path: Path, name: str) -> str:
    source = path.read_bytes().decode("latin-1")
    source = source.replace("HYPERLINK", "")  # Or the library adds each link's address.
    source = re.sub(r"\{\\pntext\b", "{", source)  # Or it drops the numbers of a list.
    # The same words also stand in the table of styles. A flag beside one comes out only if it is in the text itself.
    for what, pattern in NOT_READ.items():
        if what != "a text box" or "\\shptxt" in source:
            source = re.sub(rf"(?<!\\){pattern}(?![a-zA-Z])", rf"{{}}{FLAG}{what}{FLAG}\g<0>", source)
    text: str = rtf_to_text(source)
    if found := re.search(f"{FLAG}(.*?){FLAG}", text):
        raise MindlingError(f"{name} is RTF with {found[1]}, which would come out wrong. Save it as .docx.")
    # RTF spells an emoji as two halves.
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return re.sub(r"\r?\n ?", "\n\n", text).replace("\t", " ")
