"""Runs stored in each checkpoint format, which every later version must open and resume. Never write them again.

Each `format_N/` holds an fp16 pretraining run and a LoRA run on top of it, both killed with their newest checkpoint at
step 4, and with their paths made relative. Each `STAGE-unbroken.json` has the figures of the same run left alone for
all ten steps. In format 2, the pretraining data has a long document, and the kill came just after a rollback.
"""

import json
import os
import shutil
from pathlib import Path

import pyarrow.feather
import pytest
import torch
import transformers
from runs import assert_same_run, column, rows
from support import ROOT, corpus, mindling, write_jsonl

from mindling.model.folder import load_model

STAGES = ["pretrain", "sft"]


@pytest.fixture(autouse=True, params=["format_1", "format_2"])
def in_a_copy(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests" / request.param, tmp_path / "copy"))


@pytest.mark.parametrize("stage", STAGES)
def test_a_stored_run_resumes_as_if_it_had_never_stopped(stage):
    mindling(stage, "--out_dir", stage, "--resume")
    assert [(row["event"], row["step"]) for row in rows(Path(stage), "event")][-1] == ("resume", 4)
    for key, expected in json.loads(Path(f"{stage}-unbroken.json").read_text()).items():
        found = column(Path(stage), key)
        if key == "val_loss":  # Today's curve has more points. Those of the time were at the ends of epochs and runs.
            epochs = {step: int(epoch) for step, epoch in column(Path(stage), "epoch")}
            found = [(step, loss) for step, loss in found if step in (0, 10) or epochs[step] > epochs.get(step - 1, 0)]
        # Other processors round differently. Losing the optimizer's state moves the loss by far more than this.
        assert [value for _, value in found] == pytest.approx(expected, abs=2e-3), key


@pytest.mark.parametrize("stage", STAGES)
def test_a_stored_run_opens_as_a_model(stage):
    loaded = load_model(stage)
    folder = str(loaded.folder)
    ids = loaded.tokenizer.encode("the cat sees 小鸟")
    assert (
        ids
        == transformers.AutoTokenizer.from_pretrained(folder)("the cat sees 小鸟", add_special_tokens=False).input_ids
    )
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)  # This also opens an adapter, through peft.
    expected = theirs(torch.tensor([ids])).logits
    torch.testing.assert_close(loaded.model(torch.tensor([ids])), expected, atol=1e-4, rtol=0)
    assert [record["stage"] for record in loaded.stages] == STAGES[: STAGES.index(stage) + 1]


def test_a_stored_adapter_opens_as_the_merged_model():
    folder, ids = "sft/checkpoints/step-000004", torch.arange(20)[None]
    adapted, merged, base = (load_model(name).model(ids) for name in (f"{folder}/adapter", folder, "pretrain"))
    torch.testing.assert_close(adapted, merged, atol=1e-5, rtol=0)
    assert (adapted - base).abs().max() > 1e-2


def test_a_run_that_began_without_cutting_long_documents_goes_on_without(tmp_path, command, monkeypatch):
    data = write_jsonl(tmp_path / "d.jsonl", [{"text": text} for text in [*corpus(60), " ".join(corpus(90, seed=1))]])
    with monkeypatch.context() as patch:
        patch.setattr("mindling.train.run.data.piece_size", lambda *_: None)
        for name in ("whole", "stopped"):
            mindling(*command(tmp_path / name, data_path=data, max_steps=12, save_interval=4))
    for later in ("model", "checkpoints/step-000008", "checkpoints/step-000012"):
        shutil.rmtree(tmp_path / "stopped" / later)
    mindling("pretrain", "--out_dir", tmp_path / "stopped", "--resume")
    assert_same_run(tmp_path / "stopped", tmp_path / "whole")


@pytest.mark.parametrize("stage", STAGES)
def test_a_run_of_the_first_reader_is_migrated_if_its_folder_now_reads_differently(stage):
    """The stored runs get a folder, of which today's reader takes just the file that theirs did not."""
    folder, name = Path(stage), {"pretrain": "text.jsonl", "sft": "chats.jsonl"}[stage]
    Path("data").mkdir()
    Path(name).rename("data/test.jsonl")
    columns = {"pretrain": ["text"], "sft": ["question", "answer"]}[stage]
    pyarrow.feather.write_feather(pyarrow.table(dict.fromkeys(columns, corpus(40, longest=3))), "data/notes.arrow")
    os.utime("data/notes.arrow", (0, 0))
    config = folder / "config.toml"
    config.write_text(config.read_text().replace(name, "data"))
    assert "--columns was []" in mindling(stage, "--out_dir", stage, "--resume", "--columns", "label=", code=2).err
    said = mindling(stage, "--out_dir", stage, "--resume").err
    assert "it no longer trains on data/test.jsonl; it also trains on data/notes.arrow" in said
    assert [step for step, _ in column(folder, "loss")] == list(range(1, 11))
