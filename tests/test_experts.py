"""The mixture of experts: against transformers, and as a layer on each stage. Exports are tested with the others."""

import json
import signal
from dataclasses import replace

import numpy as np
import pytest
import torch
from consumers import lively_model
from runs import ROUNDING, Process, assert_same_run, column, plotted, rows, run_ranks, weights
from support import mindling
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

from mindling.model.config import PRESETS
from mindling.model.folder import load_model, save_model
from mindling.model.gpt import GPT
from mindling.train.data.batching.batches import Batch
from mindling.train.data.rows.examples import Tokens
from mindling.train.hardware.graphs import FixedBatches, Shapes
from mindling.train.objectives import NextToken, Preference
from mindling.train.objectives.routing import Balanced

IDS = torch.arange(3, 380, 7)[None]
SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}


def with_experts(top_k=1, **shape):
    return lively_model(qk_norm=True, num_experts=4, num_experts_per_tok=top_k, **shape)


def tokens(length, untrained=1):
    ids = np.random.RandomState(length).randint(3, 400, length).astype(np.int32)
    return Tokens(ids, np.arange(length) >= untrained)


def gradients(objective, batches):
    objective.zero_grad()
    sums = sum(objective(batch) for batch in batches)
    sums[0].backward()
    return sums.detach(), {name: weight.grad for name, weight in objective.model.named_parameters()}


def test_the_preset_has_minimind_3s_size():
    with torch.device("meta"):
        assert sum(weight.numel() for weight in GPT(PRESETS["198m"]).parameters()) == 198_416_640


@pytest.mark.parametrize(("top_k", "renormalised"), [(1, True), (1, False), (2, True), (3, False)])
def test_a_model_from_transformers_gives_its_logits(tmp_path, tokenizer, top_k, renormalised):
    torch.manual_seed(0)
    experts = {"num_experts": 5, "num_experts_per_tok": top_k, "norm_topk_prob": renormalised}
    config = AutoConfig.for_model(
        "qwen3_moe", **SHAPE, **experts, moe_intermediate_size=24, vocab_size=400, initializer_range=0.3
    )
    theirs = AutoModelForCausalLM.from_config(config)
    theirs.save_pretrained(tmp_path / "model")
    tokenizer.save(tmp_path / "model")
    torch.testing.assert_close(load_model(tmp_path / "model").model(IDS), theirs(IDS).logits, atol=1e-4, rtol=0)
    export = ["export", "--model", tmp_path / "model", "--format", "gguf", "--out", tmp_path / "a.gguf"]
    assert renormalised or "--format hf" in mindling(*export, code=2).err


def test_loss_balance_and_gradient_are_those_of_transformers(tmp_path, tokenizer):
    model, row = with_experts(top_k=2), tokens(30)
    save_model(tmp_path, model, tokenizer)
    theirs, ids = AutoModelForCausalLM.from_pretrained(tmp_path), torch.tensor(row.ids).long()[None]
    output = theirs(ids[:, :-1], output_router_logits=True)
    loss = torch.nn.functional.cross_entropy(output.logits[0], ids[0, 1:])
    # Theirs pools the layers, and counts a token's two picks as two.
    balance = sum(load_balancing_loss_func((logits,), 4, 2) for logits in output.router_logits) / 2 / 2
    (loss + 0.5 * balance).backward()
    sums, ours = gradients(Balanced(NextToken(model), 0.5), [Batch.of([(row,)], 48)])
    assert (sums[:2] / 29).tolist() == pytest.approx([loss.item(), balance.item()], rel=1e-5)
    for name, weight in theirs.model.named_parameters():
        if name.endswith("experts.down_proj"):
            stack = [ours[name.replace("down_proj", f"{expert}.down_proj.weight")] for expert in range(4)]
            torch.testing.assert_close(torch.stack(stack) / 29, weight.grad, atol=1e-5, rtol=1e-3)
        elif ".experts." not in name:
            torch.testing.assert_close(ours[name] / 29, weight.grad, atol=1e-5, rtol=1e-3)


def test_at_top_1_the_language_loss_alone_teaches_the_router_which_expert_is_better():
    """Expert 0 moves a token's vector to where it should go, and the others move it away."""
    layer = with_experts().layers[0].mlp
    for index, expert in enumerate(layer.experts):
        expert.load_state_dict(layer.experts[0].state_dict())
        expert.down_proj.weight.data *= -1 if index else 1
    x = torch.randn(200, 32) + 1
    wanted, optimizer = layer.experts[0](x).detach(), torch.optim.Adam(layer.gate.parameters(), lr=0.02)
    layer.gate.weight.data *= 0.05
    layer.gate.weight.data -= layer.gate.weight.data.mean(dim=1, keepdim=True)
    before = (layer.route(x)[2] == 0).float().mean()
    for _ in range(30):
        optimizer.zero_grad()
        (layer(x) - wanted).square().mean().backward()
        optimizer.step()
    assert before < 0.5 and (layer.route(x)[2] == 0).float().mean() > 0.95


@pytest.mark.parametrize("top_k", [1, 2])
@pytest.mark.parametrize("pairs", [False, True])
def test_neither_padding_nor_the_cut_into_micro_batches_changes_anything(top_k, pairs):
    model, seen = with_experts(top_k), []
    objective = Balanced(Preference(model, 0.1) if pairs else NextToken(model), 1.0)
    some = [tokens(length, untrained=3) for length in (40, 5, 17, 9)]
    examples = [tuple(some[:2]), tuple(some[2:])] if pairs else [(each,) for each in some]
    whole = Batch.of(examples, 48)
    model.layers[1].mlp.gate.register_forward_hook(lambda _, inputs, __: seen.append(len(inputs[0])))
    expected = gradients(objective, [whole])
    assert seen == [39 + 4 + 16 + 8]
    filled = FixedBatches(Shapes(8, 48, len(examples[0])), torch.device("cpu")).load(whole)
    for batches in ([*(Batch.of([each], 48) for each in examples), Batch.of([], 48)], whole.pieces(2), [filled]):
        torch.testing.assert_close(gradients(objective, batches), expected, atol=2e-4, rtol=1e-3)
    model.gradient_checkpointing = True
    torch.testing.assert_close(gradients(objective, [whole]), expected)


def test_an_expert_without_tokens_gets_a_gradient_of_zero():
    _, found = gradients(Balanced(NextToken(with_experts()), 0.01), [Batch.of([(tokens(2),)], 48)])
    used = [name for name, gradient in found.items() if ".experts." in name and gradient.any()]
    assert len(used) == 2 * 3 and all(gradient.isfinite().all() for gradient in found.values())


@pytest.fixture(scope="module")
def base(tmp_path_factory, command):
    run = tmp_path_factory.mktemp("experts") / "run"
    mindling(*command(run, num_experts=4, max_steps=12, optimizer="muon", dtype="float16", save_interval=4))
    return run


def test_a_run_reports_its_routing_apart_from_its_loss(base, command, tmp_path):
    logged = rows(base, "loss")
    assert logged[-1]["loss"] < logged[0]["loss"] and all(0.9 < row["aux_loss"] < 4 for row in logged)
    assert all(len(row["expert_shares"]) == 4 and sum(row["expert_shares"]) == pytest.approx(1) for row in logged)
    assert not any("picks" in key for row in rows(base, "step") for key in row)
    heavy = {"num_experts": 4, "max_steps": 2, "dtype": "float16", "router_aux_loss_coef": 10, "loss_scale": 8}
    mindling(*command(tmp_path / "heavy", **heavy))
    assert column(tmp_path / "heavy", "loss")[0] == column(base, "loss")[0]
    assert "expert 4" in plotted(base)
    assert json.loads((base / "model/config.json").read_text())["model_type"] == "qwen3_moe"


def test_a_killed_run_resumes_exactly_and_keeps_its_experts(base, command, tmp_path):
    words = command(tmp_path, num_experts=4, max_steps=12, optimizer="muon", dtype="float16", save_interval=4)
    Process(words, kill_at=7).wait(-signal.SIGKILL)
    assert "--num_experts was 4" in mindling(*words, "--resume", "--num_experts", 8, code=2).err
    mindling("pretrain", "--out_dir", tmp_path, "--resume")
    assert_same_run(tmp_path, base)
    assert column(tmp_path, "expert_shares") == column(base, "expert_shares")


def test_two_processes_match_one_though_experts_go_without_tokens(command, tmp_path):
    options = {"num_experts": 64, "num_experts_per_tok": 2, "max_steps": 4, "batch_size": 1, "dtype": "float32"}
    mindling(*command(tmp_path / "one", **options))
    run_ranks(command(tmp_path / "two", **options, accumulation_steps=1))
    assert_same_run(tmp_path / "two", tmp_path / "one", tolerance=ROUNDING)


def test_a_blow_up_is_rolled_back(command, tmp_path):
    said = Process(command(tmp_path, num_experts=4, max_steps=8, save_interval=2, compile=True), nan_at=[5]).wait().err
    assert "rollback" in said and "Training without compiling" in said and column(tmp_path, "loss")[-1][0] == 8


@pytest.mark.parametrize(("stage", "rank"), [("sft", 0), ("sft", 2), ("dpo", 2)])
def test_tuning_trains_the_experts(base, command, tmp_path, stage, rank):
    mindling(*command(tmp_path, stage, model=base, lora_rank=rank, max_steps=4, learning_rate=3e-3))
    before, after = weights(base), weights(tmp_path)
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert any(".experts." in name for name in changed)
    assert ("model.layers.0.mlp.gate.weight" in changed) == (rank == 0)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    ours = load_model(tmp_path / ("adapter" if rank else "model")).model
    torch.testing.assert_close(ours(IDS), theirs(IDS).logits, atol=1e-4, rtol=0)


def test_only_a_collapsed_router_is_warned_of(base, command, tmp_path, monkeypatch):
    monkeypatch.setattr("mindling.train.objectives.routing.COLLAPSE_STEPS", 4)
    loaded, frozen = load_model(base), {"learning_rate": 1e-9, "max_steps": 8}
    loaded.model.layers[0].mlp.gate.weight.data.zero_()  # All tokens then make the same choice.
    save_model(tmp_path / "collapsed", loaded.model, loaded.tokenizer)
    said = mindling(*command(tmp_path / "a", model=tmp_path / "collapsed", **frozen)).err
    assert said.count("The router of layer 1 has collapsed") == 1 and "--router_aux_loss_coef" in said
    assert "collapsed" not in mindling(*command(tmp_path / "b", num_experts=4, **frozen)).err.replace(str(tmp_path), "")


def test_minimind_3s_file_and_folder_load(tmp_path, tokenizer):
    model = with_experts(vocab_size=tokenizer.vocab_size, rms_norm_eps=1e-6)
    save_model(tmp_path / "folder", model, tokenizer)
    state = {f"model.{name}": weight for name, weight in model.state_dict().items()}
    torch.save(state | {"lm_head.weight": model.output_weight.detach()}, tmp_path / "full_sft_32_moe.pth")
    files = ["--weights", tmp_path / "full_sft_32_moe.pth", "--tokenizer", tmp_path / "folder"]
    assert (
        "--num_experts_per_tok 1"
        in mindling("import", *files, "--trust_tokenizer", "--out_dir", tmp_path / "imported").err
    )
    own = SHAPE | {
        "model_type": "minimind",
        "use_moe": True,
        "vocab_size": tokenizer.vocab_size,
        "intermediate_size": 64,
    }
    (tmp_path / "folder/config.json").write_text(json.dumps(own))
    for folder in ("imported", "folder"):
        loaded = load_model(tmp_path / folder).model
        assert loaded.config == replace(model.config, head_dim=8, max_position_embeddings=32768)
        torch.testing.assert_close(loaded(IDS), model(IDS))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"num_experts": 1}, "at least 2"),
        ({"num_experts": 2, "num_experts_per_tok": 3}, "from 1 to --num_experts (2)"),
        ({"num_experts_per_tok": 2}, "from 1 to --num_experts (0)"),
    ],
)
def test_impossible_shapes_are_refused(command, tmp_path, options, cause):
    assert cause in mindling(*command(tmp_path, **options), code=2).err
