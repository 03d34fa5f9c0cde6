"""A learner changes the model's code: weights are only ever run as the function that they were trained as."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from itertools import product

import openai
import pytest
import torch
import torch.nn.functional as F
import transformers
from consumers import lively_model
from runs import assert_same_run
from support import ROOT, contents, mindling, tiny_model
from torch import nn

from mindling.errors import MindlingError
from mindling.exchange import hub
from mindling.model import function, gpt
from mindling.model.edits import TOLERANCE
from mindling.model.folder import load_model, stored_weights
from mindling.model.generator import Generator, Request
from mindling.model.sampling import Sampling

EXPERTS = [(0, 1, True), (4, 1, True), (4, 1, False), (4, 2, True), (4, 2, False)]
CONFIG = tiny_model().config


def activation(act):
    return lambda self, x: self.down_proj(act(self.gate_proj(x)) * self.up_proj(x))


def squared_relu(patch):
    patch.setattr(gpt.FeedForward, "forward", activation(lambda gate: F.relu(gate) ** 2))


def gelu(patch):
    patch.setattr(gpt.FeedForward, "forward", activation(F.gelu))


def token_shift(patch):
    """It adds weights, and two buffers, and it needs the position before, which the cache does not keep."""

    class Shifted(gpt.FeedForward):
        def __init__(self, config):
            super().__init__(config)
            self.mix = nn.Parameter(torch.zeros(config.hidden_size))
            self.register_buffer("half_of", torch.tensor(0.5), persistent=False)
            self.register_buffer("shift", torch.tensor(1))

        def forward(self, x):
            before = F.pad(x, (0, 0, int(self.shift), 0))[:, :-1]
            return super().forward(x + self.half_of * (1 + self.mix) * before)

    patch.setattr(gpt, "FeedForward", Shifted)


def window(patch, size=512):
    def attend(queries, keys, values, mask=None):
        seen = torch.ones(queries.shape[2], keys.shape[2], dtype=torch.bool).tril().triu(1 - size)
        return F.scaled_dot_product_attention(queries, keys, values, attn_mask=seen, enable_gqa=True)

    patch.setattr(gpt, "attend", attend)


def capped_logits(patch):
    patch.setattr(gpt.GPT, "logits", lambda self, hidden: 30 * torch.tanh(F.linear(hidden, self.output_weight) / 30))


def rounded_weights(patch):
    patch.setattr(gpt.Linear, "forward", lambda self, x: F.linear(x, (64 * self.weight).round() / 64))


@pytest.fixture(scope="module")
def edited(tmp_path_factory, command):
    run = tmp_path_factory.mktemp("edited")
    with pytest.MonkeyPatch.context() as patch:
        squared_relu(patch)
        assert "has been edited" in mindling(*command(run, max_steps=2)).err
    return run


@pytest.fixture(scope="module")
def stock(tmp_path_factory, command):
    mindling(*command(run := tmp_path_factory.mktemp("stock"), max_steps=2))
    return run


@pytest.mark.parametrize(("experts", "top_k", "renormalised"), EXPERTS)
def test_the_stock_fingerprints_are_ours_and_those_of_transformers(experts, top_k, renormalised):
    routing = {"num_experts": experts, "num_experts_per_tok": top_k, "norm_topk_prob": renormalised}
    for tied, qk_norm, qkv_bias in product([True, False], repeat=3):
        config = replace(CONFIG, tie_word_embeddings=tied, qk_norm=qk_norm, qkv_bias=qkv_bias, **routing)
        expected = pytest.approx(function.stock_fingerprints()[function.kind_of(config)], abs=TOLERANCE / 10)
        with function.probing(config) as (model, ids):
            assert function.fingerprint_of(model(ids)) == expected
            if (qk_norm and qkv_bias) or (experts and not qk_norm):
                continue  # transformers has no such model.
            settings = transformers.AutoConfig.for_model(**model.config.to_transformers())
            kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(settings)]
            theirs = kind.from_pretrained(None, config=settings, state_dict=stored_weights(model))
            assert function.fingerprint_of(theirs(ids).logits) == expected


@pytest.mark.parametrize("edit", [squared_relu, gelu, token_shift, window, capped_logits, rounded_weights])
def test_an_edit_is_noticed_and_generation_computes_it(monkeypatch, edit):
    edit(monkeypatch)
    assert function.edit_of(CONFIG)
    model = lively_model()
    generator = Generator(model, rows=2, capacity=16)
    assert generator.uses_cache == (edit in (squared_relu, gelu))
    requests = [
        Request(prompt, Sampling(seed=0, max_new_tokens=5), top_logprobs=0) for prompt in ([5], [6, 7], [8] * 4)
    ]
    assert len(list(generator.complete(requests))) == 3
    for request in requests:
        logits = model(torch.tensor([request.prompt + request.tokens]))[0, len(request.prompt) - 1 : -1]
        expected = logits.log_softmax(dim=1)[range(5), request.tokens].tolist()
        assert [step.logprob for step in request.logprobs] == pytest.approx(expected, abs=1e-4)


def test_penalties_work_alike_without_the_cache():
    sampling = Sampling(seed=1, max_new_tokens=30, repetition_penalty=1.5, presence_penalty=-1, frequency_penalty=0.5)
    model, replies = lively_model(20), []
    for uses_cache in (True, False):
        generator = Generator(model, rows=1, capacity=40)
        generator.uses_cache = uses_cache
        replies += [request.tokens for request in generator.complete([Request([3, 4], sampling)])]
    assert replies[0] == replies[1]


def test_tidying_the_code_and_the_ways_of_running_it_change_nothing(monkeypatch, stock):
    monkeypatch.setattr(gpt.FeedForward, "forward", activation(lambda gate: gate / (1 + (-gate).exp())))
    window(monkeypatch, size=10**6)
    random_state = torch.get_rng_state()
    with torch.autocast("cpu", dtype=torch.bfloat16), torch.device("meta"):
        assert function.edit_of(CONFIG.with_yarn(4)) is None
    assert torch.equal(random_state, torch.get_rng_state())
    load_model(stock, rope_scaling_factor=2)


@pytest.mark.parametrize(
    ("name", "edit", "cause"),
    [("edited", None, "is the stock code"), ("edited", gelu, "has other edits"), ("stock", gelu, "has been edited")],
)
def test_other_code_refuses_to_load_score_tune_or_resume(request, monkeypatch, command, text_file, name, edit, cause):
    run = request.getfixturevalue(name)
    before = contents(run)
    if edit:
        edit(monkeypatch)
    for words in (
        ["generate", "--model", run],
        ["eval", "--model", run / "checkpoints" / "step-000002", "--data_path", text_file],
        ["compare", "--model", run, run, "--data_path", text_file],
        ["pretrain", "--out_dir", run, "--resume", "--max_steps", 4],
        command(run.with_name("tuned"), "sft", model=run),
    ):
        assert cause in mindling(*words, code=2).err
    assert contents(run) == before


@pytest.mark.parametrize("edit", [None, squared_relu, gelu])
def test_records_are_compared_under_any_code(monkeypatch, stock, edited, edit):
    if edit:
        edit(monkeypatch)
    variants = mindling("compare", "--model", stock, edited, "--json").json()["variants"]
    assert [variant["settings"] for variant in variants] == [{"model code": "stock"}, {"model code": "edited"}]
    assert variants[1]["against_first"]["verdict"] == "too few seeds"


def test_an_edited_model_is_no_llama_and_stays_at_home(monkeypatch, edited, stock, tmp_path, command):
    assert json.loads((stock / "model" / "config.json").read_text())["model_type"] in ("llama", "qwen3")
    with pytest.raises(ValueError, match="mindling_edited"):
        transformers.AutoModelForCausalLM.from_pretrained(edited / "model")
    assert (edited / "model" / "code" / "gpt.py").read_bytes() == (ROOT / "model" / "gpt.py").read_bytes()
    squared_relu(monkeypatch)
    monkeypatch.setattr(hub, "check_login", lambda *_: None)
    for words in (
        ["export", "--model", edited, "--out", tmp_path / "hf"],
        ["export", "--model", edited, "--out", tmp_path / "a.gguf", "--format", "gguf"],
        ["push", "--model", edited, "--repo_id", "ada/tiny", "--dry_run"],
        command(tmp_path / "run", push_to_hub="ada/tiny"),
    ):
        assert "Other programs have only the stock code" in mindling(*words, code=2).err
    assert not contents(tmp_path)


def test_a_plan_that_would_export_an_edited_model_stops_before_it_trains(monkeypatch, tmp_path):
    squared_relu(monkeypatch)
    (plan := tmp_path / "plan.toml").write_text('out_dir = "out"\n[pretrain]\nmax_steps = 1\n[export]\n')
    monkeypatch.chdir(tmp_path)
    assert "Other programs have only the stock code" in mindling("run", plan, code=2).err
    assert not list(tmp_path.rglob("metrics.jsonl"))


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_model_with_added_weights_trains_resumes_and_takes_an_adapter(monkeypatch, tmp_path, command, optimizer):
    token_shift(monkeypatch)
    settings = {"max_steps": 4, "save_interval": 2, "optimizer": optimizer}
    mindling(*command(tmp_path / "whole", **settings))
    shutil.copytree(tmp_path / "whole", tmp_path / "resumed", ignore=shutil.ignore_patterns("model", "step-000004"))
    mindling("pretrain", "--out_dir", tmp_path / "resumed", "--resume")
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")
    assert load_model(tmp_path / "resumed").model.layers[0].mlp.mix.any()
    mindling(*command(tmp_path / "lora", "sft", model=tmp_path / "whole", lora_rank=2, max_steps=1))
    mindling("chat", "--model", tmp_path / "lora" / "adapter", "--prompt", "cat", "--max_new_tokens", 3)
    monkeypatch.undo()
    said = mindling("chat", "--model", tmp_path / "lora" / "adapter", "--prompt", "cat", code=2).err
    assert "is the stock code" in said and "lost its base" not in said


def test_a_weight_that_two_layers_share_stays_one_weight(monkeypatch, tmp_path, command):
    class Shared(gpt.FeedForward):
        def __init__(self, config):
            super().__init__(config)
            self.up_proj.weight = self.gate_proj.weight

    monkeypatch.setattr(gpt, "FeedForward", Shared)
    mindling(*command(tmp_path, max_steps=2))
    layer = load_model(tmp_path).model.layers[0].mlp
    assert layer.up_proj.weight is layer.gate_proj.weight


def test_an_edit_that_training_would_pass_by_is_refused(monkeypatch, tmp_path, command):
    capped_logits(monkeypatch)
    assert "next_token.py" in mindling(*command(tmp_path, max_steps=1), code=2).err


def test_noise_that_would_reach_the_held_out_loss_is_refused(monkeypatch):
    monkeypatch.setattr(gpt.FeedForward, "forward", activation(nn.Dropout(0.1)))
    with pytest.raises(MindlingError, match="different logits each time"):
        function.edit_of(CONFIG)


def clone_of_the_project(folder):
    for name in ("mindling", "model", "tokenizer", "train", "accelerate_configs"):
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    return folder


def edit_file(file, old, new):
    assert old in file.read_text(encoding="utf-8")
    file.write_text(file.read_text(encoding="utf-8").replace(old, new), encoding="utf-8")


def test_a_script_in_another_clone_runs_its_own_code_or_stops(tmp_path):
    clone = clone_of_the_project(tmp_path / "second")

    def run(*words, installed=ROOT):
        environment = os.environ | {"PYTHONPATH": str(installed), "PYTHONSAFEPATH": "1"}
        return subprocess.run([sys.executable, *words], cwd=clone, env=environment, capture_output=True, text=True)

    assert run("train/pretrain.py", "--help").returncode == 0  # The same code, as after `pip install .`.
    edit_file(clone / "model" / "gpt.py", "F.silu(gate)", "F.relu(gate).square()")
    stopped = run("train/pretrain.py", "--help")
    assert stopped.returncode == 2 and "differ in model/gpt.py." in stopped.stderr and str(ROOT) in stopped.stderr
    stopped = run("-m", "mindling", "pretrain", "--help")
    assert stopped.returncode == 2 and "differ in model/gpt.py." in stopped.stderr
    own = run("train/pretrain.py", "--help", installed=clone)
    assert (own.returncode, own.stderr) == (0, "")


@pytest.mark.slow
def test_an_edit_of_the_files_trains_and_serves(tmp_path, command):
    """The edit of docs/experiments.md, behind a new field of the config."""
    clone, run = clone_of_the_project(tmp_path / "clone"), tmp_path / "run"
    edit_file(
        clone / "model" / "config.py", "    num_experts: int = 0", '    act: str = "relu"\n    num_experts: int = 0'
    )
    edit_file(clone / "model" / "gpt.py", "F.silu(gate)", "getattr(F, self.act)(gate).square()")
    edit_file(clone / "model" / "gpt.py", "self.gate_proj = ", "self.act = config.act\n        self.gate_proj = ")
    environment = os.environ | {"PYTHONPATH": str(clone)}
    words = [sys.executable, "train/pretrain.py", *command(run, max_steps=2)[1:]]
    subprocess.run(words, cwd=clone, env=environment, check=True)
    assert "self.act" in (run / "model" / "code" / "gpt.py").read_text(encoding="utf-8")
    assert "is the stock code" in mindling("generate", "--model", run, code=2).err
    words = [sys.executable, "-m", "mindling", "serve", "--model", run, "--port", "0", "--num_threads", "1"]
    with subprocess.Popen(words, cwd=clone, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
        try:
            url = next(word for line in server.stdout for word in line.split() if "/v1" in word).rstrip(",.")
            client = openai.OpenAI(base_url=url, api_key="unused")
            assert client.completions.create(model="any", prompt="the", max_tokens=3, seed=0).usage.completion_tokens
        finally:
            server.kill()
