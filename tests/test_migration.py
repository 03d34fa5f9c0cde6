"""A run of commit e1dcdfc on files that are now read differently goes on, in a new order of data.

`format_2_e1dcdfc_converted/` holds its data, its checkpoint of step 4, and its metrics for all ten steps. Never write
these again.
"""

import os
import shutil
from pathlib import Path

import pytest
import torch
from runs import assert_same_run, column
from safetensors.torch import load_file
from support import ROOT, corpus, mindling, write_jsonl

from mindling.train.run.data import WAS_MIGRATED
from mindling.train.run.identity import identity_of
from mindling.train.run.migration import READER_VERSION
from mindling.train.update import WeightUpdater

CHECKPOINT = Path("run/checkpoints/step-000004")


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests" / "format_2_e1dcdfc_converted", tmp_path / "project"))
    os.utime(CHECKPOINT, (0, 0))  # So that only its content can show that a file is as it was.


def resume(run="run", code=0):
    return mindling("pretrain", "--out_dir", run, "--resume", code=code).err


def test_it_keeps_its_weights_optimizer_schedule_and_history(monkeypatch):
    before, starts, update = {key: column(Path("run"), key) for key in ("loss", "lr")}, [], WeightUpdater.update

    def noting(self, batches, count):
        weights = sum(each.double().sum() for each in self.objective.parameters())
        starts.append((weights, {int(each["step"]) for each in self.optimizer.state.values()}))
        return update(self, batches, count)

    monkeypatch.setattr(WeightUpdater, "update", noting)
    said = resume()
    assert "it makes other rows of data/array.json, data/lines.txt, data/note.md and 1 more" in said
    assert "it also trains on data/film.srt" in said
    saved = sum(each.double().sum() for each in load_file(CHECKPOINT / "model.safetensors").values())
    assert torch.isclose(starts[0][0], saved) and starts[0][1] == {4}
    assert dict(column(Path("run"), "lr")) == pytest.approx(dict(before["lr"]))
    assert column(Path("run"), "loss")[:4] == before["loss"][:4]


def test_it_is_migrated_once_and_then_resumes_exactly():
    resume()
    shutil.copytree("run", "stopped", ignore=shutil.ignore_patterns("model", "best", "step-000010"))
    assert "differently" not in resume("stopped")
    assert_same_run(Path("stopped"), Path("run"))


@pytest.mark.parametrize("name", ["lines.txt", "array.json", "note.md", "table.csv", "rows.jsonl"])
def test_a_file_that_the_user_has_edited_or_removed_is_still_refused(name):
    file = Path("data", name)
    file.write_bytes(file.read_bytes().replace(b".", b"!", 1))
    assert "cannot be resumed" in resume(code=2)
    file.unlink()
    assert "cannot be resumed" in resume(code=2)


@pytest.mark.parametrize("name", ["more.jsonl", "more.txt"])
def test_and_so_is_one_that_the_user_has_added(name):
    write_jsonl(Path("data", name), [{"text": "New."}])
    assert "cannot be resumed" in resume(code=2)


def test_keys_that_a_new_run_would_have_to_dismiss_change_nothing(command, monkeypatch):
    def as_earlier(*arguments):
        identity = identity_of(*arguments) | {READER_VERSION: 2}
        return {name: value for name, value in identity.items() if name != WAS_MIGRATED}

    rows = [{"prompt": text, "output": "cat", "note": "It is not used."} for text in corpus(30, longest=3)]
    data = write_jsonl(Path("a.jsonl"), rows)
    words = command(Path("whole"), "sft", data_path=data, max_steps=4, save_interval=2, val_fraction=0)
    assert "ignore=note" in mindling(*words, code=2).err
    with monkeypatch.context() as patch:
        patch.setattr("mindling.train.data.rows.by_columns.ByColumns.must_use", lambda *_: False)
        patch.setattr("mindling.train.run.main.identity_of", as_earlier)
        mindling(*words)
    shutil.copytree("whole", "stopped", ignore=shutil.ignore_patterns("model", "step-000004"))
    assert "may train on more of the keys" in mindling("sft", "--out_dir", "stopped", "--resume").err
    assert_same_run(Path("stopped"), Path("whole"))
    assert "Finished: 5" in mindling("sft", "--out_dir", "stopped", "--resume", "--max_steps", 5).err


def test_a_run_on_a_file_that_had_to_be_mended_goes_on_when_the_user_says_so():
    before = column(Path("run"), "loss")
    with Path("data/lines.txt").open("a") as file:
        file.write("A mended line.\n")
    assert "--data_was_mended" in resume(code=2)
    mindling("pretrain", "--out_dir", "run", "--resume", "--data_was_mended")
    after = column(Path("run"), "loss")
    assert after[:4] == before[:4] and len(after) == len(before)
    assert "already finished" in resume()
