"""Handing a document to its reader, and refusing one whose facts would not come through."""

import re
import zipfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from mindling.errors import MindlingError
from mindling.train.data.convert.documents.letters import UNKNOWN_LETTER, with_plain_letters
from mindling.train.data.convert.exchanges import find_exchanges
from mindling.train.data.convert.output import Notes, Rows, as_row
from mindling.train.data.convert.prose import text_rows
from mindling.train.data.convert.text import TextFile
from mindling.train.options.data import DataOptions

MOST_BYTES = 200 << 20
# The text inside a zip archive is parsed whole, which takes many times its size in memory.
MOST_UNPACKED_BYTES = 64 << 20
KINDS = {
    ".pdf": "PDF",
    ".docx": "Word",
    ".pptx": "PowerPoint",
    ".epub": "EPUB",
    ".rtf": "RTF",
    **dict.fromkeys([".eml", ".mbox", ".msg"], "mail"),
    **dict.fromkeys([".html", ".htm", ".xhtml"], "HTML"),
}
# The modules of the `documents` extra.
LIBRARIES = ("bs4", "lxml", "mammoth", "markdownify", "oxmsg", "pptx", "pypdfium2", "striprtf")


def has_libraries() -> bool:
    return all(map(find_spec, LIBRARIES))


def document_rows(
    path: Path, name: str, suffix: str, options: DataOptions, notes: Notes, wants_chats: bool | None
) -> Rows:
    """A file is one document, as is each mail of a mailbox, unless it is an FAQ or `--text_unit` says otherwise.

    `wants_chats` is None for a command that takes either chats or text. It gets chats only if that loses no sentence.
    """
    unit = "file" if options.text_unit == "auto" else options.text_unit
    may_be_faq = wants_chats is not False and options.text_unit == "auto" and KINDS[suffix] != "mail"
    for text in texts_of(path, name, suffix, options.encoding, notes):
        faq = find_exchanges(text, options.parsed_columns()) if may_be_faq else None
        if faq and (faq.is_most_of_the_text if wants_chats else faq.is_all_of_the_text):
            notes.remark("it is read as questions and answers")
            if not faq.is_all_of_the_text:
                notes.remark("the text between them is not used; `mindling synthesize` writes chats from that too")
            for exchange in faq.exchanges:
                yield as_row({"question": exchange.question, "answer": exchange.answer}), exchange.line
        else:
            yield from text_rows(text.splitlines(keepends=True), unit, options.text_key)


def texts_of(path: Path, name: str, suffix: str, encoding: str | None, notes: Notes) -> Iterator[str]:
    if not has_libraries():
        raise MindlingError(
            f"{name} is a document ({KINDS[suffix]}), which needs the `documents` extra. "
            'Run `pip install ".[documents]"` in Mindling\'s folder.'
        )
    is_empty = True
    try:
        _refuse_large(path, name, suffix)
        for text in _read(path, name, suffix, encoding, notes):
            if len(UNKNOWN_LETTER.findall(text)) > len(text) / 20:
                raise MindlingError(
                    f"{name} is garbled when read, because the file does not record which characters it shows. Save "
                    "it as text."
                )
            if text := _tidy(with_plain_letters(text)):
                is_empty = False
                yield text
    except (MindlingError, PermissionError):
        raise
    except Exception as error:  # The libraries' errors share no base class.
        cause = str(error)[:200] or type(error).__name__
        raise MindlingError(f"{name} is damaged, or is not {KINDS[suffix]} ({cause}). Save it again.") from None
    if is_empty:
        raise MindlingError(f"{name} is a document with no text in it, or with only pictures of text.")


def _read(path: Path, name: str, suffix: str, encoding: str | None, notes: Notes) -> Iterator[str]:
    # These import the extra's libraries, which a user with no documents need not have.
    from mindling.train.data.convert.documents import epub, mail, markup, pdf, rtf, slides, word

    match suffix:
        case ".pdf":
            yield pdf.read_pdf(path, name, notes)
        case ".docx":
            yield word.read_word(path, name, notes)
        case ".pptx":
            yield slides.read_slides(path, notes)
        case ".epub":
            yield epub.read_epub(path, name)
        case ".rtf":
            yield rtf.read_rtf(path, name)
        case ".eml":
            yield mail.read_mail(path.read_bytes(), name)
        case ".msg":
            yield mail.read_outlook_mail(path)
        case ".mbox":
            yield from mail.read_mailbox(path, name)
        case _:
            yield markup.read_html("".join(TextFile.of(path, name, encoding).lines()))


def _refuse_large(path: Path, name: str, suffix: str) -> None:
    if suffix != ".mbox" and path.stat().st_size > MOST_BYTES:
        raise MindlingError(f"{name} is a document of over {MOST_BYTES >> 20} MiB, which is the limit. Split it.")
    if suffix in (".docx", ".pptx", ".epub"):
        with zipfile.ZipFile(path) as archive:
            texts = [each for each in archive.infolist() if each.filename.endswith(("ml", "htm", "rels"))]
        if sum(each.file_size for each in texts) > MOST_UNPACKED_BYTES:
            raise MindlingError(
                f"{name} is a document whose text unpacks to over {MOST_UNPACKED_BYTES >> 20} MiB, which is the "
                "limit. Split it."
            )


def _tidy(text: str) -> str:
    return re.sub(r"\n{3,}", "\n\n", "\n".join(line.rstrip() for line in text.splitlines())).strip()
