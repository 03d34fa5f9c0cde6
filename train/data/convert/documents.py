"""PDF, Word, EPUB, HTML, RTF and mail as text, through `kreuzberg`."""

import mailbox
import re
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from mindling.errors import MindlingError
from mindling.text import counted
from mindling.train.data.convert.output import Notes, Rows
from mindling.train.data.convert.prose import text_rows
from mindling.train.data.convert.text import TextFile
from mindling.train.options.data import DataOptions

MOST_BYTES, MOST_SECONDS = 200 << 20, 120
OFFICE = "application/vnd.openxmlformats-officedocument"
# For each suffix, the kind's name and its MIME type.
KINDS = {
    ".pdf": ("PDF", "application/pdf"),
    ".docx": ("Word", f"{OFFICE}.wordprocessingml.document"),
    ".doc": ("Word", "application/msword"),
    ".odt": ("OpenDocument", "application/vnd.oasis.opendocument.text"),
    ".pptx": ("PowerPoint", f"{OFFICE}.presentationml.presentation"),
    ".epub": ("EPUB", "application/epub+zip"),
    ".rtf": ("RTF", "application/rtf"),
    ".msg": ("mail", "application/vnd.ms-outlook"),
    **dict.fromkeys([".eml", ".mbox"], ("mail", "message/rfc822")),
    **dict.fromkeys([".html", ".htm", ".xhtml"], ("HTML", "text/html")),
}
# What the library leaves in its plain text: images, the addresses of links, and a mail's envelope.
ADDRESS = r"\((?:[^()\n]|\([^()\n]*\))*\)"
IMAGE = re.compile(rf"!\[[^\]]*\]{ADDRESS}|\[Image: [^\]]*\]| ?HYPERLINK (?:\\l )?\"[^\"]*\" ?")
LINK = re.compile(rf"\[((?:[^\[\]]|\[[^\[\]]*\])*)\]{ADDRESS}")
ENVELOPE = re.compile(r"(?m)^(?:(?:From|To|CC|BCC|Date|Attachments): .*\n|Subject: )")


def document_rows(path: Path, name: str, suffix: str, options: DataOptions, notes: Notes) -> Rows:
    """A file is one document, as is each mail of a mailbox, unless `--text_unit` says otherwise."""
    unit = "file" if options.text_unit == "auto" else options.text_unit
    for content in _contents(path, name, suffix, options.encoding):
        result = _extract(content, name, suffix)
        text = _without_markup(result.content, KINDS[suffix][0])
        pages = (result.pages or []) if suffix == ".pdf" else []
        blank = sum(not page["content"].strip() for page in pages)
        if 2 * blank > len(pages) or (suffix == ".pdf" and not text):
            raise MindlingError(
                f"{name} is a scan, with no text on {blank:,} of its {counted(len(pages), 'page')}. Run it through "
                "a program for text recognition (OCR) first."
            )
        if not text and suffix != ".mbox":
            raise MindlingError(f"{name} is a document with no text in it, or with only pictures of text.")
        if blank:
            notes.remark(f"{Path(name).name} has no text on {blank:,} of its {len(pages):,} pages")
        yield from text_rows(text.splitlines(keepends=True), unit, options.text_key)


def _contents(path: Path, name: str, suffix: str, encoding: str | None) -> Iterator[bytes]:
    if suffix == ".mbox":
        with closing(mailbox.mbox(path)) as box:
            yield from map(box.get_bytes, box.iterkeys())
    elif path.stat().st_size > MOST_BYTES:
        raise MindlingError(f"{name} is a document of over {MOST_BYTES >> 20} MiB, which is the limit. Split it.")
    elif KINDS[suffix][0] == "HTML":  # The library would replace what is not UTF-8, without a word.
        yield "".join(TextFile.of(path, name, encoding).lines()).encode()
    else:
        yield path.read_bytes()


def _extract(content: bytes, name: str, suffix: str) -> Any:
    kind, mime_type = KINDS[suffix]
    try:
        import kreuzberg
    except ImportError:
        raise MindlingError(
            f'{name} is a document ({kind}), which needs the `documents` extra. Run `pip install "kreuzberg>=4.10,<5"`.'
        ) from None
    config = kreuzberg.ExtractionConfig(
        use_cache=False,
        disable_ocr=True,
        extraction_timeout_secs=MOST_SECONDS,
        pages=kreuzberg.PageConfig(extract_pages=suffix == ".pdf"),
    )
    try:
        return kreuzberg.extract_bytes_sync(content, mime_type, config=config)
    except Exception as error:  # Some come straight from its native code, and share no base class.
        if re.search("(?i)password|encrypt", str(error)):
            raise MindlingError(f"{name} is locked with a password. Save a copy without one.") from None
        raise MindlingError(
            f"{name} is damaged, or took over {MOST_SECONDS} seconds to read as {kind} ({error}). Save it again."
        ) from None


def _without_markup(text: str, kind: str) -> str:
    # Some PDFs have a tab, a return and two kinds of space between any two words.
    text = re.sub(r"\t\r \xa0", " ", text).replace("\r\n", "\n").replace("\r", "\n")
    text = IMAGE.sub("", text)
    if kind in ("HTML", "EPUB", "mail"):
        text = re.sub(r"\*\*(\S[^*\n]*)\*\*", r"\1", LINK.sub(r"\1", text))
    if kind == "mail":
        envelope, gap, body = text.partition("\n\n")
        text = ENVELOPE.sub("", envelope + gap) + body
    return re.sub(r"\n{3,}", "\n\n", re.sub(r"(?<![ \t])[ \t]+\n", "\n", text)).strip()
