"""Runs stored in checkpoint format 1, which every later version must open and resume. Never write them again.

`format_1/` holds an fp16 pretraining run and a LoRA run on top of it, both killed after step 4, with their paths made
relative. Each `STAGE-unbroken.json` has the figures of the same run left alone for all ten steps.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from runs import column, rows
from support import ROOT, mindling

from mindling.model.folder import load_model

STAGES = ["pretrain", "sft"]


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests" / "format_1", tmp_path / "copy"))


@pytest.mark.parametrize("stage", STAGES)
def test_a_stored_run_resumes_as_if_it_had_never_stopped(stage):
    mindling(stage, "--out_dir", stage, "--resume")
    assert [(row["event"], row["step"]) for row in rows(Path(stage), "event")] == [("resume", 4)]
    for key, expected in json.loads(Path(f"{stage}-unbroken.json").read_text()).items():
        # Other processors round differently. Losing the optimizer's state moves the loss by far more than this.
        assert [value for _, value in column(Path(stage), key)] == pytest.approx(expected, abs=2e-3), key


@pytest.mark.parametrize("stage", STAGES)
def test_a_stored_run_opens_as_a_model(stage):
    loaded, folder = load_model(stage), f"{stage}/checkpoints/step-000004"
    ids = loaded.tokenizer.encode("the cat sees 小鸟")
    assert (
        ids
        == transformers.AutoTokenizer.from_pretrained(folder)("the cat sees 小鸟", add_special_tokens=False).input_ids
    )
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([ids])).logits
    torch.testing.assert_close(loaded.model(torch.tensor([ids])), expected, atol=1e-4, rtol=0)
    assert [record["stage"] for record in loaded.stages] == STAGES[: STAGES.index(stage) + 1]


def test_a_stored_adapter_opens_as_the_merged_model():
    folder, ids = "sft/checkpoints/step-000004", torch.arange(20)[None]
    adapted, merged, base = (load_model(name).model(ids) for name in (f"{folder}/adapter", folder, "pretrain"))
    torch.testing.assert_close(adapted, merged, atol=1e-5, rtol=0)
    assert (adapted - base).abs().max() > 1e-2
