"""A tuned model is asked as it was taught: with its system prompt, and with a switch for its thoughts."""

import json
import shutil

import pytest
from runs import assert_same_run
from support import ENGLISH, mindling, write_jsonl
from transformers import AutoTokenizer, GenerationConfig, pipeline

from mindling.commands.running import sampling_for
from mindling.model.folder import load_model
from mindling.model.sampling import Sampling
from mindling.train.report.verdict import read_verdict

PIP = 'You are "Pip", {{ 7*7 }} \\ 小猫.\nBe brief.'


def row(question, answer, system=None, **more):
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer, **more}]
    return {"messages": [{"role": "system", "content": system}] * (system is not None) + turns}


def tune(base, folder, rows, *flags, stage="sft"):
    data, run = write_jsonl(folder / f"{stage}.jsonl", rows), folder / stage
    usual = ("--batch_size", 4, "--accumulation_steps", 1, "--learning_rate", 0.01, "--num_threads", 1)
    return run, mindling(stage, "--model", base, "--data_path", data, "--out_dir", run, *usual, *flags).err


def reply(model, question, *flags):
    return mindling("chat", "--model", model, "--prompt", question, "--temperature", 0, *flags).out.strip()


def test_a_system_prompt_that_every_row_has_goes_wherever_the_model_goes(tmp_path, base_model):
    answers = {"cat?": "the river", "the old dog runs?": "绿色的房子"}
    run, said = tune(
        base_model, tmp_path, [row(*pair, PIP) for pair in answers.items()], "--max_steps", 70, "--learning_rate", 0.005
    )
    assert "becomes the model's default" in said and "repeats 2 of 2" in read_verdict(run).finding
    assert {question: reply(run, question) for question in answers} == answers

    mindling("export", "--model", run, "--out", tmp_path / "hf")
    theirs, question = pipeline("text-generation", str(tmp_path / "hf")), [{"role": "user", "content": "cat?"}]
    assert theirs(question, do_sample=False)[0]["generated_text"][-1]["content"] == answers["cat?"]
    assert theirs.tokenizer.apply_chat_template(question, tokenize=False).startswith(f"<|im_start|>system\n{PIP}<|")
    other = theirs.tokenizer.apply_chat_template(row("a", "b", "other")["messages"], tokenize=False)
    assert "Pip" not in other
    mindling("export", "--model", run, "--format", "gguf", "--out", tmp_path / "a.gguf")
    assert "Pip" in (tmp_path / "Modelfile").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("systems", "default", "note"),
    [(["a", "a"], "a", "becomes"), (["a", None], None, None), (["a", "b"], None, "they differ")],
)
def test_pairs_too_and_only_if_all_agree(tmp_path, base_model, systems, default, note):
    pairs = [
        {"chosen": row("q", "cat", each)["messages"], "rejected": row("q", "dog", each)["messages"]} for each in systems
    ]
    run, said = tune(base_model, tmp_path, pairs, "--max_steps", 1, stage="dpo")
    assert load_model(run).chat_format.default_system == default
    assert note in said if note else "system prompt" not in said


def test_a_model_that_is_taught_some_thoughts_thinks_only_when_it_is_told_to(tmp_path, base_model):
    rows = [row("cat?", "the river"), row("cat?", "a dog", reasoning_content="old bird"), row("dog?", "green")]
    run, said = tune(base_model, tmp_path, rows, "--max_steps", 90)
    assert "gets a switch" in said
    assert reply(run, "cat?") == "the river" and reply(run, "cat?", "--thinking").endswith("a dog")

    theirs, ours = AutoTokenizer.from_pretrained(run / "model"), load_model(run).chat_format
    question = [{"role": "user", "content": "cat?"}]
    assert theirs.apply_chat_template(question, add_generation_prompt=True, return_dict=False) == ours.prompt_ids(
        question
    )
    thinking = theirs.apply_chat_template(question, add_generation_prompt=True, enable_thinking=True, tokenize=False)
    assert thinking.endswith("assistant\n<think>\n")


@pytest.mark.parametrize("thought", ["", "old bird"])
def test_replies_that_all_think_or_none_need_no_switch(tmp_path, base_model, thought):
    run, _ = tune(base_model, tmp_path, [row("cat?", "a dog", reasoning_content=thought)], "--max_steps", 1)
    loaded = load_model(run)
    assert loaded.chat_format.switch is None
    assert sampling_for(loaded, Sampling(), []).max_new_tokens == (2048 if thought else 256)
    assert sampling_for(loaded, Sampling(max_new_tokens=9), ["--max_new_tokens=9"]).max_new_tokens == 9


def test_an_adapter_resumes_with_its_template_and_keeps_its_bases_sampling(tmp_path, base_model):
    base = shutil.copytree(base_model, tmp_path / "base")
    (base / "generation_config.json").write_text(json.dumps({"do_sample": True, "temperature": 0.6}))
    rows = [row(word, f"the {word}", "Pip", reasoning_content="hm" * (index % 2)) for index, word in enumerate(ENGLISH)]
    whole, _ = tune(base, tmp_path, rows, "--max_steps", 4, "--save_interval", 2, "--lora_rank", 2)
    resumed = shutil.copytree(whole, tmp_path / "resumed")
    for later in ("model", "adapter", "checkpoints/step-000004"):
        shutil.rmtree(resumed / later)
    mindling("sft", "--out_dir", resumed, "--resume", "--num_threads", 1)
    assert_same_run(whole, resumed)
    for name in ("model", "adapter"):
        loaded = load_model(resumed / name)
        assert loaded.chat_format.default_system == "Pip" and loaded.chat_format.switch
        assert loaded.sampling.temperature == 0.6
    assert GenerationConfig.from_pretrained(resumed / "model").temperature == 0.6
