"""Questions that are spelled anew in each epoch."""

import shutil

import numpy as np
from runs import assert_same_run, column
from support import mindling, write_jsonl

from mindling.tokenizer.turns import Chat, Message
from mindling.train.data.rows.prompt_noise import with_noise
from mindling.train.options.settings import saved_settings

ANSWERS = {"ferry": "It leaves the pier at noon.", "cafe": "It is on the upper deck."}
WORDINGS = ("Where is the {}?", "Tell me about the {}, please", "Any news of your {}?", "{} details wanted")
FAQ = [(wording.format(topic), answer) for topic, answer in ANSWERS.items() for wording in WORDINGS]


def chat(*turns, system=()):
    return Chat((*system, *(Message(("user", "assistant")[at % 2], text) for at, text in enumerate(turns))))


def test_only_the_question_changes_and_it_is_never_empty():
    system = (Message("system", "Be brief."),)
    chats = [chat(*row, system=system) for row in [*FAQ, ("Hi", "Hello.")]] * 30
    noisy = with_noise(chats, 0.5, np.random.RandomState(0))
    assert [each.messages[::2] for each in noisy] == [each.messages[::2] for each in chats]
    assert all(each.messages[1].content.strip() for each in noisy)
    assert 0.1 < np.mean([a == b for a, b in zip(chats, noisy, strict=True)]) < 0.3


def test_chinese_gets_no_spaces():
    chats = [chat("渡轮几点开？", "中午从码头出发。"), chat("咖啡厅在哪里", "在上层甲板。")] * 20
    questions = {each.messages[0].content for each in with_noise(chats, 0.2, np.random.RandomState(0))}
    assert len(questions) > 10 and " " not in "".join(questions)


def test_sums_and_conversations_stay_as_they_are():
    chats = [chat("What is 7 minus 2?", "Five."), chat("Who is she?", "Ada.", "And he?", "Alan.")] * 20
    assert with_noise(chats, 0.5, np.random.RandomState(0)) == chats


def test_a_reworded_faq_gets_noise_by_default_and_resumes_exactly(tmp_path, command):
    data = write_jsonl(tmp_path / "faq.jsonl", [{"question": question, "answer": answer} for question, answer in FAQ])
    flags = {"data_path": data, "max_steps": 8, "save_interval": 4, "max_seq_len": 128}
    mindling(*command(whole := tmp_path / "whole", "sft", **flags))
    mindling(*command(plain := tmp_path / "plain", "sft", prompt_noise=0.0, **flags))
    assert [saved_settings(run)["prompt_noise"] for run in (whole, plain)] == [0.2, 0]
    assert column(whole, "loss") != column(plain, "loss")

    resumed = shutil.copytree(whole, tmp_path / "resumed")
    for later in (resumed / "model", max((resumed / "checkpoints").glob("step-*"))):
        shutil.rmtree(later)
    mindling(*command(resumed, "sft", **flags), "--resume")
    assert_same_run(whole, resumed)
