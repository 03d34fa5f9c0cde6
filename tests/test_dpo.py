"""DPO against trl, and from end to end."""

import json
import math
from dataclasses import replace

import pytest
import torch
from accelerate.state import AcceleratorState
from datasets import Dataset
from support import corpus, mindling, tiny_model, write_jsonl
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer

from mindling.model.folder import save_model
from mindling.model.lora import add_lora
from mindling.tokenizer.chat import ChatFormat
from mindling.train.data.batching.batches import Batch
from mindling.train.data.rows.chats import Chats
from mindling.train.data.rows.preferences import Preferences
from mindling.train.objectives import Preference
from mindling.train.objectives.next_token import token_losses

TEXTS = corpus(15, longest=12)
PAIRS = [{"prompt": TEXTS[i], "chosen": TEXTS[i + 1], "rejected": TEXTS[i + 2]} for i in range(0, 15, 3)]
BETA = 0.3


def batch_of(rows, tokenizer):
    return Batch.of(Preferences().encode([Preferences().parse(row) for row in rows], tokenizer, 512).examples, 512)


@pytest.fixture
def fresh_accelerate():
    """trl makes an Accelerator of its own, and Accelerate keeps its settings for the whole process."""
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def test_loss_and_gradient_agree_with_trl(tmp_path, tokenizer, fresh_accelerate):
    tokenizer = replace(tokenizer, chat_template=ChatFormat.of(tokenizer).template)
    objective = Preference(tiny_model(seed=0), BETA)
    save_model(tmp_path / "reference", objective.model, tokenizer)
    objective.model.load_state_dict(tiny_model(seed=1).state_dict())
    save_model(tmp_path / "policy", objective.model, tokenizer)
    # Two uneven micro-batches, weighted by their pairs.
    batches = [batch_of(rows, tokenizer) for rows in (PAIRS[:1], PAIRS[1:])]
    loss, margin, accuracy, chosen_loss = sum(map(objective, batches)) / sum(map(objective.count, batches))
    loss.backward()
    chosen = Chats().encode([Preferences().parse(row).chosen for row in PAIRS], tokenizer, 512).examples
    means = [token_losses(objective.model, Batch.of([example], 512)).mean() for example in chosen]
    torch.testing.assert_close(chosen_loss, torch.stack(means).mean())

    theirs = AutoTokenizer.from_pretrained(tmp_path / "policy")
    # Given messages, trl would also train the line break after the end token. Given text, it stops where we do.
    prompts = [[{"role": "user", "content": row["prompt"]}] for row in PAIRS]
    prompts = theirs.apply_chat_template(prompts, add_generation_prompt=True, tokenize=False)
    trainer = DPOTrainer(
        model=AutoModelForCausalLM.from_pretrained(tmp_path / "policy"),
        ref_model=AutoModelForCausalLM.from_pretrained(tmp_path / "reference"),
        args=DPOConfig(str(tmp_path), beta=BETA, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[]),
        train_dataset=Dataset.from_list([row | {"prompt": text} for row, text in zip(PAIRS, prompts, strict=True)]),
        processing_class=theirs,
    )
    expected = trainer.compute_loss(trainer.model.train(), trainer.data_collator(list(trainer.train_dataset)))
    expected.backward()

    assert abs(expected.item() - math.log(2)) > 0.01
    assert loss.item() == pytest.approx(expected.item(), abs=1e-5)
    assert margin.item() == pytest.approx(trainer._metrics["train"]["rewards/margins"][0], abs=1e-4)
    assert accuracy.item() == pytest.approx(trainer._metrics["train"]["rewards/accuracies"][0])
    for name, weight in objective.model.named_parameters():
        torch.testing.assert_close(weight.grad, trainer.model.get_parameter(f"model.{name}").grad, rtol=1e-3, atol=1e-5)
    assert all(weight.grad is None for weight in objective.reference[0].parameters())


def test_under_lora_the_base_is_the_reference(tokenizer):
    adapted, full = tiny_model(), Preference(tiny_model(), BETA)
    add_lora(adapted, 2, 4, ["v_proj"])
    objective = Preference(adapted, BETA)
    assert not objective.reference
    with torch.no_grad():
        for ours, plain in zip(adapted.layers, full.model.layers, strict=True):
            ours.self_attn.v_proj.lora_B.normal_()
            plain.self_attn.v_proj.weight.copy_(ours.self_attn.v_proj.merged_weight())
    sums = objective(batch_of(PAIRS, tokenizer))
    assert abs(sums[1]) > 0.01
    torch.testing.assert_close(sums, full(batch_of(PAIRS, tokenizer)), rtol=0, atol=1e-4)


def train(tmp_path, base_model, *flags):
    rows = [{"prompt": text, "chosen": "the green bird", "rejected": "小猫，跑步"} for text in corpus(60, longest=5)]
    data = ("--data_path", write_jsonl(tmp_path / "pairs.jsonl", rows), "--val_fraction", 0.2, "--log_interval", 1)
    sizes = ("--batch_size", 4, "--accumulation_steps", 1, "--max_seq_len", 64, "--num_threads", 1)
    mindling("dpo", "--model", base_model, "--out_dir", tmp_path / "run", *data, *sizes, *flags)
    return [json.loads(line) for line in (tmp_path / "run" / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("flags", [(), ("--lora_rank", 4)], ids=["full", "lora"])
def test_the_loss_starts_at_ln_2_and_the_default_rate_learns(tmp_path, base_model, flags):
    metrics = train(tmp_path, base_model, "--max_steps", 50, *flags)
    for prefix in ("", "val_"):
        first, *_, last = (row for row in metrics if f"{prefix}loss" in row)
        assert first[f"{prefix}loss"] == pytest.approx(math.log(2), abs=1e-5)
        assert last[f"{prefix}loss"] < 0.685
        assert last[f"{prefix}reward_margin"] > 0
        assert last[f"{prefix}reward_accuracy"] == 1


def test_a_loss_near_zero_is_not_rolled_back(tmp_path, base_model):
    metrics = train(tmp_path, base_model, "--max_steps", 60, "--learning_rate", 1e-2, "--dpo_beta", 0.5)
    assert min(row.get("loss", 1) for row in metrics) < 1e-3
    assert not [row for row in metrics if "event" in row]
