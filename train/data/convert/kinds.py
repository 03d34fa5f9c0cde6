"""What kind of file this is, by its name and by its first bytes."""

import re
import zipfile
from contextlib import suppress
from pathlib import Path, PurePath

from mindling.errors import MindlingError
from mindling.train.data.convert.text import read_head

PACKED_SUFFIXES = {".gz", ".zst", ".bz2", ".xz"}
ROW_SUFFIXES = {".jsonl", ".ndjson", ".json", ".parquet", ".arrow", ".csv", ".tsv", ".xlsx"}
MARKDOWN_SUFFIXES = {".md", ".markdown", ".mdx"}
MARKUP_SUFFIXES = MARKDOWN_SUFFIXES | {".rst", ".adoc", ".org", ".tex"}
SUBTITLE_SUFFIXES = {".srt", ".vtt", ".ass", ".ssa"}
TEXT_SUFFIXES = {".txt", ".text", ""}
DOCUMENT_SUFFIXES = {".pdf", ".docx", ".pptx", ".epub", ".rtf", ".eml", ".msg", ".mbox"}
DOCUMENT_SUFFIXES |= {".html", ".htm", ".xhtml"}
# Documents that are refused, since the libraries for them lose facts without a word.
UNREAD_DOCUMENTS = {".doc": "a Word file of the old kind", ".odt": "an OpenDocument text"}
DATA_SUFFIXES = ROW_SUFFIXES | MARKUP_SUFFIXES | SUBTITLE_SUFFIXES | TEXT_SUFFIXES | DOCUMENT_SUFFIXES
DATA_SUFFIXES |= UNREAD_DOCUMENTS.keys()

COMPRESSIONS = {
    rb"\x1f\x8b": "gzip",
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": "zstd",
    rb"BZh\d1AY&SY": "bz2",
    rb"\xfd7zXZ\x00": "xz",
}
SIGNATURES = {
    rb"PAR1[\x00-\x1f]": ".parquet",
    rb"ARROW1\x00\x00|(?s:\xff{4}..\x00\x00)": ".arrow",
    rb"%PDF-": ".pdf",
    rb"\{\\rtf": ".rtf",
    rb"(?is)(\xef\xbb\xbf)?(\s|<\?xml[^>]*>|<!--.*?-->)*+<(!doctype html|html)": ".html",
}
# These are zip archives, each known by one of its members.
MEMBERS = {
    "xl/workbook.xml": ".xlsx",
    "word/document.xml": ".docx",
    "word/document2.xml": ".docx",  # As Word on the web calls it.
    "ppt/presentation.xml": ".pptx",
    "META-INF/container.xml": ".epub",
}
OLD_OFFICE = rb"\xd0\xcf\x11\xe0"
NOT_DATA = {
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull` in its repository",
    rb"PK\x03\x04": "a zip archive, or an Office file that is damaged or of another kind. Unpack it, or save it again",
    OLD_OFFICE: "an Office file that has a password, or is of an old kind. Save it as xlsx or docx, with no password",
    rb"(?s).{257}ustar": "a tar archive. Unpack it and pass the folder",
}


def suffix_of(name: str | PurePath) -> str:
    """In lower case, and inside any compression. The number in `chapter.12` is no suffix."""
    path = PurePath(name)
    while path.suffix.lower() in PACKED_SUFFIXES:
        path = path.with_suffix("")
    return "" if path.suffix[1:].isdigit() else path.suffix.lower()


def compression_of(path: Path) -> str | None:
    return _first_match(COMPRESSIONS, read_head(path))


def kind_of(path: Path, name: str) -> str | None:
    """The usual suffix of a binary table or a document, whatever this one is called. None for text."""
    head, suffix = read_head(path), suffix_of(name)
    if kind := _first_match(SIGNATURES, head):
        if kind == ".html" and suffix in ROW_SUFFIXES | {".pdf"}:
            raise MindlingError(f"{name} is a web page. If it is a download, fetch the raw file instead.")
        return kind
    if head.startswith(b"PK"):
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            if members := MEMBERS.keys() & archive.namelist():
                return MEMBERS[min(members)]
    if suffix == ".msg" and re.match(OLD_OFFICE, head):
        return suffix
    if suffix in UNREAD_DOCUMENTS and re.match(rb"PK\x03\x04|" + OLD_OFFICE, head):
        raise MindlingError(
            f"{name} is {UNREAD_DOCUMENTS[suffix]}, whose tables and numbers would come out wrong. Save it as .docx, "
            f"as `soffice --convert-to docx *{suffix}` does with a whole folder."
        )
    if what := _first_match(NOT_DATA, head):
        raise MindlingError(f"{name} is {what}.")
    return suffix if suffix in DOCUMENT_SUFFIXES - {".msg"} else None  # That one may be plain text.


def _first_match(patterns: dict[bytes, str], head: bytes) -> str | None:
    return next((found for pattern, found in patterns.items() if re.match(pattern, head)), None)
