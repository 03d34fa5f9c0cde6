"""A book: the pages of HTML in its archive, in the order of its spine."""

import posixpath
import zipfile
from pathlib import Path
from urllib.parse import unquote

from bs4.dammit import EncodingDetector
from lxml import etree

from mindling.errors import MindlingError
from mindling.train.data.convert.documents.markup import markdown_of, parsed

ENCRYPTION = "META-INF/encryption.xml"


def read_epub(path: Path, name: str) -> str:
    with zipfile.ZipFile(path) as archive:
        pages = _pages(archive)
        # Many free books encrypt only their fonts.
        listed = _elements(archive, ENCRYPTION, "CipherReference") if ENCRYPTION in archive.namelist() else []
        if any(unquote(each.get("URI", "")) in pages for each in listed):
            raise MindlingError(f"{name} is locked with DRM. Use a copy without it.")
        return "\n\n".join(markdown_of(parsed(_decoded(archive.read(page)), is_xml=True)) for page in pages)


def _pages(archive: zipfile.ZipFile) -> list[str]:
    package = _elements(archive, "META-INF/container.xml", "rootfile")[0].get("full-path", "")
    items = {item.get("id"): item for item in _elements(archive, package, "item")}
    spine = [items[each.get("idref")] for each in _elements(archive, package, "itemref") if each.get("idref") in items]
    names = [unquote(item.get("href", "")) for item in spine if "html" in item.get("media-type", "html")]
    return [posixpath.normpath(posixpath.join(posixpath.dirname(package), name)) for name in names]


def _elements(archive: zipfile.ZipFile, member: str, tag: str) -> list[etree._Element]:
    return list(etree.fromstring(archive.read(member)).iter(f"{{*}}{tag}"))


def _decoded(page: bytes) -> str:
    page, marked = EncodingDetector.strip_byte_order_mark(page)
    return page.decode(marked or EncodingDetector.find_declared_encoding(page) or "utf-8")
