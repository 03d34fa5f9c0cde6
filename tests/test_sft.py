"""SFT from end to end: what it learns, what it refuses, and that transformers can use the result."""

import json
from dataclasses import replace

import pytest
import torch
from support import corpus, mindling, tiny_model, write_jsonl
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from mindling.model.folder import save_model
from mindling.tokenizer.bpe import Tokenizer

ANSWERS = {"the cat?": "The cat sees the river.", "小猫喜欢？": "绿色的房子。", "the old bird?": "It runs."}
QUICK = ("--batch_size", 2, "--accumulation_steps", 1, "--max_seq_len", 96, "--num_threads", 1)


def chat(question, answer):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("chats") / "chats.jsonl", [chat(*pair) for pair in ANSWERS.items()])


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, base_model, chats):
    run = tmp_path_factory.mktemp("sft") / "run"
    flags = ("--max_steps", 80, "--learning_rate", 1e-2, "--val_path", chats, *QUICK)
    mindling("sft", "--model", base_model, "--data_path", chats, "--out_dir", run, *flags)
    return run


def test_a_tuned_model_repeats_its_answers_and_stops(tuned):
    for question, answer in ANSWERS.items():
        assert mindling("chat", "--model", tuned, "--prompt", question, "--temperature", 0).out == answer + "\n"


def test_it_does_the_same_in_the_transformers_pipeline(tuned):
    generator = pipeline("text-generation", str(tuned / "model"), device="cpu")
    for question, answer in ANSWERS.items():
        (result,) = generator([{"role": "user", "content": question}], do_sample=False, max_new_tokens=60)
        assert result["generated_text"][-1] == {"role": "assistant", "content": answer}


def test_the_loss_is_that_of_transformers_on_the_replies_alone(tuned, base_model):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(base_model), AutoTokenizer.from_pretrained(tuned / "model")
    losses = []
    for messages in (chat(*pair)["messages"] for pair in ANSWERS.items()):
        prompt = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True, return_dict=False)
        ids = torch.tensor(tokenizer.apply_chat_template(messages, return_dict=False)[:-1])
        logits = model(ids[None]).logits[0, len(prompt) - 1 : -1]
        losses += torch.nn.functional.cross_entropy(logits, ids[len(prompt) :], reduction="none").tolist()
    first = json.loads((tuned / "metrics.jsonl").read_text().splitlines()[0])
    assert (first["step"], first["val_loss"]) == (0, pytest.approx(sum(losses) / len(losses), abs=1e-5))


def test_a_tokenizer_of_the_same_size_but_another_text_is_refused(tmp_path, base_model, tokenizer, chats):
    other = Tokenizer.train([text + text[::-1] for text in corpus(400)], tokenizer.vocab_size)
    assert other.vocab_size == tokenizer.vocab_size
    other.save(tmp_path / "other")
    flags = ("--model", base_model, "--data_path", chats, "--out_dir", tmp_path / "run", "--max_steps", 1, *QUICK)
    assert "is not the tokenizer" in mindling("sft", *flags, "--tokenizer", tmp_path / "other", code=2).err
    mindling("sft", *flags, "--tokenizer", base_model)


def test_another_chat_format_is_refused(tmp_path, tokenizer, chats):
    save_model(tmp_path, tiny_model(), replace(tokenizer, chat_template="<start_of_turn>{{ messages[0].content }}"))
    flags = ("--model", tmp_path, "--data_path", chats, "--out_dir", tmp_path / "run")
    assert "Gemma" in mindling("sft", *flags, code=2).err


@pytest.mark.parametrize(("too_long", "code"), [(3, 0), (9, 2)])
def test_dropped_chats_leave_the_loss_sound_unless_they_are_most(tmp_path, base_model, too_long, code):
    rows = [chat("cat " * (200 if index < too_long else 1), f"dog {index}") for index in range(10)]
    flags = ("--data_path", write_jsonl(tmp_path / "chats.jsonl", rows), "--log_interval", 1, *QUICK)
    flags += ("--epochs", 1)
    result = mindling("sft", "--model", base_model, "--out_dir", tmp_path / "run", *flags, code=code)
    if code:
        assert "--max_seq_len" in result.err and not (tmp_path / "run" / "checkpoints").exists()
    else:
        metrics = map(json.loads, (tmp_path / "run" / "metrics.jsonl").read_text().splitlines())
        losses = [row["loss"] for row in metrics if "loss" in row]
        assert losses and all(1 < loss < 10 for loss in losses)


def test_every_file_of_a_run_is_as_readable_as_any_new_file(command, tmp_path):
    mindling(*command(tmp_path / "run", "sft", lora_rank=2, max_steps=1))
    (tmp_path / "plain").touch()
    modes = {path.stat().st_mode for path in (tmp_path / "run").rglob("*.safetensors")}
    assert modes == {(tmp_path / "plain").stat().st_mode}


def test_with_nothing_held_out_the_sample_answers_a_question_of_the_data(tmp_path, base_model):
    data = write_jsonl(tmp_path / "chats.jsonl", [chat("小猫喜欢？", "绿色的房子。")])
    flags = ("--data_path", data, "--out_dir", tmp_path / "run", "--max_steps", 1, *QUICK)
    assert "sample: '小猫喜欢？' ->" in mindling("sft", "--model", base_model, *flags).err
