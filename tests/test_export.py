import json
import os
import re
import subprocess
import sys
import unicodedata

import pytest
import torch
from consumers import SCALINGS, TEXTS, lively_model, unavailable, with_template
from peft import PeftModel
from safetensors.torch import load_file
from support import mindling
from transformers import AutoModelForCausalLM, AutoTokenizer

from mindling.model.folder import load_model, save_model
from mindling.model.lora import add_lora, lora_layers, save_adapter
from mindling.model.rotary import RopeScaling
from mindling.tokenizer.chat import ChatFormat

SHAPES = {"llama": {}, "qwen3": {"qk_norm": True, "head_dim": 16, "tie_word_embeddings": False, "rope_theta": 5e4}}
SHAPES |= {
    "qwen3_moe": {"qk_norm": True, "num_experts": 4},
    "qwen3_moe_2": {"qk_norm": True, "num_experts": 3, "num_experts_per_tok": 2},
    "qwen2": {"qkv_bias": True, "rope_scaling": RopeScaling.yarn(4, 128)},
    "llama_3": {"rope_scaling": RopeScaling.from_transformers(SCALINGS["llama3"][1], 0), "rope_theta": 100.0},
}
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
IDS = torch.arange(3, 400, 7)[None]
MESSAGES = [{"role": "user", "content": TEXTS[0]}]
ON_TRANSFORMERS_4 = """
import json, sys, torch, transformers
job, results = json.load(sys.stdin), []
for folder in job["folders"]:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    results.append({
        "logits": model(**tokenizer(job["texts"][1], return_tensors="pt")).logits.tolist(),
        "ids": tokenizer(job["texts"])["input_ids"],
        "chat": tokenizer.apply_chat_template(job["messages"], add_generation_prompt=True),
    })
print(json.dumps({"version": transformers.__version__, "results": results}))
"""


@pytest.fixture(scope="module")
def exports(tmp_path_factory, tokenizer):
    root = tmp_path_factory.mktemp("exports")
    for family, shape in SHAPES.items():
        save_model(root / family, lively_model(**shape), with_template(tokenizer), [{"stage": "pretrain"}])
        for dtype in DTYPES:
            out = root / f"{family}-{dtype}"
            mindling("export", "--model", root / family, "--format", "hf", "--dtype", dtype, "--out", out)
    return root


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("family", SHAPES)
def test_transformers_5_gives_the_same_logits_and_ids(exports, tokenizer, family, dtype):
    folder, ours = exports / f"{family}-{dtype}", load_model(exports / family).model
    assert {weight.dtype for weight in load_file(folder / "model.safetensors").values()} == {DTYPES[dtype]}
    theirs, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert (theirs.config.model_type, theirs.dtype) == (re.sub(r"_\d", "", family), DTYPES[dtype])
    assert not any(report.values())
    torch.testing.assert_close(theirs.float()(IDS).logits, ours.to(DTYPES[dtype]).float()(IDS), atol=1e-3, rtol=0)
    # transformers 5 gives every Qwen2 model the normalizer of Qwen's own tokenizer.
    texts = [unicodedata.normalize("NFC", text) for text in TEXTS] if family == "qwen2" else TEXTS
    assert AutoTokenizer.from_pretrained(folder)(texts)["input_ids"] == [
        [1, *ids] for ids in tokenizer.encode_batch(texts)
    ]


@pytest.mark.slow
def test_transformers_4_gives_the_same_logits_and_ids(exports, tokenizer):
    packages = os.environ.get("MINDLING_TRANSFORMERS4") or unavailable(
        "transformers 4.57 is not installed; `source .ci/provide-tools` provides it"
    )
    folders = [str(exports / f"{family}-{dtype}") for family in SHAPES for dtype in DTYPES]
    process = subprocess.run(
        [sys.executable, "-c", ON_TRANSFORMERS_4],
        input=json.dumps({"folders": folders, "texts": TEXTS, "messages": MESSAGES}),
        env=os.environ | {"PYTHONPATH": packages, "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    answer = json.loads(process.stdout)
    assert answer["version"].startswith("4.57.")
    for folder, result in zip(folders, answer["results"], strict=True):
        assert result["ids"] == [[1, *ids] for ids in tokenizer.encode_batch(TEXTS)]
        assert result["chat"] == ChatFormat.of(tokenizer).prompt_ids(MESSAGES)
        ours = load_model(folder).model(torch.tensor([result["ids"][1]]))
        torch.testing.assert_close(torch.tensor(result["logits"]), ours, atol=1e-3, rtol=0)


def test_weights_are_as_readable_as_the_other_files(exports):
    assert len({file.stat().st_mode for file in (exports / "llama-fp32").iterdir()}) == 1


def test_adapter_is_merged(exports, tmp_path):
    model = load_model(exports / "llama").model
    plain = model(IDS)
    add_lora(model, 4, 8, ["q_proj", "down_proj"])
    for layer in lora_layers(model).values():
        torch.nn.init.normal_(layer.lora_B, std=0.1)
    save_adapter(tmp_path / "adapter", model, str(exports / "llama"))
    mindling("export", "--model", tmp_path / "adapter", "--out", tmp_path / "merged")
    unmerged = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(exports / "llama"), tmp_path / "adapter")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")(IDS).logits
    torch.testing.assert_close(merged, unmerged(IDS).logits, atol=1e-3, rtol=0)
    assert (merged - plain).abs().max() > 0.1 and not list((tmp_path / "merged").glob("adapter*"))


def contents(folder):
    return {file: file.is_file() and file.read_bytes() for file in folder.rglob("*")}


@pytest.mark.parametrize("kind", ["hf", "gguf"])
def test_nothing_is_overwritten_unasked(base_model, tmp_path, kind):
    export = ["export", "--model", base_model, "--format", kind, "--out", tmp_path / "out"]
    mindling(*export)
    before = contents(tmp_path)
    assert "--overwrite" in mindling(*export, "--dtype", "f16", code=2).err
    assert contents(tmp_path) == before
    mindling(*export, "--dtype", "f16", "--overwrite")
    assert contents(tmp_path) != before and contents(tmp_path).keys() == before.keys()


def test_overwrite_spares_other_files_and_the_source(base_model, tmp_path):
    (tmp_path / "thesis.txt").write_text("years of work")
    assert "thesis.txt" in mindling("export", "--model", base_model, "--out", tmp_path, "--overwrite", code=2).err
    assert "folder" in mindling("export", "--model", base_model, "--format", "gguf", "--out", tmp_path, code=2).err
    assert "being exported" in mindling("export", "--model", base_model, "--out", base_model, "--overwrite", code=2).err
    assert (tmp_path / "thesis.txt").read_text() == "years of work"


@pytest.mark.parametrize("kind", ["hf", "gguf"])
def test_a_write_that_fails_midway_leaves_the_earlier_export(base_model, tmp_path, kind):
    resource = pytest.importorskip("resource")
    export = ["export", "--model", base_model, "--format", kind, "--out", tmp_path / "out", "--overwrite"]
    mindling(*export, "--dtype", "fp16")
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        result = mindling(*export, code=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Could not write" in result.err
    assert contents(tmp_path) == before


@pytest.mark.parametrize("kind", ["hf", "gguf"])
@pytest.mark.parametrize(("value", "cause"), [(1e5, "too large"), (float("nan"), "diverged")])
def test_weights_that_would_not_survive_are_refused(tmp_path, tokenizer, kind, value, cause):
    model = lively_model()
    model.embed_tokens.weight.data[5, 5] = value
    save_model(tmp_path / "model", model, tokenizer)
    result = mindling(
        "export", "--model", tmp_path, "--format", kind, "--dtype", "fp16", "--out", tmp_path / "x", code=2
    )
    assert cause in result.err and [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize(
    ("flags", "cure"),
    [(["--dtype", "q8_0"], "bf16"), (["--format", "gguf", "--dtype", "bf16"], "q8_0"), ([], "--format gguf")],
)
def test_flags_that_do_not_go_together(base_model, tmp_path, flags, cure):
    assert cure in mindling("export", "--model", base_model, "--out", tmp_path / "x.gguf", *flags, code=2).err
