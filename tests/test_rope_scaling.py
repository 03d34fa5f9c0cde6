"""`--rope_scaling_factor`, in each command that takes it."""

import json
import shutil

import pytest
import torch
import transformers
from consumers import lively_model
from peft import AutoPeftModelForCausalLM
from runs import assert_same_run
from support import mindling

from mindling.model.folder import load_model, save_model

IDS = torch.randint(3, 300, (1, 250), generator=torch.Generator().manual_seed(0))
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 100.0}


@pytest.fixture
def short(tmp_path, tokenizer):
    save_model(tmp_path / "short", lively_model(max_position_embeddings=64, rope_theta=100.0), tokenizer)
    return tmp_path / "short"


def stretched_by_transformers(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, rope_parameters=dict(YARN), max_position_embeddings=256
    )


def test_generating_evaluating_and_exporting(short, tmp_path, tokenizer, text_file):
    theirs, flag = stretched_by_transformers(short), ["--rope_scaling_factor", 4]
    mindling("export", "--model", short, "--out", tmp_path / "long", *flag)
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "long")
    for logits in (exported(IDS).logits, load_model(tmp_path / "long").model(IDS)):
        torch.testing.assert_close(logits, theirs(IDS).logits, atol=1e-3, rtol=0)
    assert exported.config.max_position_embeddings == 256
    ids = torch.tensor([[1, *tokenizer.encode(prompt := " ".join(["the cat sees"] * 30))]])
    expected = tokenizer.decode(theirs.generate(ids, max_new_tokens=8, do_sample=False)[0, ids.shape[1] :].tolist())
    words = ["generate", "--model", short, "--prompt", prompt, "--temperature", 0, "--max_new_tokens", 8]
    assert mindling(*words, *flag).out[:-1] == expected.rstrip("\ufffd") != mindling(*words).out[:-1]
    losses = [
        mindling("eval", "--data_path", text_file, "--json", "--max_seq_len", 256, "--model", *model).json()["loss"]
        for model in ([short, *flag], [tmp_path / "long"], [tmp_path / "long", "--rope_scaling_factor", 1], [short])
    ]
    assert losses[0] == losses[1] != losses[2] == losses[3]


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_training_keeps_it_through_a_resume_and_in_every_result(command, short, tmp_path, lora_rank):
    settings = {"model": short, "rope_scaling_factor": 4, "lora_rank": lora_rank, "max_steps": 4, "save_interval": 2}
    mindling(*command(tmp_path / "whole", "sft", **settings))
    run = shutil.copytree(tmp_path / "whole", tmp_path / "stopped")
    for later in ("model", "checkpoints/step-000004"):
        shutil.rmtree(run / later)
    assert "was 4.0" in mindling("sft", "--out_dir", run, "--resume", "--rope_scaling_factor", 2, code=2).err
    mindling("sft", "--out_dir", run, "--resume")
    assert_same_run(run, tmp_path / "whole")
    assert YARN.items() <= json.loads((run / "model/config.json").read_text())["rope_parameters"].items()
    checkpoint = load_model(run / "checkpoints/step-000004").model(IDS)
    torch.testing.assert_close(checkpoint, stretched_by_transformers(run / "model")(IDS).logits, atol=1e-3, rtol=0)


def test_peft_loads_an_adapter_stretched(command, short, tmp_path):
    mindling(*command(run := tmp_path / "run", "sft", model=short, rope_scaling_factor=4, lora_rank=2, max_steps=2))
    theirs = AutoPeftModelForCausalLM.from_pretrained(run / "adapter")
    torch.testing.assert_close(theirs(IDS).logits, load_model(run).model(IDS), atol=1e-3, rtol=0)


def test_wrong_uses_are_refused(command, short, tmp_path):
    assert "from 1 to" in mindling("generate", "--model", short, "--rope_scaling_factor", 0.5, code=2).err
    assert "trained --model" in mindling(*command(tmp_path / "run", rope_scaling_factor=2), code=2).err


def test_an_imported_minimind_is_stretched_from_its_trained_length(tmp_path, tokenizer):
    save_model(tmp_path, lively_model(max_position_embeddings=32768), tokenizer, [{"stage": "import"}])
    config = load_model(tmp_path, rope_scaling_factor=4).model.config
    assert (config.rope_scaling.original_max_position_embeddings, config.max_position_embeddings) == (2048, 8192)


def test_a_trained_length_at_the_top_of_a_config_is_read_as_transformers_reads_it(short):
    settings = json.loads((short / "config.json").read_text())
    changes = {"rope_parameters": YARN, "original_max_position_embeddings": 32}
    (short / "config.json").write_text(json.dumps(settings | changes))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(short)
    torch.testing.assert_close(load_model(short).model(IDS), theirs(IDS).logits, atol=1e-3, rtol=0)
