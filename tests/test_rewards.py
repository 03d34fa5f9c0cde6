"""What GRPO reads from a row, and what its built-in rewards make of a reply."""

import json

import pytest

from mindling.model.replies import ReplyReader
from mindling.tokenizer.turns import Chat
from mindling.train.data.rows.examples import BadRowError
from mindling.train.data.rows.tasks import Task, Tasks
from mindling.train.options.columns import Columns
from mindling.train.rollout.built_in_rewards import BUILT_IN
from mindling.train.rollout.episodes import Episode

ADD = {"name": "add", "parameters": {"properties": {"a": {}, "b": {}}, "required": ["a"]}}
ASKED, SAID = {"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "4"}


@pytest.mark.parametrize(
    ("row", "answer"),
    [
        ({"prompt": "2+2?"}, None),
        ({"text": "2+2?"}, None),
        ({"prompt": [ASKED], "answer": 4}, 4),
        ({"prompt": "2+2?", "answer": 0}, 0),
        ({"问题": "2+2?", "答案": "4"}, "4"),
        ({"problem": "2+2?", "solution": "Count on.", "answer": "4"}, "4"),
        ({"instruction": "2+2?", "input": "", "output": "4"}, "4"),
        ({"prompt": [ASKED], "reward_model": {"style": "rule", "ground_truth": "4"}}, "4"),
        ({"messages": [ASKED]}, None),
        ({"messages": [ASKED, SAID]}, "4"),
        ({"conversations": [ASKED, SAID | {"content": ""}]}, None),
        ({"conversations": [ASKED, SAID | {"content": ""}], "gt": ["4"]}, ["4"]),
        ({"conversations": [{"from": "human", "value": "2+2?"}, {"from": "gpt", "value": "4"}]}, "4"),
        ({"chosen": [ASKED, SAID], "rejected": [ASKED, SAID | {"content": "5"}]}, "4"),
        ({"text": "<|im_start|>user\n2+2?<|im_end|>\n<|im_start|>assistant\n4<|im_end|>"}, "4"),
    ],
)
def test_any_layout_gives_the_prompt_and_never_shows_the_answer(row, answer):
    task = Tasks().parse(row)
    assert ([(turn.role, turn.content) for turn in task.prompt.messages], task.answer) == ([("user", "2+2?")], answer)


@pytest.mark.parametrize("ending", [[], [SAID], [SAID | {"content": ""}]])
def test_earlier_turns_and_tools_stay_in_the_prompt(ending):
    system = {"role": "system", "content": "", "tools": json.dumps([ADD])}
    prompt = Tasks(tools=("{}",)).parse({"conversations": [system, ASKED, SAID, ASKED, *ending]}).prompt
    assert [turn.role for turn in prompt.messages[-3:]] == ["user", "assistant", "user"]
    assert list(map(json.loads, prompt.tools)) == [ADD]


def test_a_missing_answer_is_named_with_its_cure():
    tasks, row = Tasks(needs_answer="final_number"), {"prompt": "2+2?", "marking": {"right": "4"}}
    with pytest.raises(BadRowError, match=r"--columns answer=marking\.right"):
        tasks.parse(row)
    assert tasks.with_columns(Columns.parse(["answer=marking.right"])).parse(row).answer == "4"


def call(name="add", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.mark.parametrize(
    ("reward", "reply", "answer", "score"),
    [
        ("exact_answer", "<think>Rome?</think> paris.", "Paris", 1),
        ("exact_answer", "北京。", ["上海", "北京"], 1),
        ("exact_answer", "Paris or Rome", "Paris", 0),
        ("exact_answer", "-4", 4, 0),
        ("contains_answer", "答案是3.5和Paris.", ["3", "paris", "3.5", "par"], 0.5),
        ("final_number", "7 and 2, so 1,200.50.", "It is 3.\n#### 1200.5", 1),
        ("final_number", "是１２。", 12, 1),
        ("final_number", "是-3", -3, 1),
        ("final_number", "10-3", -3, 0),
        ("final_number", "12, or 13", 12, 0),
        ("final_number", "<think>12</think>no idea", 12, 0),
        ("final_number", "none", "none", 0),
        ("thinking_format", "<think>\nhm\n</think>\n\nyes", None, 1),
        ("thinking_format", "<think>\n\n</think>\n\nyes", None, 0),
        ("thinking_format", "<think>hm</think>", None, 0),
        ("thinking_format", "<think>hm</think>a</think>b", None, 0),
        ("tool_call", call(a=1) + call(a=1, b=2), None, 1),
        ("tool_call", call(b=2), None, 0),
        ("tool_call", call(a=1, c=2), None, 0),
        ("tool_call", call("other", a=1), None, 0),
        ("tool_call", call(a=1) + "<tool_call>{", None, 0),
        ("tool_call", "4", None, 0),
        ("length", "yes", None, 1),
        ("length", " ", None, 0),
        ("repetition", "one two three four", None, 1),
        ("repetition", "好的好的好的", None, 0.5),
    ],
)
def test_built_in_rewards(tokenizer, reward, reply, answer, score):
    assert earned(tokenizer, reward, reply, answer) == score


def earned(tokenizer, reward, reply, answer):
    task = Task(Chat((), (json.dumps({"type": "function", "function": ADD}),)), answer, {})
    episode = Episode(task, [1], turns=[ReplyReader(tokenizer, "").read_text(reply, final=True)], stopped=True)
    return BUILT_IN[reward](episode)


WORKED = "3 bags of 4 are 3*4=<<3*4=12>>12 plums.\n#### 12"


@pytest.mark.parametrize(
    ("reward", "answer", "right", "wrong"),
    [
        ("final_number", "3/4", ["0.75", "It is 6/8.", "75%", "¾", r"$\dfrac34$", "是四分之三。"], ["1/4", "4", "3/0"]),
        ("final_number", r"\frac{1}{3}", ["1/3", "答案是(1/3)", "3分之1"], ["2/3", "3", "0.3"]),
        ("final_number", r"-\frac{1}{2}", ["-0.5", r"\frac{-1}{2}", "负二分之一"], ["1/2", "2"]),
        ("final_number", "1(1/2)", ["1.5", "1 1/2", "1½", "1又1/2", "一又二分之一", "3/2"], ["1", "2", "1/2", "11/2"]),
        ("final_number", "24 m²", ["24", "24平方米", r"24\text{ m}^2", "24 m2"], ["2", "7 m²"]),
        ("final_number", 5, ["5.0", "共5个", "It is **5**.", "Step 2: 5", "+5"], ["−5", ".5", "-$5", "负5", "5万"]),
        ("final_number", 5, ["7 - 2 = 5", r"\boxed{5}, in 2 steps"], ["7 + 5", "2^5", "2⁵", r"\sqrt{5}", "5π", "4:5"]),
        ("final_number", 12, ["3加9等于十二。", "一共有十二个苹果", "12个，我们一起数"], ["7+5", "是二十", "1" * 5000]),
        ("final_number", 1, ["答案是一。"], ["我想一想", "是一样的", "一" * 400]),
        ("final_number", 100, ["先算12，100"], ["12,100"]),
        ("final_number", "25%", ["0.25", "百分之二十五", r"25\%"], ["25", "0.25%"]),
        ("final_number", 25, ["25%"], ["0.25"]),
        ("final_number", 30000, ["3万", "三万", "30,000", "3e4", "30 thousand"], ["3"]),
        ("final_number", 1e-7, ["0.0000001"], ["0.0000002", "7"]),
        ("final_number", 0.1 + 0.2, ["0.3"], ["3"]),
        ("final_number", "(1, 2)", ["It is (1,2).", "x = 1, y = 2"], ["(3, 2)", "(2, 1)", "2"]),
        ("final_number", "3小时20分", ["3 hours 20 minutes"], ["5小时20分"]),
        ("final_number", "3加9等于12。", ["12"], ["9"]),
        ("final_number", "2024-05-04", ["on 2024-05-04"], ["2024-04-05", "4", "2015"]),
        ("final_number", r"So $\boxed{2\sqrt{3}}$.", [r"It is $\sqrt{12}$.", "答案是2√3。"], ["3", r"\sqrt{3}"]),
        ("final_number", WORKED, ["12", "She has 12 plums.", WORKED], ["4"]),
        ("exact_answer", WORKED, ["12", WORKED], ["4", "11 or 12"]),
        ("exact_answer", 12.0, ["12", "十二", "12.00"], ["120", "-12"]),
        ("exact_answer", "x^2+1", ["1 + x²"], ["x^3+1"]),
        ("exact_answer", "5 m²", ["5 m^2"], ["5 m³", "5 m"]),
        ("exact_answer", "负责人", ["负责人。"], ["责人"]),
        ("contains_answer", 12.0, ["It is 12."], ["It is 1/12.", "12.5"]),
        ("contains_answer", "A", ["A is a fish.", "选A", "(a)"], ["B is a fish.", "A fish is B."]),
        ("contains_answer", "四川", ["在四川", "是四川。"], ["在云南"]),
        ("contains_answer", "negative", ["It is negative in tone."], ["It is - well - fine."]),
    ],
)
def test_answers_are_compared_by_value(tokenizer, reward, answer, right, wrong):
    scores = {reply: earned(tokenizer, reward, reply, answer) for reply in right + wrong}
    assert scores == dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)
