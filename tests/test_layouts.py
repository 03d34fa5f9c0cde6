"""A row is read only where its meaning is certain: speakers, cells, exams, tool calls and thoughts."""

import json
import re
import shutil

import pytest
from support import ROOT

from mindling.train.data.rows.chats import Chats
from mindling.train.data.rows.documents import Documents
from mindling.train.data.rows.examples import BadRowError
from mindling.train.data.rows.preferences import Preferences
from mindling.train.data.rows.tasks import Questions, Tasks
from mindling.train.data.rows.unused import UnusedKeys
from mindling.train.options.columns import Columns

CASES = ROOT / "tests" / "cases"
FERRY, BIKE = "<user>When does the ferry leave?$<assistant>", "<user>May I bring a bike?$<assistant>"
NINE, FREE = f"{FERRY}[[At nine.$]]", f"{BIKE}[[Yes, for free.$]]"
ANIMALS = "\nA. otter\nB. pike\nC. heron\nD. newt$<assistant>"


def call(name, bay):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {{"bay": "{bay}"}}}}\n</tool_call>'


def results(*texts):
    return "\n".join(f"<tool_response>\n{text}\n</tool_response>" for text in texts)


def thought(text):
    return f"<think>\n{text}\n</think>\n\n"


DEPTHS = f"{call('depth', 'Elm')}\n{call('depth', 'Ash')}"
BAYS = f"<user>How deep are Elm bay and Ash bay?$<assistant>[[{DEPTHS}$]]<user>"
TIDE = (
    f"<user>When is high tide at Elm?$<assistant>[[{thought('I need the table.')}{call('tide', 'Elm')}$]]"
    f"<user>{results('06:10')}$<assistant>[[At ten past six.$]]"
)
SUM = "<user>What is 6 plus 7?$<assistant>"
RIGHT = {
    "author_key.jsonl": [f"<system>You sell tickets.${NINE}"],
    "messages_in_cells.csv": [NINE, FREE],
    "pandas_messages.csv": [NINE, f"{FERRY}[[Whenever.$]]", FREE, f"{BIKE}[[No idea.$]]"],
    "plural_header.csv": [NINE, f"{BIKE}[[Yes.$]]"],
    "parallel_function_calls.jsonl": [f"{BAYS}{results(4, 9)}$<assistant>[[4 and 9 metres.$]]"],
    "tool_results_out_of_order.jsonl": [
        f"{BAYS}{results('4 metres', '9 metres')}$<assistant>[[Elm is 4 metres deep and Ash is 9.$]]"
    ],
    "arguments_escaped.jsonl": [
        f"<user>榆湾几点涨潮？$<assistant>[[{call('tide', '榆湾')}$]]"
        f"<user>{results('06:10')}$<assistant>[[六点十分。$]]"
    ],
    "tool_call_turn_with_name.jsonl": [TIDE],
    "function_call_with_thought.jsonl": [TIDE],
    "tool_use_parts.jsonl": [TIDE],
    "think_only_closed.jsonl": [f"{SUM}[[{thought('Six and six are twelve, and one more.')}13$]]"],
    "think_tags_in_reasoning.jsonl": [f"{SUM}[[{thought('Six and six, and one more.')}13$]]"],
    "exam.csv": [f"<user>Which of these is a fish?{ANIMALS}[[B$]]", f"<user>Which of these flies?{ANIMALS}[[C$]]"],
    "story_problems.json": [
        "<user>Ana has 3 bags of 4 plums.\nHow many plums has she?$<assistant>[[12$]]",
        "<user>Bo had 9 figs and ate 4.\nHow many are left?$<assistant>[[5$]]",
    ],
    "telegram_result.json --columns prompt=Ana response=Bo": [NINE + FREE],
}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(*ids, content=None):
    calls = [
        {"id": each, "function": {"name": "depth", "arguments": {"bay": bay}}}
        for each, bay in zip(ids, ("Elm", "Ash"), strict=False)
    ]
    return say("assistant", content, tool_calls=calls)


ASKED, SAID = say("user", "cat?"), say("assistant", "dog.")
ELM, ASH = ({"name": "depth", "arguments": {"bay": bay}} for bay in ("Elm", "Ash"))
EXCHANGE = ["user\ncat?", "assistant\ndog."]


def read(row, *words, kind=Chats):
    row_format = kind().with_columns(Columns.parse(words))
    return row_format.texts(row_format.read(row, UnusedKeys()))


@pytest.mark.parametrize("case", RIGHT)
def test_a_file_gives_its_right_examples(inspector, monkeypatch, case):
    monkeypatch.chdir(CASES)
    assert inspector.texts(*case.split(), "--strict") == RIGHT[case]


def test_tags_and_tools_that_are_already_there_stand_once(inspector):
    (text,) = inspector.texts(CASES / "tool_tags_already_there.jsonl")
    assert text.count("<tools>") == text.count("Looks up tide.") == 1
    assert f"[[{call('tide', 'Elm')}$]]<user>" + results('{"high": "06:10"}') + "$<assistant>" in text


@pytest.mark.parametrize("stage", [[], ["--stage", "sft"]])
@pytest.mark.parametrize(
    "case",
    [
        "messenger_export.json",
        "openwebui_export.json",
        "chatgpt_conversations.json",
        "telegram_result.json",
        "wechat.csv",
        "message_per_row.csv",
    ],
)
def test_an_apps_export_is_refused_with_no_columns_to_paste(inspector, case, stage):
    message = inspector.refusal(CASES / case, *stage)
    assert "Exports from chat apps" in message
    assert "--columns" not in message


@pytest.mark.parametrize(
    ("case", "names", "expected"),
    [
        ("message_per_row.csv", None, [NINE, FREE]),
        (
            "wechat.csv",
            '"room_name", "is_sender", "msg", "1"',
            ["<user>渡船几点开？$<assistant>[[九点。$]]<user>能带自行车吗？$<assistant>[[可以，免费。$]]"],
        ),
    ],
)
def test_the_manuals_script_turns_an_export_into_chats(inspector, tmp_path, monkeypatch, case, names, expected):
    section = (ROOT / "docs" / "chat.md").read_text(encoding="utf-8").partition("# Exports from chat apps")[2]
    script = section.partition("```python\n")[2].partition("```")[0]
    monkeypatch.chdir(tmp_path)
    shutil.copy(CASES / case, "export.csv")
    exec(re.sub('"conversation_id".*', names, script) if names else script, {})
    assert inspector.texts("chats.jsonl", "--strict") == expected


@pytest.mark.parametrize(
    "row",
    [
        {"Q": "cat?", "A": "dog."},
        {"prompts": "cat?", "responses": "dog."},
        {"question": "cat?", "answers": ["dog."]},
        [{"type": "human", "content": "cat?"}, {"type": "ai", "content": "dog."}],
        [ASKED, SAID | {"name": "Bo", "parameters": {"top_k": 5}}],
        [{"user": "cat?"}, {"assistant": "dog."}],
        [["user", "cat?"], ["assistant", "dog."]],
        ["User: cat?", "Assistant: dog."],
        [{"role": "user", "parts": [{"text": "cat?"}]}, {"role": "model", "parts": [{"text": "dog."}]}],
        {"prompt": json.dumps(ASKED), "completion": json.dumps(SAID)},
        {"input": str([ASKED]), "output": str([ASKED, SAID])},
        {"messages": f"[{ASKED}\n {SAID}]"},
        {"text": json.dumps([ASKED, SAID])},
        {"prompt": "cat?", "output": "dog.", "text": "Asked: cat? It said: dog. That is all."},
        {"prompt": "cat?", "output": "dog.", "document": "The cats of the bay.pdf"},
    ],
)
def test_other_spellings_of_one_exchange(row):
    assert read(row) == EXCHANGE


def test_a_cell_of_messages_may_be_the_system_turn_or_what_came_before():
    row = {"system": str([say("system", "Hi")]), "context": str([ASKED, SAID]), "prompt": "cat?", "output": "dog."}
    assert read(row) == ["system\nHi", *EXCHANGE, *EXCHANGE]
    assert read({"history": "[('cat?', 'dog.')]", "prompt": "cat?", "output": "dog."}) == EXCHANGE * 2


@pytest.mark.parametrize(
    "reply",
    [
        '[{"from": "Elm", "value": 3}]',
        '{"role": "user", "name": "Ana"}',
        json.dumps([say("user", "Hi"), SAID]),
        "[1, 2]",
        "<think>a</think>b",
        "End it with `</think>`.",
    ],
)
def test_a_reply_that_only_looks_like_structure_stays_as_it_is(reply):
    assert read({"prompt": "cat?", "completion": reply})[1:] == [f"assistant\n{reply}"]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ([{"is_bot": True, "text": "dog."}, {"is_bot": False, "text": "cat?"}], "'messages.is_bot' may say who"),
        ([{"author": {"name": "Bo"}, "text": "a"}, {"author": {"name": "Ana"}, "text": "b"}], "may say who"),
        ({"dialog": ["a", "b", "c"], "who": [0, 0, 1]}, "'who' may say who"),
        ({"dialog": ["a", "b"], "first_speaker": "agent"}, "'first_speaker' may say who"),
        (["Ana: a", "Ana: b", "Bo: c"], "do not take turns"),
        ([{"content": "Be brief."}, ASKED, SAID], "some messages in 'messages' have no speaker"),
        ([SAID | {"timestamp": 1714726950}, ASKED | {"timestamp": 1714726940}], "newest first"),
        ({"prompt": "cat?", "completion": json.dumps([SAID])[:-5]}, "cut off"),
        ({"question": "cat?", "answers": [{"text": "dog."}, {"text": "a dog."}]}, "is a list, not a text"),
        ({"question": "?", "choices": ["a", "b"], "answer": 2}, "nor a position from 0"),
        ({"question": "?", "choices": ["1", "2", "3"], "answer": 2}, "text or its position"),
        ({"question": "?", "A": "a", "B": "b", "answer": "1"}, "no option's text"),
        ({"question": "?", "options": "['a' 'b']", "answer": "A"}, "not a list of an exam's options"),
        ({"question": "?", "options": ["a", "b"], "label": "A"}, "--columns answer=label uses"),
        ({"question": "?", "answerA": "otter", "answerB": "pike", "answer": "B"}, "text under 'answerA', 'answerB'"),
        ([ASKED, calling("a", "b"), say("tool", "9", tool_call_id="b"), SAID], "ids of the tools' results"),
        ([ASKED, say("function_call", "depth(Elm)")], "'content' is a string that is not valid JSON"),
        ([ASKED, say("assistant", "<think>Hm, so")], "never closed"),
        ([ASKED, say("assistant", "<think>One.</think>dog.", reasoning="Two.")], "another beside it"),
        ([ASKED, say("assistant", '<details type="reasoning">Hm.</details>dog.')], "chat app's <details>"),
    ],
)
def test_what_is_not_certain_is_a_bad_row(row, reason):
    with pytest.raises(BadRowError, match=reason):
        read(row)


def test_speakers_under_any_key_can_be_named_or_dismissed():
    row = [{"nick": "Bo", "line": "Hi."}, {"nick": "Ana", "line": "cat?"}, {"nick": "Bo", "line": "dog."}]
    assert read(row, "prompt=Ana", "response=Bo", "text=line") == ["assistant\nHi.", *EXCHANGE]
    assert read({"dialog": ["cat?", "dog."], "mood": [0, 3]}, "ignore=mood") == EXCHANGE


@pytest.mark.parametrize("speaker", [{"role": "user", "text": "cat?"}, {"speaker": "Ana", "content": "cat?"}])
def test_one_message_is_a_document_only_when_asked(speaker):
    with pytest.raises(BadRowError, match="Exports from chat apps"):
        read(speaker, kind=Documents)
    assert read(speaker, f"text={list(speaker)[1]}", kind=Documents) == ["cat?"]


@pytest.mark.parametrize(
    "exam",
    [
        {"choices": ["otter", "pike"], "answer": 1},
        {"choices": "['otter', 'pike']", "answer": "1"},
        {"options": ["(A)otter", "(B)pike"], "answer": "B"},
        {"options": {"A": "otter", "B": "pike"}, "answer": "B"},
        {"options": "A) otter, B) pike", "answer": "B"},
        {"options": "otter | pike", "answer": "B"},
        {"choices": {"text": ["otter", "pike"], "label": ["A", "B"]}, "answerKey": "B"},
        {"choices": [{"label": "A", "text": "otter"}, {"label": "B", "text": "pike"}], "answer": "B"},
        {"Option A": "otter", "Option B": "pike", "Correct Answer": "B"},
        {"选项A": "otter", "选项B": "pike", "答案": "B"},
        {"question": "Fish?\nA. otter\nB. pike", "choices": ["otter", "pike"], "answer": 1},
    ],
)
def test_options_follow_the_question_with_their_letters(exam):
    row, question = {"passage": "In the bay", "question": "Fish?"} | exam, "user\nIn the bay\nFish?\nA. otter\nB. pike"
    assert read(row) == [question, "assistant\nB"]
    assert read(row, kind=Questions) == read(row, kind=Tasks) == [question]
    assert Tasks().parse(row).answer == "B"


def test_numbered_options_keep_their_numbers_and_a_pair_gets_its_passage():
    assert read({"q": "Fish?", "option1": "otter", "option2": "pike", "answer": "2"}) == [
        "user\nFish?\n1. otter\n2. pike",
        "assistant\n2",
    ]
    pair = {"文章": "狗在叫。", "prompt": "cat?", "chosen": "dog.", "rejected": "no"}
    for sides in ({}, {"chosen": [ASKED, SAID], "rejected": [ASKED, say("assistant", "no")]}):
        assert read(pair | sides, kind=Preferences) == ["user\n狗在叫。\ncat?", "assistant\ndog.", "assistant\nno"]


@pytest.mark.parametrize(
    "turns",
    [
        [say("tool_call", json.dumps([ELM, ASH])), say("tool", results(4, 9))],
        [say("function_call", DEPTHS), say("tool", "4"), say("tool", "9")],
        [say("assistant", call("depth", "Elm")), say("assistant", call("depth", "Ash")), say("user", results(4, 9))],
        [calling("a", "b", content=DEPTHS), say("tool", 9, tool_call_id="b"), say("tool", 4, tool_call_id="a")],
        [calling("same", "same"), say("tool", "4", tool_call_id="same"), say("tool", "9", tool_call_id="same")],
        [
            say("assistant", None, function_call=ELM),
            say("assistant", None, function_call=ASH),
            say("function", "4", name="depth"),
            say("function", "9", name="depth"),
        ],
        [
            {"type": "function_call", "call_id": "a"} | ELM,
            {"type": "function_call", "call_id": "b"} | ASH,
            {"type": "function_call_output", "call_id": "b", "output": "9"},
            {"type": "function_call_output", "call_id": "a", "output": "4"},
        ],
        [
            say(
                "assistant",
                [{"type": "tool_use", "id": bay, "name": "depth", "input": {"bay": bay}} for bay in ("Elm", "Ash")],
            ),
            say(
                "user",
                [
                    {"type": "tool_result", "tool_use_id": bay, "content": text}
                    for bay, text in (("Ash", "9"), ("Elm", "4"))
                ],
            ),
        ],
    ],
)
def test_two_calls_are_one_turn_and_their_results_follow_them(turns):
    assert read([ASKED, *turns, SAID]) == [EXCHANGE[0], f"assistant\n{DEPTHS}", f"user\n{results(4, 9)}", EXCHANGE[1]]


def test_an_answer_of_names_and_arguments_beside_tools_is_calls():
    row = {"query": "cat?", "tools": '[{"name": "depth"}]', "answers": json.dumps([ELM, ASH])}
    assert read(row)[-1] == f"assistant\n{DEPTHS}"


@pytest.mark.parametrize("bay", ["榆湾🙂", "C:\\u6986", 'a "b"\x01'])
def test_arguments_lose_their_needless_escapes_and_nothing_else(bay):
    made = {"name": "depth", "arguments": {"bay": bay}}
    expected = f"assistant\n<tool_call>\n{json.dumps(made, ensure_ascii=False)}\n</tool_call>"
    for reply in (
        say("assistant", "", tool_calls=[made | {"arguments": json.dumps(made["arguments"])}]),
        say("assistant", f"<tool_call>\n{json.dumps(made)}\n</tool_call>"),
    ):
        assert read([ASKED, reply])[1] == expected


@pytest.mark.parametrize(
    "row",
    [
        [ASKED, say("assistant", "Hm.</think>dog.")],
        [ASKED, say("assistant", "<think><think>Hm.</think></think>dog.")],
        [ASKED, say("assistant", "<think>\n\n</think>\n\ndog.", reasoning_content="Hm.")],
        [ASKED, say("assistant", "<think>Hm.</think>dog.", reasoning_content="Hm.")],
        [ASKED, say("assistant", "dog.", thinking="<thinking>\nHm.\n</thinking>")],
        [ASKED, say("assistant", None, reasoning="Hm."), SAID],
        [ASKED, say("assistant", [{"type": "reasoning", "value": "Hm."}, {"type": "text", "value": "dog."}])],
        {"prompt": "cat?", "completion": "Hm.\n</think>\n\ndog."},
        {"prompt": "cat?", "reasoning": "Hm.</think>", "completion": "dog."},
        {
            "prompt": "<|im_start|>user\ncat?<|im_end|>\n<|im_start|>assistant\n<think>\n",
            "output": "<think>Hm.</think>dog.",
        },
    ],
)
def test_a_thought_is_one_whole_block(row):
    assert read(row) == [EXCHANGE[0], f"assistant\n{thought('Hm.')}dog."]


def test_verls_rows_are_tasks_whatever_their_extra_info_holds():
    row = {"prompt": [ASKED], "reward_model": {"ground_truth": "12"}, "extra_info": {"steps": "Add them up."}}
    task = Tasks().read(row | {"ability": "math"}, unused := UnusedKeys())
    assert (task.answer, set(unused)) == ("12", {"ability", "extra_info.steps"})
