"""One small file for each kind that is easily misread, with its right result."""

import pytest
from reading import pasted
from runs import column, rows
from support import ROOT, mindling

CASES = ROOT / "tests" / "cases"
GOAT = "<user>My goat is called Pim.$<assistant>[[Noted.$]]<user>What is my goat called?$<assistant>[[Pim.$]]"
FERRY = "<user>When does the ferry leave?\nThe ferry leaves at nine.$<assistant>[[At nine.$]]"
SEVEN, FRUIT = "<user>6+1?$<assistant>[[7$]]", "<user>Name a fruit.$<assistant>"
PLUM, BRICK = f"{FRUIT}[[A plum.$]]", f"{FRUIT}[[A brick.$]]"
TIDE = '<user>Tide at Elm Bay?$<assistant>[[<tool_call>\n{"name": "tide", "arguments": {"bay": "Elm"}}\n</tool_call>$]]'
TEA, RICE = "<user>茶怎么泡？$<assistant>[[用热水泡三分钟。$]]", "<user>米怎么煮？$<assistant>[[加水煮二十分钟。$]]"
KNOT = '<user>Which knot holds a boat?$<assistant>[[A bowline, or "the king of knots";\nit never slips.$]]'
TABLE = [TEA, KNOT, SEVEN, "<user>Postcode of Elm Bay?$<assistant>[[00420$]]"]
KETTLE = ["<>[[The kettle sang.$]]", "<>[[The door creaked.$]]"]
NINE = "<user>When does the ferry leave?$<assistant>[[At nine.$]]"
BIKE = "<user>May I bring a bike?$<assistant>[[Yes, for free.$]]"
DOGS = "<user>Are dogs allowed?$<assistant>[[On a lead.$]]"
RIGHT = {
    "history_beside_messages.jsonl": [GOAT],
    "context_beside_output.jsonl": [FERRY],
    "prompt_input_output.jsonl": ["<user>Put this in French.\nGood evening$<assistant>[[Bonsoir$]]"],
    "system_prompt_key.jsonl": ["<system>Reply in French.$<user>Greet me.$<assistant>[[Bonjour.$]]"],
    "loss_false.jsonl": ["<user>2+2?$<assistant>Five.$<user>Try again.$<assistant>[[Four.$]]"],
    "thinking_key.jsonl": [
        f"<user>3x{n}?$<assistant>[[<think>\nThree {word} make {product}.\n</think>\n\n{3 * n}.$]]"
        for n, word, product in ((4, "fours", "twelve"), (5, "fives", "fifteen"), (6, "sixes", "eighteen"))
    ],
    "tool_parameters.jsonl": [TIDE],
    "rejected_response.jsonl": [PLUM, BRICK],
    "prompter_tree.jsonl": [PLUM],
    "tool_arguments.parquet": [
        TIDE,
        '<user>Brew two cups.$<assistant>[[<tool_call>\n{"name": "brew", "arguments": {"cups": 2}}\n</tool_call>$]]',
    ],
    "stories_endoftext.txt": [
        "<>[[A crab found a boot.\nShe moved in.$]]",
        "<>[[A wren lost a feather.\nHe did not mind.$]]",
    ],
    "text_ends_in_endoftext.jsonl": KETTLE,
    "wiki_docs": [
        "<>[[Elm Bay\n\nElm Bay is a shallow inlet.\nIt freezes in winter.$]]",
        "<>[[Oak Hill\n\nOak Hill is a low ridge.$]]",
    ],
    "reply_ends_in_marker.jsonl": [PLUM],
    "templated_dpo.jsonl": [PLUM, BRICK],
    "templated_text.jsonl --stage sft": [PLUM],
    "transcript_prompt.jsonl": [f"<user>Hello.$<assistant>Hi.${side}" for side in (PLUM, BRICK)],
    "transcript_pair.jsonl": [PLUM, BRICK],
    "notes": ["<>[[# Tea\n\nSteep it.$]]", "<>[[# Rice\n\nBoil it.$]]"],
    "splits": [f"<>[[Training row {n}.$]]" for n in range(3)],
    "saved_dataset": KETTLE,
    "qa_semicolons.csv": TABLE,
    "qa.xlsx": TABLE,
    "table_chinese_header.txt": [TEA, RICE],
    "qa_gb18030.csv --encoding gb18030 --columns prompt=ask response=answer": [TEA, RICE],
    "content_summary.jsonl --columns prompt=content response=summary": [
        "<user>物品#茶杯*颜色#青$<assistant>[[一只青色的小茶杯。$]]"
    ],
    "instances.jsonl --columns input=instances.input response=instances.output": [
        "<user>写出反义词\n高$<assistant>[[矮$]]"
    ],
    "question_answer.jsonl": [SEVEN],
    "query_response.jsonl": [GOAT],
    "prompt_response.jsonl": [SEVEN],
    "instruction_context_response.jsonl": [FERRY],
    "tool_call_role.jsonl": [f"{TIDE}<user><tool_response>\nhigh\n</tool_response>$<assistant>[[High.$]]"],
    "wrapped_object.json": [SEVEN, "<user>6+2?$<assistant>[[8$]]"],
    "output_number.jsonl": [SEVEN],
    "pandas_columns.json": [NINE, BIKE],
    "faq_q_a.txt --stage sft": [NINE, BIKE, DOGS],
    "merged_answers.xlsx": [
        NINE,
        "<user>What time is the boat?$<assistant>[[At nine.$]]",
        BIKE,
        "<user>Are bicycles allowed?$<assistant>[[Yes, for free.$]]",
        DOGS,
    ],
}
LEAVES, FREE = "The ferry leaves at nine.", "Bikes travel free."
DOCUMENTS = {
    "handbook.docx": [f"{LEAVES}\n\n{FREE}"],
    "leaflet.pdf": [f"{LEAVES}\n{FREE}"],
    "book.epub": ["The ferry left at nine.\n\nIt came back at five."],
    "letter.rtf": [f"{LEAVES}\n\nThe café opens at eight.\n\n{FREE}"],
    "saved_page.html": [f"The ferry leaves at nine & returns at five.\n\n{FREE}"],
    "mostly_documents": [LEAVES, FREE, "buy stamps"],
    "subtitles.srt": ["The ferry is late again.\nIt always is\nwhen the wind turns.\nThen we wait."],
    "inline_image.md": [f"# Ferry\n\n{LEAVES}"],
    "vault": [f"{LEAVES} See [[Timetable|the timetable]]."],
}
# Each of these files is one document, just as it is.
WHOLE = {
    "novel_space_indent.txt": "novel_space_indent.txt",
    "code/fares.py code/tides.py": "code/*.py",
    "src/*.py": "src/*.py",
    "notes_with_training": "notes_with_training/**/*.md",
}


@pytest.fixture(autouse=True)
def among_the_cases(monkeypatch):
    monkeypatch.chdir(CASES)


@pytest.mark.parametrize("case", RIGHT)
def test_the_right_result_with_nothing_left_unused(inspector, case):
    assert inspector.texts(*case.split(), "--strict") == RIGHT[case]


@pytest.mark.parametrize("case", DOCUMENTS)
def test_only_the_words_are_read(inspector, case):
    assert inspector.documents(case) == DOCUMENTS[case]


@pytest.mark.parametrize("case", WHOLE)
def test_each_file_is_one_document(inspector, case):
    files = sorted(CASES.glob(WHOLE[case]))
    assert inspector.documents(*case.split()) == [file.read_text(encoding="utf-8").strip("\n") for file in files]


def test_cells_as_excel_shows_them(inspector):
    replies = [text.partition("[[")[2].removesuffix("$]]") for text in inspector.texts("percent_cells.xlsx")]
    assert replies == ["15%", "9:30", "2021-03-04", "1:30:00"]
    report = inspector.run("excel_errors.csv", code=2).json()
    assert ([each["line"] for each in report["problems"]], report["examples"]) == ([2, 3], 3)


def test_refusals_name_the_true_cause(inspector):
    assert "a chat app's export" in inspector.refusal("whatsapp.txt")
    assert "gb18030" in inspector.refusal("novel_gbk_one_bad_byte.txt")
    assert "in line 8" in inspector.refusal("novel_gbk_one_bad_byte.txt", "--encoding", "gb18030")


def test_turns_without_roles(inspector):
    assert inspector.texts("turns_without_roles.json") == ["<user>你去过灯塔吗？$<assistant>[[去过，在北边的岛上。$]]"]
    assert inspector.report("turns_without_roles.json")["unused_keys"] == {"name": 1}


@pytest.mark.parametrize(
    ("case", "right"),
    [
        ("output_list.jsonl --stage sft", "<user>List the towns in: Elm and Oak.$<assistant>[[Elm\nOak$]]"),
        ("rejected_response.jsonl --stage sft", PLUM),
        ("templated_dpo.jsonl --stage sft", PLUM),
        (
            "query_response.jsonl --stage pretrain",
            "<>[[My goat is called Pim.\nNoted.\nWhat is my goat called?\nPim.$]]",
        ),
    ],
)
def test_a_refusal_offers_columns_that_work(inspector, case, right):
    assert inspector.texts(*case.split(), *pasted(inspector.refusal(*case.split())))[0] == right


def test_a_list_for_a_reply_is_refused_for_its_real_cause(inspector):
    message = inspector.refusal("output_list.jsonl", "--stage", "sft")
    assert "'output' is a list of 2 texts" in message
    assert "dpo" not in message


def test_files_that_are_left_out_are_named(inspector):
    assert list(inspector.report("notes")["skipped_files"]) == ["notes/LICENSE.txt"]
    report = inspector.report("splits")
    assert (report["held_out_files"], list(report["skipped_files"])) == (
        ["splits/validation.jsonl"],
        ["splits/test.jsonl"],
    )


def test_a_run_trains_on_the_training_split_and_measures_the_validation_split(command, tmp_path, tokenizer):
    said = mindling(*command(tmp_path / "run", data_path="splits", epochs=1)).err
    assert "Held out   splits/validation.jsonl" in said
    assert "splits/test.jsonl: a test split" in said
    assert column(tmp_path / "run", "tokens")[-1][1] == sum(
        len(tokenizer.encode(f"Training row {n}.")) + 1 for n in range(3)
    )
    measured = mindling("eval", "--model", tmp_path / "run", "--data_path", "splits/validation.jsonl", "--json").json()
    assert rows(tmp_path / "run", "val_loss")[-1]["val_loss"] == pytest.approx(measured["loss"], abs=1e-5)


def test_big5_is_refused_with_an_encoding_that_decodes_it(inspector):
    message = inspector.refusal("big5.jsonl")
    suggestion = message.partition("pass --encoding ")[2].partition(".")[0]
    assert "燈塔在北邊的島上" in message
    assert inspector.documents("big5.jsonl", "--encoding", suggestion)[0].startswith("燈塔在北邊的島上")


def test_inspect_refuses_what_training_refuses(inspector, command, tmp_path):
    refused = mindling(*command(tmp_path / "run", "sft", data_path="long_prompt.jsonl", max_seq_len=64), code=2).err
    assert inspector.refusal("long_prompt.jsonl", "--max_seq_len", 64) == refused[refused.index("Error") :]


def test_twenty_rows_that_are_not_learned_are_called_so(command, tmp_path):
    sizes = {"batch_size": None, "accumulation_steps": None, "max_seq_len": None, "epochs": 1}
    said = mindling(*command(tmp_path / "run", "sft", data_path="identity_20_rows.jsonl", lora_rank=8, **sizes)).err
    assert "The model is poor" in said and "more training" in said
