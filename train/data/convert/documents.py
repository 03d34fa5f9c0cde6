"""PDF, Word, EPUB, HTML, RTF and mail as text, through `kreuzberg`."""

import email
import email.policy
import mailbox
import re
from collections.abc import Iterator
from contextlib import closing
from importlib.util import find_spec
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
# What a letter becomes whose font or encoding does not say which one it is.
UNKNOWN_LETTER = re.compile(r"[\ufffd\ue000-\uf8ff\x00-\x08\x0e-\x1f]")


def has_library() -> bool:
    return find_spec("kreuzberg") is not None


def document_rows(path: Path, name: str, suffix: str, options: DataOptions, notes: Notes) -> Rows:
    """A file is one document, as is each mail of a mailbox, unless `--text_unit` says otherwise."""
    unit, is_empty = "file" if options.text_unit == "auto" else options.text_unit, True
    for text in _texts(path, name, suffix, options.encoding, notes):
        if len(UNKNOWN_LETTER.findall(text)) > len(text) / 20:
            raise MindlingError(f"{name} is garbled, since it does not say what its letters are. Save it as text.")
        is_empty &= not text
        yield from text_rows(text.splitlines(keepends=True), unit, options.text_key)
    if is_empty:
        raise MindlingError(f"{name} is a document with no text in it, or with only pictures of text.")


def _texts(path: Path, name: str, suffix: str, encoding: str | None, notes: Notes) -> Iterator[str]:
    if suffix == ".mbox":
        with closing(mailbox.mbox(path)) as box:
            yield from (_mail(box.get_bytes(key), name) for key in box.iterkeys())
    elif path.stat().st_size > MOST_BYTES:
        raise MindlingError(f"{name} is a document of over {MOST_BYTES >> 20} MiB, which is the limit. Split it.")
    elif suffix == ".eml":
        yield _mail(path.read_bytes(), name)
    elif suffix == ".pdf":
        yield _pdf(path.read_bytes(), name, notes)
    elif KINDS[suffix][0] == "HTML":  # The library would replace what is not UTF-8, without a word.
        yield _words("".join(TextFile.of(path, name, encoding).lines()).encode(), name, suffix)
    else:
        yield _words(path.read_bytes(), name, suffix)


def _pdf(content: bytes, name: str, notes: Notes) -> str:
    result = _extract(content, name, ".pdf")
    pages = [page["content"].strip() for page in result.pages or ()]
    if 2 * (blank := pages.count("")) > len(pages):
        raise MindlingError(
            f"{name} is a scan, with no text on {blank:,} of its {counted(len(pages), 'page')}. Run it through "
            "a program for text recognition (OCR) first."
        )
    if blank:
        notes.remark(f"{Path(name).name} has no text on {blank:,} of its {len(pages):,} pages")
    # Some PDFs have a tab, a return and two kinds of space between any two words.
    return _tidy(result.content.replace("\t\r \xa0", " "))


def _mail(content: bytes, name: str) -> str:
    """Its subject and its body. Python reads it, since the library garbles mail in Chinese encodings."""
    message, text = email.message_from_bytes(content, policy=email.policy.default), ""
    if (body := message.get_body(("plain", "html"))) is not None:
        charset = body.get_content_charset("utf-8")
        try:
            # Mail that says GB2312 mostly uses more, all of which GB18030 has.
            text = str(body.get_payload(decode=True), "gb18030" if charset.startswith("gb") else charset)  # type: ignore[arg-type]
        except (UnicodeError, LookupError):
            raise MindlingError(f"{name} is mail that is not in {charset}, as it says. Save it as text.") from None
        text = _words(text.encode(), name, ".html") if body.get_content_subtype() == "html" else text
    return _tidy(f"{message.get('Subject', '')}\n\n{text}")


def _words(content: bytes, name: str, suffix: str) -> str:
    text = IMAGE.sub("", _extract(content, name, suffix).content)
    if KINDS[suffix][0] in ("HTML", "EPUB"):
        text = re.sub(r"\*\*(\S[^*\n]*)\*\*", r"\1", LINK.sub(r"\1", text))
    if suffix == ".msg":
        envelope, gap, body = text.partition("\n\n")
        text = ENVELOPE.sub("", envelope + gap) + body
    return _tidy(text)


def _extract(content: bytes, name: str, suffix: str) -> Any:
    kind, mime_type = KINDS[suffix]
    if not has_library():
        raise MindlingError(
            f'{name} is a document ({kind}), which needs the `documents` extra. Run `pip install "kreuzberg>=4.10,<5"`.'
        )
    import kreuzberg

    config = kreuzberg.ExtractionConfig(  # type: ignore[call-arg]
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


def _tidy(text: str) -> str:
    return re.sub(r"\n{3,}", "\n\n", "\n".join(line.rstrip() for line in text.splitlines())).strip()
