import os
from dataclasses import replace

import pytest
import tokenizers
import torch
from consumers import lively_model, memorize
from support import contents, corpus, mindling, tiny_model
from transformers import AutoConfig, AutoModelForCausalLM

from mindling.exchange.minimind import PLAIN_TEXTS, infer_config
from mindling.model.config import PRESETS
from mindling.model.folder import load_model
from mindling.model.gpt import GPT
from mindling.tokenizer.bpe import Tokenizer

IDS = torch.arange(3, 400, 7)[None]
HEADS = ("--num_attention_heads", 4)


def minimind_state(model):
    """As MiniMind saves it: fp16, under Llama's names, with the output layer present though tied."""
    state = {f"model.{name}": weight.half() for name, weight in model.state_dict().items() if name != "lm_head.weight"}
    return state | {"lm_head.weight": model.output_weight.detach().half()}


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.train([*corpus(400), *PLAIN_TEXTS * 2], 400)


@pytest.fixture
def run_import(tmp_path, tokenizer):
    tokenizer.save(tmp_path / "tokenizer")

    def run(saved, *flags, tokenizer=tmp_path / "tokenizer", code=0, trust=True):
        flags = (*flags, *["--trust_tokenizer"] * trust)  # Random weights know no language.
        file, out = tmp_path / "full_sft.pth", tmp_path / "out"
        file.write_bytes(saved) if isinstance(saved, bytes) else torch.save(saved, file)
        before = contents(out)
        result = mindling("import", "--weights", file, "--tokenizer", tokenizer, "--out_dir", out, *flags, code=code)
        assert code == 0 or contents(out) == before
        return result

    return run


@pytest.mark.parametrize(("family", "eps", "flags"), [("llama", 1e-5, HEADS), ("qwen3", 1e-6, ())])
@pytest.mark.parametrize("tied", [True, False])
def test_imported_model_computes_what_the_original_did(run_import, tmp_path, family, eps, flags, tied):
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2}
    shape |= {"head_dim": 8, "intermediate_size": 48, "vocab_size": 400, "tie_word_embeddings": tied}
    config = AutoConfig.for_model(family, **shape, rms_norm_eps=eps, rope_theta=5e3, initializer_range=0.3)
    original = AutoModelForCausalLM.from_config(config)
    state = {name: weight.half() for name, weight in original.state_dict().items()}
    original.load_state_dict(state)
    result = run_import(state, *flags, "--rope_theta", 5e3)
    loaded = load_model(tmp_path / "out")
    torch.testing.assert_close(loaded.model(IDS), original(IDS).logits, atol=1e-3, rtol=0)
    assert (loaded.model.config.tie_word_embeddings, loaded.model.config.rms_norm_eps) == (tied, eps)
    assert [(stage["stage"], stage["data"]) for stage in loaded.stages] == [("import", ["full_sft.pth"])]
    assert f"All {len(state)} tensors" in result.err and "Assuming --rms_norm_eps" in result.err


@pytest.mark.parametrize("name", ["26m", "64m", "104m", "198m"])
def test_published_shapes_take_the_rest_from_their_preset(name):
    with torch.device("meta"):
        weights = GPT(PRESETS[name]).state_dict()
    weights["embed_tokens.weight"] = torch.zeros(weights["embed_tokens.weight"].shape)
    assert infer_config(weights) == (
        replace(PRESETS[name], head_dim=PRESETS[name].head_size, max_position_embeddings=32768),
        name,
    )


def test_preset_needs_no_flags_and_training_state_is_left_out(run_import, tmp_path):
    model = GPT(replace(PRESETS["tiny"], vocab_size=400))
    state = {f"module._orig_mod.{name}": weight for name, weight in minimind_state(model).items()}
    result = run_import({"model": state, "optimizer": {"state": {}}, "step": 7})
    assert "preset, tiny" in result.err and "optimizer, step" in result.err
    assert load_model(tmp_path / "out").model.config == replace(
        model.config, head_dim=32, max_position_embeddings=32768
    )
    assert "--overwrite" in run_import(state, code=2).err


def test_a_wrong_tokenizer_of_the_right_size_is_refused_before_anything_is_written(run_import, tmp_path, tokenizer):
    state = minimind_state(memorize(tiny_model(), [[1, *tokenizer.encode(PLAIN_TEXTS[0]), 2]], 80))
    right = run_import(state, *HEADS, "--prompt", "今天", trust=False)
    assert PLAIN_TEXTS[0].startswith(right.out[:12]) and "guessing" not in right.err
    Tokenizer.train([text[::-1] for text in [*corpus(400), *PLAIN_TEXTS * 2]], 400).save(tmp_path / "other")
    wrong = run_import(
        state, *HEADS, "--prompt", "今天", "--overwrite", tokenizer=tmp_path / "other", trust=False, code=2
    )
    assert not PLAIN_TEXTS[0].startswith(wrong.out[:12]) and "guessing" in wrong.err


@pytest.mark.parametrize(
    ("change", "flags", "cause"),
    [
        ({"model.layers.0.mlp.shared_experts.0.up_proj.weight": torch.ones(2, 2)}, HEADS, "shared expert"),
        ({"tok_embeddings.weight": torch.ones(2, 2)}, HEADS, "before April 2025"),
        ({"model.layers.0.self_attn.q_proj.lora.A.weight": torch.ones(2, 2)}, HEADS, "LoRA adapter"),
        ({"vision_proj.weight": torch.ones(2, 2)}, HEADS, "unexpected: vision_proj.weight"),
        ({"model.layers.1.mlp.up_proj.weight": None}, HEADS, "missing: layers.1.mlp.up_proj.weight"),
        ({"model.layers.1.mlp.up_proj.weight": torch.ones(2, 2)}, HEADS, "wrong shape: layers.1.mlp.up_proj"),
        ({"model.embed_tokens.weight": None}, HEADS, "no matrix embed_tokens.weight"),
        ({"model.embed_tokens.weight": torch.ones(6400, 32)}, HEADS, "400 tokens, but the weights have 6,400"),
        ({"model.norm.weight": torch.full([32], torch.inf)}, HEADS, "infinity"),
        ({"norm.weight": torch.ones(32)}, HEADS, "two prefixes"),
        ({"epoch": 3}, HEADS, "not a dictionary of tensors"),
        ({}, (), "Pass the --num_attention_heads"),
        ({}, ("--num_attention_heads", 3), "cannot have 3 heads"),
        ({}, (*HEADS, "--rope_theta", 0), "--rope_theta must be above 0"),
    ],
)
def test_refusals_name_the_cause(run_import, change, flags, cause):
    state = {name: value for name, value in (minimind_state(lively_model()) | change).items() if value is not None}
    assert cause in run_import(state, *flags, code=2).err


@pytest.mark.parametrize("content", [b"", b"version 1\noid sha256:0\n", b"PK\x03\x04 cut short"])
def test_damaged_file(run_import, content):
    assert "download it again" in run_import(content, code=2).err.lower()


def test_code_in_the_file_is_never_run(run_import, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    assert "could run code" in run_import({"weight": MakesAFolder()}, code=2).err
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("qk_norm", [False, True])
@pytest.mark.parametrize("added", [3, 36])
def test_the_other_generations_tokenizer_is_refused(run_import, tmp_path, qk_norm, added):
    backend = tokenizers.ByteLevelBPETokenizer()
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *(f"<|buffer{n}|>" for n in range(added - 3))]
    backend.train_from_iterator(corpus(400), 350, special_tokens=specials, show_progress=False)
    Tokenizer(backend._tokenizer).save(tmp_path / "theirs")
    state, given = minimind_state(tiny_model(350, qk_norm=qk_norm)), {"tokenizer": tmp_path / "theirs"}
    said = run_import(state, *HEADS, **given, trust=False, code=2).err
    assert ("whose ids stand for other tokens" in said) == (qk_norm != (added == 36))
    run_import(state, *HEADS, **given)
