"""Whatever a reader of a document sees reaches the model as it was meant, and nothing else does."""

import io

import pytest
from pptx import Presentation
from pptx.util import Inches
from support import ROOT
from test_documents import SPACES, drawn_pdf, word_of

from mindling.errors import MindlingError
from mindling.train.data.convert.documents.main import texts_of
from mindling.train.data.convert.exchanges import find_exchanges
from mindling.train.data.convert.output import Notes
from mindling.train.options.columns import Columns

CASES = ROOT / "tests" / "cases"
FARES = "| Ticket | Adult | Child |\n| --- | --- | --- |\n| Single trip | 6 | 3 |"
FARES += "\n| Day pass |  | 5 |\n| Night boat | 9 |  |"
RIGHT = {
    "ampersand.docx": "R&D is in room 4. Bags of < 5 kg ride free, and those of > 20 kg cost extra.\n\n"
    'You can\'t sit on the "sun deck".',
    "no_break_hyphen.docx": "Delivery takes 3-5 days.",
    "tabs.docx": "Platform 2 15 minutes\n\nMonday closed\n\nRoom 4 120 coins",
    "text_box.docx": "The beach opens in May.\n\nLifeguards start at ten. They leave at six.\n\n"
    "Never swim near the pier.\n\nThe beach closes in October.",
    "footnote.docx": "A ticket costs 12 coins on weekdays.\n\nChildren pay half.\n\nNot in winter.",
    "superscript.docx": "The tank holds 10³ litres, and the hall has 40 m².",
    "hidden_and_struck.docx": "The fare is 6 coins.",
    "moved_text.docx": "The ferry leaves at nine.\n\nBikes go on the lower deck.",
    "table.docx": f"Fares for the ferry.\n\n{FARES}",
    "numbered.docx": "1. Pay at the kiosk.\n2. Board the boat.\n\nSeason tickets skip step 1.",
    "chinese_from_a_mac.rtf": "你好，世界。退款需要三个工作日。",
    "hyphens.pdf": "The harbour master keeps the timetable for all passengers, and it is a well-known fact that the "
    "boat takes 3-5 days in winter.",
    "right_to_left.pdf": "هذا بيت كبير",
    "radicals.pdf": "渡船一天开人班。工",
    "running_header.pdf": "The ferry leaves the north pier at nine.\nA ticket for an adult costs 12 coins, and "
    "children pay half. In winter the boat stays in the harbour for about 3 weeks, while it is being painted.",
    "markup.epub": "# One\n\nThe ferry was never late. It cost 12 coins.\n\n| Adult | 6 |\n| --- | --- |\n"
    "| Child | 3 |\n\n船が来た。\n\n# Two\n\nIt rained all day — and the café & bar shut.",
}


@pytest.fixture
def read(tmp_path):
    def read(suffix, content):
        (path := tmp_path / f"a{suffix}").write_bytes(content if isinstance(content, bytes) else content.encode())
        return "\n".join(texts_of(path, path.name, suffix, None, Notes()))

    return read


@pytest.mark.parametrize("case", RIGHT)
def test_the_facts_come_through(inspector, case):
    assert inspector.documents(CASES / case) == [RIGHT[case]]


@pytest.mark.parametrize("case", ["scan_with_stamp.pdf", "scan_with_page_numbers.pdf"])
def test_a_stamp_does_not_make_a_scan_text(inspector, case):
    assert "is a scan, with no text on 4 of its 4 pages" in inspector.refusal(CASES / case)


def run(text, style=""):
    return f"<w:r><w:rPr>{style}</w:rPr><w:t>{text}</w:t></w:r>"


def paragraph(content, style=""):
    return f"<w:p><w:pPr>{style}</w:pPr>{content if '<' in content else run(content)}</w:p>"


def item(text, list_id, depth=0):
    return paragraph(text, f'<w:numPr><w:ilvl w:val="{depth}"/><w:numId w:val="{list_id}"/></w:numPr>')


def level(depth, form, pattern):
    settings = f'<w:start w:val="1"/><w:numFmt w:val="{form}"/><w:lvlText w:val="{pattern}"/>'
    return f'<w:lvl w:ilvl="{depth}">{settings}</w:lvl>'


def table(*rows):
    return "<w:tbl>" + "".join(f"<w:tr>{row}</w:tr>" for row in rows) + "</w:tbl>"


def cell(text, style=""):
    return f"<w:tc><w:tcPr>{style}</w:tcPr>{paragraph(text)}</w:tc>"


STYLES = f"""<w:styles {SPACES}>
<w:style w:styleId="Secret"><w:rPr><w:vanish/></w:rPr></w:style>
<w:style w:styleId="Draft"><w:basedOn w:val="Secret"/></w:style>
<w:style w:styleId="2"><w:name w:val="条款"/>
<w:pPr><w:numPr><w:numId w:val="3"/></w:numPr><w:outlineLvl w:val="1"/></w:pPr>
</w:style></w:styles>"""
NUMBERING = f"""<w:numbering {SPACES}>
<w:abstractNum w:abstractNumId="0">{level(0, "decimal", "%1.")}{level(1, "lowerLetter", "%1%2)")}</w:abstractNum>
<w:abstractNum w:abstractNumId="1">{level(0, "chineseCounting", "第%1条")}</w:abstractNum>
<w:num w:numId="1"><w:abstractNumId w:val="0"/></w:num>
<w:num w:numId="2"><w:abstractNumId w:val="0"/>
<w:lvlOverride w:ilvl="0"><w:startOverride w:val="7"/></w:lvlOverride></w:num>
<w:num w:numId="3"><w:abstractNumId w:val="1"/></w:num></w:numbering>"""
HALF = "<m:f><m:num><m:r><m:t>1</m:t></m:r></m:num><m:den><m:r><m:t>2</m:t></m:r></m:den></m:f>"
RUBY = f"<w:r><w:ruby><w:rt>{run('chuán')}</w:rt><w:rubyBase>{run('船')}</w:rubyBase></w:ruby></w:r>"
WORD = [
    (
        item("Pay.", 1) + item("Cash.", 1, 1) + paragraph("Wait.") + item("Board.", 1) + item("Sit.", 2),
        "1. Pay.\n   1a) Cash.\n\nWait.\n\n2. Board.\n7. Sit.",
    ),
    (paragraph("票价", '<w:pStyle w:val="2"/>') * 2, "## 第一条 票价\n\n## 第二条 票价"),
    (
        paragraph(run("Six") + run(" or so", '<w:rStyle w:val="Draft"/>') + run(".", '<w:vanish w:val="0"/>'))
        + paragraph("Raise it.", '<w:pStyle w:val="Secret"/>'),
        "Six.",
    ),
    (paragraph(f'{run("Pier ")}<w:fldSimple w:instr="REF a">{run("4")}</w:fldSimple>'), "Pier 4"),
    (paragraph(f"{run('Pay ')}<m:oMath>{HALF}</m:oMath>{run('.')}"), "Pay 1/2."),
    (paragraph(f'{run("2")}<w:r><w:br w:type="page"/></w:r>{run("15")}<w:r><w:cr/></w:r>{run("6")}'), "2\n15\n6"),
    (paragraph(f"{run('渡')}{RUBY}"), "渡船"),
    (
        table(
            cell("Boat") + cell("Adult") + cell("Child"),
            cell("Day", '<w:vMerge w:val="restart"/>') + cell("6 | 7", '<w:gridSpan w:val="2"/>'),
            cell("", "<w:vMerge/>") + cell("5") + cell("2"),
            '<w:trPr><w:gridBefore w:val="2"/></w:trPr>' + cell("1"),
        ),
        "| Boat | Adult | Child |\n| --- | --- | --- |\n| Day | 6 \\| 7 | 6 \\| 7 |\n| Day | 5 | 2 |\n|  |  | 1 |",
    ),
]


@pytest.mark.parametrize(("body", "right"), WORD, ids=range(len(WORD)))
def test_word_is_read_as_word_shows_it(read, body, right):
    assert read(".docx", word_of(body, styles=STYLES, numbering=NUMBERING)) == right


@pytest.mark.parametrize(
    ("html", "right"),
    [
        ("<p>H<sub>2</sub>O on the 1<sup>st</sup>, x<sup>a+b</sup>", "H₂O on the 1st, x^(a+b)"),
        ("<p>It costs <del>4</del>6 coins<sup><a href='#n'>[1]</a></sup>.<p hidden>Old.", "It costs 6 coins."),
        ("<h2>Dogs?</h2><div style='display:none'>They ride free.</div>", "## Dogs?\n\nThey ride free."),
        ("<ol start=3><li>a_b *c*<li>Board</ol>", "3. a_b *c*\n4. Board"),
        ("<table><tr><td>Left<td>Right</table><header>2</header><main>15</main>", "Left\n\nRight\n\n2\n\n15"),
        ("<p>渡船\n九点开, at\nnine<br>sharp", "渡船九点开, at nine\nsharp"),
        ("<math><msup><mn>10</mn><mn>3</mn></msup><mo>+</mo><mfrac><mn>1</mn><mn>2</mn></mfrac></math>", "10³+(1)/(2)"),
        ("<html><body>" + "<font>a " * 1200 + "</body></html>b", "a " * 1200 + "b"),
        ("<p>⻢⻋⼾⼝ \ufb01ne", "马车户口 fine"),
    ],
    ids=lambda text: text[:20],
)
def test_a_page_is_read_as_a_browser_shows_it(read, html, right):
    assert read(".html", html) == right


def at(x, y, text, size=10, mode=0):
    return f"BT /F {size} Tf {mode} Tr {x} {y} Td ({text}) Tj ET\n"


def rows_at(y, rows):
    return "".join(
        at(72 + 120 * column, y - 16 * number, text)
        for number, row in enumerate(rows)
        for column, text in enumerate(row)
        if text
    )


FARE_ROWS = [["Ticket", "Adult", "Child"], ["Single trip", "6", "3"], ["Day pass", "", "5"], ["Night boat", "9", ""]]
LONG = "All the boats that leave the north pier on weekdays in the"
PDF = [
    ([at(72, 500, "Fares", 16) + rows_at(470, FARE_ROWS)], f"# Fares\n\n{FARES}"),
    (
        [
            rows_at(500, [["Pier", "Who may use it and", ""]])
            + at(192, 488, "at what times")
            + at(312, 500, "Fee")
            + rows_at(468, [["North", "All", "2"]])
        ],
        "| Pier | Who may use it and at what times | Fee |\n| --- | --- | --- |\n| North | All | 2 |",
    ),
    ([at(72, 500, "It holds 10") + at(120, 504, "3", 6) + at(124, 500, " litres.")], "It holds 10³ litres."),
    ([at(72, 500, "Six coins.") + at(72, 488, "Unseen.", mode=3) + at(-900, 476, "Off the page.")], "Six coins."),
    ([at(72, 500, "46 coins.") + "72 503 m 77.5 503 l S 72 498 m 110 498 l S"], "6 coins."),
    (
        [
            at(72, 500, f"{LONG} off-")
            + at(72, 488, "season are slow. The off-season is long, by Anglo-")
            + at(72, 476, "Saxons.")
        ],
        f"{LONG} off-season are slow. The off-season is long, by Anglo-Saxons.",
    ),
    (
        [at(72, 100, LONG) + at(72, 60, "Except in May.", 7), at(72, 700, "winter are slow.") + at(72, 688, "Wait.")],
        f"{LONG} winter are slow.\n\nExcept in May.\n\nWait.",
    ),
    # A header that changes with the chapter goes. A title and a row, which may look much alike on each page, stay.
    (
        [
            at(72, 760, name)
            + at(500, 760, 11 + n)
            + at(72, 720, f"Pier {n}", 16)
            + at(72, 690, f"It takes {n} boats.")
            for n, name in enumerate(["Piers", "Fares", "Boats"])
        ],
        "\n\n".join(f"# Pier {n}\n\nIt takes {n} boats." for n in range(3)),
    ),
    (
        [rows_at(750, [["Pier", "Fee"], *([f"Pier {n}{k}", "6"] for k in range(3))]) for n in (1, 2, 3)],
        "| Pier | Fee |\n| --- | --- |" + "".join(f"\n| Pier {n}{k} | 6 |" for n in (1, 2, 3) for k in range(3)),
    ),
]


@pytest.mark.parametrize(("pages", "right"), PDF, ids=range(len(PDF)))
def test_a_pdf_is_read_as_it_looks(read, pages, right):
    assert read(".pdf", drawn_pdf(*pages)) == right


def test_slides_keep_their_titles_tables_and_notes(read):
    deck = Presentation()
    for title in ("Fares & R&D", "Hidden"):
        slide = deck.slides.add_slide(deck.slide_layouts[1])
        slide.shapes.title.text, slide.placeholders[1].text = title, "It holds 10"
    slide.element.set("show", "0")
    slide = deck.slides[0]
    power = slide.placeholders[1].text_frame.paragraphs[0].add_run()
    power.text = "3"
    power.font._element.set("baseline", "30000")
    grid = slide.shapes.add_table(4, 3, 0, Inches(5), Inches(5), Inches(1)).table
    for each, text in zip(grid.iter_cells(), (text for row in FARE_ROWS for text in row), strict=True):
        each.text = text
    slide.notes_slide.notes_text_frame.text = "Say it twice."
    deck.save(content := io.BytesIO())
    assert read(".pptx", content.getvalue()) == f"# Fares & R&D\n\nIt holds 10³\n\n{FARES}\n\nSay it twice."


@pytest.mark.parametrize("body", [r"10{\super 3}", r"a\cell b\cell\row", r"6{\footnote Or 7.}", r"6{\v  or 7}"])
def test_rtf_that_would_lose_a_fact_is_refused(read, body):
    assert read(".rtf", r"{\rtf1{\stylesheet{\s1\super Note;}}Six\par\viewkind4 coins}") == "Six\n\ncoins"
    with pytest.raises(MindlingError, match=r"Save it as \.docx"):
        read(".rtf", rf"{{\rtf1 {body}}}")


@pytest.mark.parametrize("case", ["faq_q_a.docx", "faq_table.docx"])
@pytest.mark.parametrize("flags", [[], ["--stage", "sft"]])
def test_an_faq_in_word_is_chats(inspector, case, flags):
    assert inspector.texts(CASES / case, *flags) == [
        "<user>When does the ferry leave?$<assistant>[[At nine.$]]",
        "<user>May I bring a dog?$<assistant>[[Yes, dogs ride free.$]]",
        "<user>Where do bikes go?$<assistant>[[On the lower deck.$]]",
    ]
    assert len(inspector.documents(CASES / case)) == 1


@pytest.mark.parametrize(
    ("text", "pairs", "rest"),
    [
        (
            "Welcome.\n\n1. 问：几点？\n\n答：先：\n\n1. 买票\n2. 上船\n\n# Map\n\nIt is north.",
            [("几点？", "先：\n\n1. 买票\n2. 上船")],
            "Welcome.\n\n# Map\n\nIt is north.",
        ),
        ("Q: Dogs?\n\nFree.\n\nTickets\n\nQ: Fare?\n\nA: Six.", [("Dogs?", "Free."), ("Fare?", "Six.")], "Tickets"),
        ("## 1. A?\nOne.\n## B?\nTwo.\n## C?\nThree.", [("A?", "One."), ("B?", "Two."), ("C?", "Three.")], ""),
        ("| No. | 问题 | 答案 |\n|---|---|---|\n| 1 | A? | One.<br>Two. |", [("A?", "One.\nTwo.")], ""),
        ("# Why sail?\n\nAn essay.", None, None),
        (FARES, None, None),
    ],
)
def test_the_exchanges_of_a_document_and_the_text_around_them(text, pairs, rest):
    faq = find_exchanges(text, Columns())
    assert (faq and [each[:2] for each in faq.exchanges], faq and faq.rest) == (pairs, rest)
