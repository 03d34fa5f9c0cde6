from dataclasses import replace

import pytest
import torch
from support import mindling, tiny_model
from transformers import AutoModelForCausalLM

from mindling.model.config import PRESETS
from mindling.model.folder import load_model, save_model
from mindling.model.generation import generate
from mindling.model.generator import choose, settings_of
from mindling.model.gpt import GPT
from mindling.model.sampling import Sampling
from mindling.model.threaded import project


def lively(**shape):
    """Weights large enough that attention and the norms matter to the logits."""
    model = tiny_model(**shape)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * 0.2)
    return model


@pytest.mark.parametrize(("preset", "count"), [("26m", 25_829_888), ("64m", 63_912_192), ("104m", 104_030_976)])
def test_preset_sizes(preset, count):
    with torch.device("meta"):
        assert sum(weight.numel() for weight in GPT(PRESETS[preset]).parameters()) == count


@pytest.mark.parametrize(
    ("build", "family"),
    [(lambda: GPT(PRESETS["26m"]), "Llama"), (lively, "Llama"), (lambda: lively(qk_norm=True), "Qwen3")],
)
def test_transformers_gives_our_logits(tmp_path, tokenizer, build, family):
    model = build()
    save_model(tmp_path, model, tokenizer)
    theirs, loading = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    ids = torch.randint(0, 300, (2, 40))
    assert type(theirs).__name__ == f"{family}ForCausalLM"
    assert not any(loading.values())
    with torch.no_grad():
        torch.testing.assert_close(model(ids), theirs(ids).logits, atol=1e-4, rtol=0)
        assert torch.equal(load_model(tmp_path).model(ids), model(ids))


@torch.no_grad()
def test_the_cache_changes_nothing():
    model, ids = lively(), torch.randint(0, 300, (2, 12))
    cache = model.new_cache(12)
    in_steps = torch.cat([model(part, cache) for part in ids.split([5, 1, 4, 1, 1], dim=1)], dim=1)
    torch.testing.assert_close(in_steps, model(ids), atol=1e-4, rtol=0)
    text = [5, 6, 7]
    for _ in range(20):
        text.append(int(model(torch.tensor([text]))[0, -1].argmax()))
    assert list(generate(model, [5, 6, 7], Sampling(max_new_tokens=20, temperature=0))) == text[3:]


def test_gradient_checkpointing_recomputes_the_same_gradient():
    model, ids, gradients, calls = lively(), torch.randint(0, 300, (2, 12)), [], []
    model.layers[0].self_attn.register_forward_pre_hook(lambda *_: calls.append(1))
    for model.gradient_checkpointing in (False, True):
        gradients.append(torch.autograd.grad(model(ids).square().mean(), list(model.parameters())))
    torch.testing.assert_close(*gradients)
    assert len(calls) == 3


@pytest.mark.parametrize(
    ("settings", "allowed"),
    [
        ({"top_p": 1}, {0, 1, 2, 3}),
        ({"top_k": 2, "top_p": 1}, {0, 1}),
        ({"top_p": 0.8}, {0, 1, 2}),
        ({"top_p": 0.01}, {0}),
        ({"temperature": 1e-30}, {0}),
        ({"temperature": 0, "repetition_penalty": 2}, {1}),
    ],
)
def test_sampling_settings(settings, allowed):
    logits, seen = torch.tensor([0.4, 0.3, 0.2, 0.1]).log(), torch.arange(4) == 0
    sampling = replace(Sampling(temperature=1), **settings)
    rows = torch.tensor([settings_of(sampling, draw / 200) for draw in range(200)])
    assert set(choose(logits.expand(200, -1), rows, seen).tolist()) == allowed


def test_generate_prints_the_continuation_and_follows_its_seed(base_model):
    def run(seed):
        return mindling("generate", "--model", base_model, "--prompt", "PROMPT", "--max-new-tokens", 30, "--seed", seed)

    assert run(1).out == run(1).out != run(2).out
    assert "PROMPT" not in run(1).out


@pytest.mark.parametrize("processor", ["Intel Xeon", "AMD EPYC"])
def test_generation_gives_the_same_text_on_either_make_and_leaves_the_model_plain(monkeypatch, processor):
    model, text = lively(), [5]
    for _ in range(8):
        text.append(int(model(torch.tensor([text]))[0, -1].argmax()))
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": processor})
    assert list(generate(model, [5], Sampling(max_new_tokens=8, temperature=0))) == text[1:]
    assert not any("forward" in vars(layer) for layer in model.modules())


@pytest.mark.parametrize("threads", [1, 2, 4, 7])
@pytest.mark.parametrize("shape", [(8,), (1, 1, 8)])
def test_one_vector_shared_among_threads_gives_the_plain_product(monkeypatch, threads, shape):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    torch.manual_seed(0)
    x, weight = torch.randn(shape), torch.randn(6, 8)
    with torch.no_grad():
        torch.testing.assert_close(project(x, weight), x @ weight.T)
