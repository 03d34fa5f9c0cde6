"""PDF, Word, EPUB, HTML, RTF and mail give their words and nothing else, or are refused by name."""

import io
import sys
import zipfile
from email.message import EmailMessage

import pytest

ENGLISH, CHINESE = "The ferry leaves at nine.", "渡船九点开，自行车免费。"
BOTH = f"{ENGLISH}\n\n{CHINESE}"
PAGE = f"<html><head><style>p{{margin:0}}</style></head><body><p>{ENGLISH}</p><p>{CHINESE}</p></body></html>"
SPACES = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'
SPACES += ' xmlns:m="http://schemas.openxmlformats.org/officeDocument/2006/math"'


def zipped(members):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return content.getvalue()


def word_of(body, **parts):
    document = f"<w:document {SPACES}><w:body>{body}</w:body></w:document>"
    return zipped({f"word/{name}.xml": text for name, text in {"document": document, **parts}.items()})


def word(*paragraphs):
    return word_of("".join(f"<w:p><w:r><w:t>{text}</w:t></w:r></w:p>" for text in paragraphs))


def epub(**more):
    container = '<container><rootfiles><rootfile full-path="a.opf"/></rootfiles></container>'
    manifest = '<manifest><item id="a" href="a.xhtml" media-type="application/xhtml+xml"/></manifest>'
    package = f'<package>{manifest}<spine><itemref idref="a"/></spine></package>'
    return zipped({"META-INF/container.xml": container, "a.opf": package, "a.xhtml": PAGE, **more})


def pdf(*pages, trailer=""):
    """An empty text gives a page with none, as a scan has."""
    return drawn_pdf(*(f"BT /F 12 Tf 72 400 Td ({text}) Tj ET" for text in pages), trailer=trailer)


def drawn_pdf(*pages, trailer=""):
    kids = " ".join(f"{3 + 2 * number} 0 R" for number in range(len(pages)))
    objects = ["<</Type/Catalog/Pages 2 0 R>>", f"<</Type/Pages/Kids[{kids}]/Count {len(pages)}>>"]
    for drawn in pages:
        font = "<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>"
        contents = f"/Contents {len(objects) + 2} 0 R/Resources<</Font{font}>>"
        objects.append(f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 612 792]{contents}>>")
        objects.append(f"<</Length {len(drawn)}>>stream\n{drawn}\nendstream")
    body = "".join(f"{number} 0 obj\n{each}\nendobj\n" for number, each in enumerate(objects, start=1))
    return f"%PDF-1.4\n{body}trailer<</Root 1 0 R{trailer}>>\n%%EOF".encode()


def mail():
    message = EmailMessage()
    message["Subject"], message["From"], message["To"] = ENGLISH, "a@example.org", "b@example.org"
    message.set_content(CHINESE, charset="gb18030", cte="base64")
    return message.as_bytes()


LOCK = f"/ID[<00><00>]/Encrypt<</Filter/Standard/V 1/R 2/P -4/O<{'11' * 32}>/U<{'22' * 32}>>>"
READ = {
    "a.pdf": (pdf(ENGLISH), [ENGLISH]),
    "really a pdf.txt": (pdf(ENGLISH, ""), [ENGLISH]),
    "a.docx": (word(ENGLISH, CHINESE), [BOTH]),
    "a.epub": (epub(), [BOTH]),
    "a.html": (f"<!-- saved from the web -->\n{PAGE}".encode(), [BOTH]),
    "links.htm": (b'<p><img src="a.png">At <a href="/b_(c)"><b>nine</b></a> &amp; ten.</p>', ["At nine & ten."]),
    "a.rtf": (rb"{\rtf1\ansi\ansicpg1252{\fonttbl\f0 Helvetica;}\f0 The caf\'e9 opens.}", ["The café opens."]),
    "chinese.rtf": (rb"{\rtf1\ansi\ansicpg936 \'b6\'c9\'b4\'ac}", ["渡船"]),
    "a.eml": (mail(), [BOTH]),
    "a.mbox": ((b"From a@example.org Fri May  3 09:00:00 2024\n" + mail() + b"\n") * 2, [BOTH, BOTH]),
}
REFUSED = {
    "scan.pdf": (pdf("", "", "Scanned by us"), "a scan, with no text on 2 of its 3 pages"),
    "locked.pdf": (pdf(ENGLISH, trailer=LOCK), "locked with a password"),
    "locked.docx": (b"\xd0\xcf\x11\xe0" + bytes(99), "has a password"),
    "cut.pdf": (pdf(ENGLISH)[:30], "damaged"),
    "pictures.docx": (word(), "no text"),
    "old.doc": (b"\xd0\xcf\x11\xe0" + bytes(99), "Save it as .docx"),
    "a.odt": (zipped({"content.xml": ""}), "Save it as .docx"),
    "sold.epub": (epub(**{"META-INF/encryption.xml": '<a><CipherReference URI="a.xhtml"/></a>'}), "DRM"),
    "broken.docx": (word_of("<w:p>"), "damaged"),
    "gbk.html": (PAGE.encode("gb18030"), "--encoding"),
}


@pytest.mark.parametrize("name", READ)
def test_a_document_gives_its_words(inspector, tmp_path, name):
    (tmp_path / name).write_bytes(READ[name][0])
    assert inspector.documents(tmp_path / name) == READ[name][1]


@pytest.mark.parametrize("name", REFUSED)
def test_a_document_without_words_is_refused_by_name(inspector, tmp_path, name):
    (tmp_path / name).write_bytes(REFUSED[name][0])
    said = inspector.refusal(tmp_path / name)
    assert f"{name} is " in said and REFUSED[name][1] in said


def test_the_limit_of_size(inspector, tmp_path, monkeypatch):
    monkeypatch.setattr("mindling.train.data.convert.documents.main.MOST_BYTES", 99)
    (tmp_path / "a.pdf").write_bytes(pdf(ENGLISH))
    assert "which is the limit" in inspector.refusal(tmp_path / "a.pdf")


def test_the_limit_of_unpacked_size(inspector, tmp_path, monkeypatch):
    monkeypatch.setattr("mindling.train.data.convert.documents.main.MOST_UNPACKED_BYTES", 99)
    (tmp_path / "a.docx").write_bytes(word(ENGLISH))
    assert "unpacks to over" in inspector.refusal(tmp_path / "a.docx")


@pytest.mark.parametrize("count", [1, 60])
def test_a_folder_of_documents_never_trains_on_one_stray_note(inspector, tmp_path, monkeypatch, count):
    texts = [f"Page {number}." for number in range(count)]
    for text in texts:
        (tmp_path / f"{text}docx").write_bytes(word(text))
    (tmp_path / "todo.txt").write_text("buy stamps")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "mammoth", None)
        assert "pip install" in inspector.refusal(tmp_path)
    assert sorted(inspector.documents(tmp_path)) == sorted([*texts, "buy stamps"])
