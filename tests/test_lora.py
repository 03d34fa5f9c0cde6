"""LoRA: the base stays as it was, and peft, transformers and our own loader agree on the result."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from consumers import with_template
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors.torch import load_file
from support import ROOT, corpus, mindling, tiny_model, write_jsonl
from transformers import AutoModelForCausalLM

from mindling.locate import portable_name
from mindling.model.folder import load_model, save_model
from mindling.model.lora import adapter_off, add_lora, load_adapter, train_tokens
from mindling.tokenizer.chat import ChatFormat

IDS = torch.arange(3, 43).view(2, 20)
SETTINGS = {"sft": ("--lora_alpha", 6, "--lora_targets", "q_proj", "down_proj"), "dpo": ()}


@pytest.fixture(scope="module", params=SETTINGS)
def run(request, tmp_path_factory, base_model):
    stage, folder = request.param, tmp_path_factory.mktemp("lora")
    answers = {"completion": "green bird"} if stage == "sft" else {"chosen": "green bird", "rejected": "小猫"}
    data = write_jsonl(folder / "data.jsonl", [{"prompt": text} | answers for text in corpus(40, longest=5)])
    flags = ("--max_steps", 6, "--batch_size", 4, "--accumulation_steps", 1, "--max_seq_len", 64, "--num_threads", 1)
    lora = ("--lora_rank", 4, "--learning_rate", 2e-2, *SETTINGS[stage])
    mindling(stage, "--model", base_model, "--data_path", data, "--out_dir", folder / "run", *flags, *lora)
    return folder / "run"


def adapter_config(run):
    return json.loads((run / "adapter" / "adapter_config.json").read_text())


def test_the_flags_reach_the_adapter(run):
    config, stage = adapter_config(run), load_model(run).stages[-1]["stage"]
    assert (config["r"], config["lora_alpha"], len(config["target_modules"])) == {"sft": (4, 6, 2), "dpo": (4, 8, 7)}[
        stage
    ]


def test_the_result_is_the_unchanged_base_plus_the_adapter(run, base_model):
    base, merged = load_file(base_model / "model.safetensors"), load_file(run / "model" / "model.safetensors")
    adapter, config = load_file(run / "adapter" / "adapter_model.safetensors"), adapter_config(run)
    assert merged.keys() == base.keys()
    for name, weight in base.items():
        if name.split(".")[-2] in config["target_modules"]:
            a, b = (adapter[f"base_model.model.{name.removesuffix('.weight')}.lora_{x}.weight"] for x in "AB")
            assert b.abs().max() > 1e-3
            torch.testing.assert_close(
                merged[name] - b @ a * config["lora_alpha"] / config["r"], weight, rtol=0, atol=1e-7
            )
        else:
            changed = (merged[name] != weight).reshape(len(weight), -1).any(dim=1).nonzero().flatten().tolist()
            assert changed == config["trainable_token_indices"].get(name.split(".")[-2], [])


def test_only_the_adapter_has_optimizer_state(run):
    state = load_file(run / "checkpoints" / "step-000006" / "training_state.safetensors")
    weights = {key.split("/")[1] for key in state if key.startswith("optimizer/")}
    assert all(".lora_" in name for name in weights)
    assert len(weights) == len(load_file(run / "adapter" / "adapter_model.safetensors"))


@torch.no_grad()
def test_peft_and_the_merged_model_give_our_logits(run, base_model):
    ours = load_model(base_model).model
    before = ours.logits(ours.hidden_states(IDS))
    load_adapter(run / "adapter", ours)
    expected = ours.logits(ours.hidden_states(IDS))
    assert (expected - before).abs().max() > 0.01

    peft = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base_model), run / "adapter")
    merged, by_adapter = AutoModelForCausalLM.from_pretrained(run / "model"), load_model(run / "adapter").model
    for logits in (peft(IDS).logits, merged(IDS).logits, by_adapter.logits(by_adapter.hidden_states(IDS))):
        torch.testing.assert_close(logits, expected, rtol=0, atol=1e-5)


def test_peft_finds_the_base_by_itself_after_its_run_has_gone_on(tmp_path, command):
    mindling(*command(tmp_path / "base", max_steps=1))
    mindling(*command(run := tmp_path / "run", "sft", model=tmp_path / "base", lora_rank=2, max_steps=2))
    mindling("pretrain", "--out_dir", tmp_path / "base", "--resume", "--max_steps", 3)
    theirs = AutoPeftModelForCausalLM.from_pretrained(run / "adapter")
    torch.testing.assert_close(theirs(IDS).logits, load_model(run).model(IDS), rtol=0, atol=1e-5)


@pytest.mark.parametrize("base", ["a run", "a model folder"])
def test_an_adapter_loads_after_its_project_has_moved(tmp_path, command, base_model, base):
    model = tmp_path / "old/models/run"  # The same name as the adapter's own run, which is no base for it.
    mindling(*command(model, max_steps=1)) if base == "a run" else shutil.copytree(base_model, model)
    mindling(*command(tmp_path / "old/runs/run", "sft", model=model, lora_rank=2, max_steps=2))
    run = (tmp_path / "old").rename(tmp_path / "new") / "runs/run"
    merged = load_model(run).model(IDS)
    shutil.rmtree(run / "model")
    for name in (run, run / "adapter"):
        assert torch.equal(load_model(name).model(IDS), merged)
    mindling("sft", "--out_dir", run, "--resume", "--max_steps", 3)


def test_a_stored_adapter_loads_after_its_project_has_moved(tmp_path):
    project = shutil.copytree(ROOT / "tests/format_2_e1dcdfc", tmp_path / "moved")
    base = AutoModelForCausalLM.from_pretrained(project / "pretrain/checkpoints/step-000004")
    theirs = PeftModel.from_pretrained(base, project / "sft/checkpoints/step-000005/adapter")
    torch.testing.assert_close(load_model(project / "sft").model(IDS), theirs(IDS).logits, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("tied", "has_template"), [(True, False), (False, True)])
def test_an_end_token_that_has_twins_is_learned(tmp_path, tokenizer, tied, has_template):
    model, end = tiny_model(tokenizer.vocab_size, tie_word_embeddings=tied), tokenizer.end_id
    with torch.no_grad():
        model.output_weight.mul_(20)
        model.output_weight[200:216] = model.output_weight[end]  # As in a base model that has never met any of them.
    save_model(tmp_path / "base", model, with_template(tokenizer) if has_template else tokenizer)
    data = write_jsonl(tmp_path / "a.jsonl", [{"question": "the cat?", "answer": "green bird"}])
    flags = ("--lora_rank", 4, "--max_steps", 60, "--learning_rate", 0.02, "--out_dir", run := tmp_path / "run")
    mindling("sft", "--model", tmp_path / "base", "--data_path", data, *flags)

    prompt = ChatFormat.of(tokenizer).prompt_ids([{"role": "user", "content": "the cat?"}])
    ids = torch.tensor([prompt + tokenizer.encode("green bird")])
    ours, theirs = load_model(run).model(ids), AutoPeftModelForCausalLM.from_pretrained(run / "adapter")(ids).logits
    assert ours[0, -1].softmax(dim=0)[end] > 0.9  # With a frozen row, it could not pass 1 in 17.
    torch.testing.assert_close(theirs, ours, rtol=0, atol=1e-4)
    trained = adapter_config(run)["trainable_token_indices"]
    assert len(trained) == (1 if tied else 2) and (trained["embed_tokens"] == [end]) == has_template


def test_an_adapter_that_is_switched_off_leaves_the_base(base_model):
    model = load_model(base_model).model
    before = model(IDS)
    add_lora(model, 2, 4, ["q_proj"])
    train_tokens(model, {"embed_tokens": [5]})
    torch.nn.init.ones_(model.embed_tokens.lora_rows)
    with adapter_off(model):
        assert torch.equal(model(IDS), before)
    assert not torch.allclose(model(IDS), before)


@pytest.mark.parametrize("working_folder", ["home/ada/project", "elsewhere"])
def test_an_adapter_does_not_name_its_user(tmp_path, monkeypatch, command, base_model, working_folder):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home/ada"))
    base = shutil.copytree(base_model, tmp_path / "home/ada/project/models/base")
    (tmp_path / working_folder).mkdir(exist_ok=True)
    monkeypatch.chdir(tmp_path / working_folder)
    mindling(*command("runs/run", "sft", model=base, lora_rank=2, max_steps=2))
    expected = load_model("runs/run").model(IDS)
    assert not [file for file in Path("runs/run").rglob("adapter/*.json") if "ada/" in file.read_text("utf-8")]
    shared = shutil.copytree("runs/run/adapter", tmp_path / "shared")
    assert torch.equal(load_model(shared).model(IDS), expected)

    if working_folder != "elsewhere":
        monkeypatch.chdir(tmp_path)
        monkeypatch.chdir((tmp_path / working_folder).rename(tmp_path / "moved"))
        theirs = AutoPeftModelForCausalLM.from_pretrained("runs/run/adapter")
        torch.testing.assert_close(theirs(IDS).logits, expected, rtol=0, atol=1e-5)


def test_a_base_in_the_hubs_cache_is_named_by_its_id(tmp_path):
    assert portable_name(str(tmp_path / "hub/models--lab--tiny-1.5b/snapshots/93efa2f0")) == "lab/tiny-1.5b"
