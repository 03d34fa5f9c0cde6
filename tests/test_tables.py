"""Tables as spreadsheets save them give the result of a clean one."""

import csv
import datetime
import io
import zipfile
from decimal import Decimal

import openpyxl
import pyarrow.parquet
import pytest

ROWS = [
    ["茶怎么泡？", "用热水, 泡三分钟。"],
    ["Which knot?", 'A "bowline";\nit holds.'],
    ["Postcode?", "00420"],
    ["6+1?", "7"],
]
EXPECTED = [f"<user>{question}$<assistant>[[{answer}$]]" for question, answer in ROWS]
LENIENT = ("--max_skipped", 1)
HEADER = ["question", "answer"]
SHEETS = {
    "clean": [HEADER, *ROWS],
    "letter case": [[" QUESTION", "Answer: "], *ROWS],
    "chinese": [["问题", "回答"], *ROWS],
    "title": [["Our questions, 2024", ""], ["Exported:", "2024-05-01"], ["", ""], HEADER, *ROWS],
    "empty rows": [[], HEADER, ROWS[0], ["", ""], [], *ROWS[1:], ["", ""]],
    "empty columns": [["", *row, ""] for row in [HEADER, *ROWS]],
    "index": [["", *HEADER], *([str(number), *row] for number, row in enumerate(ROWS))],
    "joined": [HEADER, *ROWS[:2], HEADER, *ROWS[2:]],
}


def table(rows, **style):
    csv.writer(text := io.StringIO(), **style).writerows(rows)
    return text.getvalue()


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title == "hidden" else "visible"
        for row in rows:
            sheet.append([7 if cell == "7" else cell or None for cell in row])
    book.save(path)
    return path


@pytest.mark.parametrize("rows", SHEETS.values(), ids=SHEETS)
@pytest.mark.parametrize(
    ("name", "delimiter", "encoding"),
    [("a.csv", ",", "utf-8"), ("a.csv", ";", "utf-8-sig"), ("a.tsv", "\t", "utf-8"), ("a.txt", "\t", "utf-16")],
)
def test_text_tables(inspector, tmp_path, rows, name, delimiter, encoding):
    (tmp_path / name).write_bytes(table(rows, delimiter=delimiter).encode(encoding))
    assert inspector.texts(tmp_path / name, "--strict") == EXPECTED


@pytest.mark.parametrize("rows", SHEETS.values(), ids=SHEETS)
def test_workbooks(inspector, tmp_path, rows):
    assert inspector.texts(workbook(tmp_path / "a.xlsx", one=rows), "--strict") == EXPECTED


def test_every_sheet_is_read_or_named(inspector, tmp_path):
    sheets = {"about": [["Made by us."]], "a": [HEADER, *ROWS[:2]], "hidden": SHEETS["clean"], "empty": []}
    path = workbook(
        tmp_path / "a.xlsx", **sheets, b=[[], ["回答", "问题"], *(row[::-1] for row in ROWS[2:]), ["Alone."]]
    )
    report = inspector.report(path, *LENIENT)
    assert inspector.texts(path, *LENIENT) == EXPECTED
    assert list(report["skipped_files"]) == [f"{path} [{title}]" for title in ("about", "hidden", "empty")]
    assert [(each["file"], each["line"]) for each in report["problems"]] == [(f"{path} [b]", 5)]


def test_a_merged_cell_serves_all_its_rows(inspector, tmp_path):
    rows = [["Our questions", ""], HEADER, ["When?", "At nine."], ["What time?", ""], ["Bikes?", "Yes."]]
    book = openpyxl.load_workbook(path := workbook(tmp_path / "a.xlsx", one=[[], *(["", *row] for row in rows)]))
    for cells in ("B2:C2", "C4:C5"):
        book.active.merge_cells(cells)
    book.save(path)
    assert [text.partition("[[")[2] for text in inspector.texts(path)] == ["At nine.$]]", "At nine.$]]", "Yes.$]]"]


def test_a_number_is_read_as_excel_shows_it(inspector, tmp_path):
    shown = [
        (0.15, "0%", "15%"),
        (0.12345, "0.00%", "12.35%"),
        (420, "00000", "00420"),
        (-1234.5, '"$"#,##0.00_);[Red]-"$"#,##0.00', "-$1,234.50"),
        (2, '0.0"元"', "2.0元"),
        (0.1 + 0.2, "General", "0.3"),
        (datetime.time(9, 30), "h:mm", "9:30"),
        (datetime.date(2024, 5, 3), "mm-dd-yy", "2024-05-03"),
    ]
    (sheet := (book := openpyxl.Workbook()).active).append(HEADER)
    for line, (value, number_format, _) in enumerate(shown, start=2):
        sheet.append(["How much?", value])
        sheet.cell(line, 2).number_format = number_format
    book.save(path := tmp_path / "a.xlsx")
    assert [text.partition("[[")[2][:-3] for text in inspector.texts(path)] == [each[2] for each in shown]


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx"])
def test_a_formulas_error_is_a_bad_row(inspector, tmp_path, name):
    rows, path = [HEADER, ["A day?", "#N/A"], ["A week?", "#REF!"], *ROWS], tmp_path / name
    workbook(path, one=rows) if name == "a.xlsx" else path.write_bytes(table(rows).encode())
    assert "2 of the 6 rows" in inspector.refusal(path)
    assert inspector.texts(path, *LENIENT) == EXPECTED


def test_a_broken_row_costs_only_itself(inspector, tmp_path):
    lines = [table([HEADER, *ROWS[:2]]), 'Open?,"never closed\r\n', table(ROWS[2:]), "Commas?,one, two\r\n"]
    (path := tmp_path / "a.csv").write_bytes("".join(lines).encode())
    assert inspector.texts(path, *LENIENT) == EXPECTED
    assert [(each["line"], each["reason"][:19]) for each in inspector.report(path, *LENIENT)["problems"]] == [
        (5, "the row has a quote"),
        (8, "the row has more ce"),
    ]


def test_quotes_in_a_table_that_quotes_nothing_are_text(inspector, tmp_path):
    (path := tmp_path / "a.tsv").write_text('question\tanswer\n"Hi" means?\tHello.\nInch?\t"\nAnd?\tSo.\n')
    assert inspector.texts(path) == [
        f"<user>{q}$<assistant>[[{a}$]]" for q, a in (('"Hi" means?', "Hello."), ("Inch?", '"'), ("And?", "So."))
    ]


def test_one_column_keeps_its_commas(inspector, tmp_path):
    (path := tmp_path / "a.csv").write_text('text\nOne, two.\n"Three; four"\n')
    assert inspector.documents(path) == ["One, two.", "Three; four"]


@pytest.mark.parametrize("header", [[], [["What they asked", "What we said"]]])
def test_without_usual_names_no_row_is_lost(inspector, tmp_path, header):
    (path := tmp_path / "a.csv").write_bytes(table([*header, *ROWS]).encode())
    asked, said = header[0] if header else "12"
    assert f"keys found: {asked!r}, {said!r}" in inspector.refusal(path)
    assert inspector.texts(path, "--columns", f"prompt={asked}", f"response={said}") == EXPECTED


def test_a_workbook_past_a_limit_or_damaged_is_refused(inspector, tmp_path):
    book = openpyxl.load_workbook(path := workbook(tmp_path / "a.xlsx", one=SHEETS["clean"]))
    book.active["XFD1048576"] = "far"
    book.save(tmp_path / "far.xlsx")
    assert "limit of 10,000,000 cells" in inspector.refusal(tmp_path / "far.xlsx")
    with zipfile.ZipFile(tmp_path / "broken.xlsx", "w") as archive:
        archive.writestr("xl/workbook.xml", "<")
    assert "damaged" in inspector.refusal(tmp_path / "broken.xlsx")
    with (
        zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("xl/big.xml", "w") as part,
    ):
        part.writelines([bytes(1 << 20)] * 201)
    assert "limit of 200 MiB" in inspector.refusal(path)


def test_two_stray_quotes_do_not_join_rows_with_tabs(inspector, tmp_path):
    (path := tmp_path / "a.tsv").write_text('question\tanswer\nWho?\t"Veni\nSum?\tFour.\nTall?\t6"\n')
    assert [text.partition("[[")[2] for text in inspector.texts(path)] == ['"Veni$]]', "Four.$]]", '6"$]]']


def test_numbered_columns_say_that_there_is_no_header(inspector, tmp_path):
    (path := tmp_path / "a.csv").write_text("what is a cat,an animal\nwhat is a rose,a flower\n")
    assert len(inspector.texts(path, "--columns", "prompt=1", "response=2")) == 2


def test_prose_with_commas_is_no_table_and_a_rule_is_no_row(inspector, tmp_path):
    (path := tmp_path / "a.txt").write_text(
        "\n".join(lines := ["Code, test, repeat", "Eat, sleep, work", "Red, green, blue"])
    )
    assert inspector.documents(path) == lines
    path.write_text("| question | answer |\n|---|---|\n| 6+1? | 7 |\n")
    assert inspector.texts(path) == EXPECTED[-1:]


def test_bytes_and_decimals_in_parquet_keep_their_values(inspector, tmp_path):
    columns = {"question": [b"Price?"], "answer": [Decimal("4.20")], "image": [b"\xff"]}
    pyarrow.parquet.write_table(pyarrow.table(columns), path := tmp_path / "a.parquet")
    assert inspector.texts(path) == ["<user>Price?$<assistant>[[4.20$]]"]
    assert list(inspector.report(path)["unused_keys"]) == ["image.bytes"]
