"""The generated sample, and the demo that trains on it."""

import hashlib
import json
import os
import re
import shlex
import subprocess
import sys

import pytest
from support import mindling

from mindling.commands.demo import quiz_questions
from mindling.sample import sample_rows
from mindling.sample.rows import questions
from mindling.sample.world import LANGUAGES
from mindling.train.data.rows.chats import Chats
from mindling.train.data.rows.documents import Documents
from mindling.train.data.rows.preferences import Preferences

FORMATS = {"pretrain": Documents(), "sft": Chats(), "dpo": Preferences()}


@pytest.fixture(scope="module")
def texts():
    """Everything that each stage reads. A bad row would raise."""
    return {
        stage: [text for row in sample_rows(stage) for text in row_format.texts(row_format.parse(row))]
        for stage, row_format in FORMATS.items()
    }


def test_the_sample_is_the_same_in_another_process_and_needs_no_torch():
    code = "import sys; from mindling.sample import *; print(ascii(sample_rows('dpo')), 'torch' in sys.modules)"
    other = subprocess.run([sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": "1"}, capture_output=True)
    assert other.stdout.decode().strip() == f"{sample_rows('dpo')!a} False"


def test_held_back_questions_are_in_no_stage_and_the_others_are_trained(texts):
    everything = "\n".join({text for stage in texts.values() for text in stage}).lower()
    subjects = [(topic, subject) for language in LANGUAGES for topic in language.topics for subject in topic.facts]
    held_back = [question for each in subjects for question in questions(*each, held_back=True)]
    assert [question.text for question in held_back if "\n" + question.text[:-1].lower() in everything] == []
    assert [q.text for q in quiz_questions(held_back=True) if q.text[:-1].lower() in everything] == []
    assert all(f"user\n{question.text}" in texts["sft"] for question in quiz_questions(held_back=False))


def test_the_chats_of_the_first_release_are_still_the_first_rows():
    """A stored run on the sample can only be resumed if they are."""
    rows = json.dumps(sample_rows("sft")[:8000]).encode()
    assert hashlib.sha256(rows).hexdigest()[:16] == "b7087baf0a155756"


@pytest.mark.slow
def test_the_demo_learns(tmp_path):
    """On its defaults it gets all ten. Another processor rounds differently, which may cost one or two."""
    out = mindling("demo", "--out_dir", tmp_path / "demo").out
    assert int(re.search(r"(\d+) of 10 answers are right", out)[1]) >= 8


def test_the_demo_asks_the_model_that_it_trained(tmp_path, monkeypatch):
    """Two updates teach nothing, so a right answer could only have come from somewhere else."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs" / "demo-1").mkdir(parents=True)
    out = mindling("demo", "--max_steps", 2).out
    assert re.findall(r"(\d+) of 10 answers are right", out) == ["0"]
    *_, chat, flag, model = shlex.split(out.partition("To go on chatting:")[2].split("\n")[2])
    assert (chat, tmp_path / model) == ("chat", tmp_path / "runs" / "demo-2" / "sft")
    assert "tokens/s" in mindling(chat, flag, model, "--prompt", "Hello!", "--max_new_tokens", 2).err
    assert "法国的首都是哪里？" in (tmp_path / "runs" / "demo-2" / "report.html").read_text(encoding="utf-8")
    assert "not empty" in mindling("demo", "--out_dir", "runs", code=2).err
