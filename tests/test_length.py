"""A reply keeps its end token: the length is fitted to the chats, or refused if it is far too short."""

import re
import shutil

import pytest
from runs import assert_same_run, column
from support import mindling, write_jsonl

from mindling.model.folder import load_model
from mindling.train.options.settings import saved_settings

OPEN = {"max_seq_len": None, "batch_size": None, "accumulation_steps": None, "epochs": 1}


@pytest.fixture
def long_replies(tmp_path):
    rows = [{"prompt": f"cat {n}", "chosen": "dog " * 600, "rejected": "old"} for n in range(6)]
    chats = [{"prompt": row["prompt"], "response": row["chosen"]} for row in rows]
    return {"sft": write_jsonl(tmp_path / "sft.jsonl", chats), "dpo": write_jsonl(tmp_path / "dpo.jsonl", rows)}


@pytest.mark.parametrize("stage", ["sft", "dpo"])
def test_with_no_length_given_every_reply_is_trained_to_its_end(command, tmp_path, long_replies, tokenizer, stage):
    words = command(run := tmp_path / "run", stage, data_path=long_replies[stage], save_interval=2, **OPEN)
    mindling(*words)
    replies = ["dog " * 600, "old"][: 1 if stage == "sft" else 2]
    assert column(run, "tokens")[-1][1] == 6 * sum(len(tokenizer.encode(reply)) + 1 for reply in replies)
    assert saved_settings(run)["max_seq_len"] == load_model(run).model.config.max_position_embeddings == 640

    whole = shutil.copytree(run, tmp_path / "whole")
    for later in ("model", "checkpoints/step-000006"):
        shutil.rmtree(run / later)
    mindling(*words, "--resume")
    assert_same_run(run, whole)
    assert load_model(run).model.config.max_position_embeddings == 640


def test_a_micro_batch_keeps_its_positions(command, tmp_path, long_replies):
    mindling(*command(tmp_path / "run", "sft", data_path=long_replies["sft"], max_steps=1, **OPEN | {"epochs": None}))
    assert saved_settings(tmp_path / "run")["batch_size"] == 16 * 512 // 640


def test_a_rare_long_chat_does_not_set_the_length(command, tmp_path):
    rows = [{"prompt": f"cat {n}", "response": "dog " * (1 if n else 900)} for n in range(200)]
    mindling(*command(tmp_path / "run", "sft", data_path=write_jsonl(tmp_path / "d.jsonl", rows), max_steps=1, **OPEN))
    assert saved_settings(tmp_path / "run")["max_seq_len"] == 512


@pytest.mark.parametrize("stage", ["sft", "dpo"])
def test_a_given_length_that_cuts_many_is_refused_with_one_that_serves(
    command, inspector, tmp_path, long_replies, stage
):
    said = mindling(*command(tmp_path / "run", stage, data_path=long_replies[stage], max_seq_len=512), code=2).err
    assert "would not learn to stop" in said and not (tmp_path / "run").exists()
    assert "would not learn to stop" in inspector.refusal(long_replies[stage], "--max_seq_len", 512)
    for cure in (re.search(r"Raise (--max_seq_len) to (\d+)", said).groups(), ()):
        assert inspector.report(long_replies[stage], *cure)["truncated"] == 0
