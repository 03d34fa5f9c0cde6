"""A run and a plan that commit 7bf411b began on documents, which are now read by other libraries, go on.

`format_2_7bf411b/word_file/` was stored in the folder /project. Its run was killed after its checkpoint of step 4. So
was the last step of its plan, whose folder of documents has two that are now refused. Never write these again.
"""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
from runs import Process, column
from support import ROOT, contents, mindling
from teacher_server import TeacherServer

LATER = 4e9


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    stored = ROOT / "tests" / "format_2_7bf411b" / "word_file"
    monkeypatch.chdir(project := shutil.copytree(stored, tmp_path / "project"))
    for config in project.rglob("config.toml"):
        config.write_text(config.read_text().replace("/project", project.as_posix()))
    for path in project.rglob("*"):
        os.utime(path)  # Git keeps no times.


@pytest.fixture
def teacher():
    with TeacherServer() as server:
        for file in (Path("plan.toml"), Path("out/plan.json")):
            file.write_text(re.sub(r"http://127[\d.:]+/v1", server.url, file.read_text()))
        yield server


def resume(run, *flags, code=0):
    return mindling("pretrain", "--out_dir", run, "--resume", *flags, code=code).err


def test_a_run_on_a_word_file_goes_on_with_its_weights_and_history():
    before = column(Path("run"), "loss")
    assert re.search(r"it makes other rows of \S*handbook.docx. The run keeps its weights", resume("run"))
    after = column(Path("run"), "loss")
    assert after[:4] == before[:4] and [step for step, _ in after] == list(range(1, 13))
    assert after[-1][1] < before[0][1] - 0.5
    assert "already finished" in resume("run")


def test_a_run_does_without_the_documents_that_are_now_refused():
    said = resume("out/more")
    assert re.search(r"no longer trains on \S*notice.odt, \S*scan.pdf; it makes other rows of \S*piers.docx", said)
    assert column(Path("out/more"), "loss")[-1][0] == 12


def test_a_document_that_was_edited_since_needs_the_users_word():
    shutil.copy("documents/piers.docx", "handbook.docx")
    os.utime("handbook.docx", (LATER, LATER))
    assert "--data_was_mended" in resume("run", code=2)
    assert "Finished: 12" in resume("run", "--data_was_mended")


def test_a_run_goes_on_with_its_document_saved_in_another_format():
    Path("handbook.docx").rename("saved again.docx")
    assert "Finished: 12" in resume("run", "--data_path", "saved again.docx", "--data_was_mended")


def test_a_plan_keeps_its_finished_steps_and_does_the_rest(teacher):
    finished = {name: contents(Path("out", name)) for name in ("synthesize", "tokenizer", "pretrain")}
    Process(["run", "plan.toml"]).wait()
    assert {name: contents(Path("out", name)) for name in finished} == finished and not teacher.requests
    assert all(step["finished"] for step in json.loads(Path("out/plan.json").read_text())["steps"].values())
    assert "has 0 steps to run" in mindling("run", "plan.toml", "--dry_run").err


@pytest.mark.parametrize("changed", ["documents/piers.docx", "documents"])
def test_a_plan_still_notices_a_document_that_was_edited_or_removed(teacher, changed):
    os.utime(changed, (LATER, LATER))
    assert "[synthesize] has changed since it ran" in mindling("run", "plan.toml", code=2).err
