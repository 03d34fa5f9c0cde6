"""The default of pretraining: the normed architecture, NorMuon and packing."""

import math
import shutil
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
import transformers
from consumers import llama_server
from runs import SHAPE, assert_same_run, column
from support import corpus, mindling, tiny_model
from test_gguf import EXACT, post
from updates import COUNT, MICRO_BATCHES, standard, updater_for

from mindling.errors import MindlingError
from mindling.model import gpt
from mindling.model.folder import load_model
from mindling.train.augment import Augmenter
from mindling.train.data.rows.documents import Documents, pieces_of
from mindling.train.optim import normed
from mindling.train.optim.build import build_optimizer
from mindling.train.optim.muon import JORDAN, orthogonalise
from mindling.train.optim.normed import set_first_weights
from mindling.train.optim.normuon import POLAR_EXPRESS
from mindling.train.options.settings import saved_settings

NORMED = {"qk_norm": True, "tie_word_embeddings": False}
LENGTH = {"max_steps": 12, "save_interval": 6}


@pytest.fixture(scope="module")
def run(tmp_path_factory, command):
    mindling(*command(folder := tmp_path_factory.mktemp("normed") / "run", **LENGTH))
    return folder


def sizes_of_tokens(folder):
    return load_model(folder).model.embed_tokens.weight.square().mean(dim=1).sqrt().tolist()


def test_the_default_is_normed_and_learns_more_than_the_standard(tmp_path, command, run):
    saved = saved_settings(run)
    assert (saved["architecture"], saved["normuon"], saved["packing"]) == ("normed", True, True)
    assert all(size == pytest.approx(1, abs=1e-5) for size in sizes_of_tokens(run / "checkpoints/step-000012"))
    for architecture in ("normed", "standard"):
        mindling(*command(tmp_path / architecture, architecture=architecture, max_steps=80, log_interval=80))
    assert column(tmp_path / "normed", "val_loss")[-1][1] < column(tmp_path / "standard", "val_loss")[-1][1]


@pytest.mark.parametrize("part", ["model", "checkpoints/step-000012"])
def test_transformers_gives_the_same_logits(run, part):
    theirs, ids = transformers.AutoModelForCausalLM.from_pretrained(run / part), torch.arange(3, 43)[None]
    assert type(theirs) is transformers.Qwen3ForCausalLM
    torch.testing.assert_close(theirs(ids).logits, load_model(run / part).model(ids), atol=1e-5, rtol=0)


def test_llama_cpp_gives_the_same_probabilities(tmp_path, run):
    mindling("export", "--model", run, "--format", "gguf", "--dtype", "f32", "--out", tmp_path / "model.gguf")
    loaded = load_model(run)
    ids = [1, *loaded.tokenizer.encode("the small cat sees the")]
    ours = loaded.model(torch.tensor([ids]))[0, -1].log_softmax(dim=0)
    whole = {"logit_bias": [[loaded.tokenizer.encode("a")[0], 100]]}  # The server rejects half a character.
    with llama_server(tmp_path / "model.gguf", *EXACT) as url:
        answer = post(f"{url}/completion", prompt=ids, n_predict=1, n_probs=20, **whole)
    theirs = {each["id"]: each["logprob"] for each in answer["completion_probabilities"][0]["top_logprobs"]}
    assert len(theirs) == 20
    assert ours[list(theirs)].tolist() == pytest.approx(list(theirs.values()), abs=1e-3)


def test_a_resume_is_exact_and_keeps_the_architecture(tmp_path, command, run):
    resumed = shutil.copytree(run, tmp_path / "resumed")
    for later in ("model", "checkpoints/step-000012"):
        shutil.rmtree(resumed / later)
    assert "--architecture was normed" in mindling(*command(resumed, resume=True, architecture="standard"), code=2).err
    mindling(*command(resumed, resume=True, **LENGTH))
    assert_same_run(run, resumed)


def test_going_on_norms_only_an_embedding_that_was_normed(tmp_path, command, run, base_model):
    mindling(*command(tmp_path / "ours", model=run, max_steps=2))
    assert saved_settings(tmp_path / "ours")["architecture"] == "normed"
    mindling(*command(tmp_path / "other", model=base_model, max_steps=2, **dict.fromkeys(SHAPE)))
    assert max(sizes_of_tokens(tmp_path / "other")) < 0.1
    refused = mindling(*command(tmp_path / "forced", model=base_model, architecture="normed"), code=2)
    assert "Leave out --architecture" in refused.err


def test_sft_tells_a_normed_model_by_its_weights(tmp_path, command, run, base_model):
    for name, model in (("normed", run), ("standard", base_model)):
        said = mindling(*command(tmp_path / name, "sft", model=model, max_steps=1)).err
        assert ("A normed model has large weights" in said) == (name == "normed")


SHAPES = {
    "smallest rung": (96, 2, 2, 2),
    "heads of 32": (224, 4, 7, 7),
    "heads of 112": (224, 4, 2, 2),
    "26m's heads": (512, 3, 8, 2),
    "one head of keys": (128, 3, 2, 1),
    "one head": (64, 2, 1, 1),
}


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_a_new_model_looks_at_the_token_that_followed_last_time(monkeypatch, shape):
    names = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    torch.manual_seed(0)
    model = gpt.GPT(replace(tiny_model().config, **dict(zip(names, shape, strict=True)), head_dim=None, **NORMED))
    set_first_weights(model, zero_init=True)
    looked_at, attend = [], gpt.attend

    def watch(queries, keys, values, mask):
        scores = queries @ keys.repeat_interleave(queries.shape[1] // keys.shape[1], dim=1).mT
        looked_at.append(scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -math.inf).argmax(dim=3)[0])
        return attend(queries, keys, values, mask)

    monkeypatch.setattr(gpt, "attend", watch)
    model(torch.randperm(model.config.vocab_size)[:100].repeat(1, 2))

    first_block, *later_blocks = looked_at
    assert (first_block[0, 1:] == torch.arange(199)).float().mean() > 0.9
    for block in later_blocks:
        assert (block[-1, 100:] == torch.arange(1, 101)).float().mean() > 0.7


@pytest.mark.parametrize("edited", [None, gpt.Linear(5, 7)], ids=["renamed", "reshaped"])
def test_an_edit_that_leaves_no_place_for_the_heads_is_told_the_cure(edited):
    model = tiny_model(**NORMED)
    model.layers[-1].self_attn.k_proj = edited
    with pytest.raises(MindlingError, match=r"k_proj.* Pass --architecture standard"):
        set_first_weights(model, zero_init=True)


def test_a_short_run_learns_to_copy_only_if_it_starts_with_induction_heads(monkeypatch):
    def loss_on_the_repeat():
        torch.manual_seed(0)
        model = tiny_model(256, hidden_size=64, num_attention_heads=2, num_key_value_heads=2, **NORMED)
        set_first_weights(model, zero_init=True)
        optimizer = build_optimizer(model, standard(optimizer="muon", architecture="normed", learning_rate=0.02))
        for _ in range(120):
            # The repeat lies at any distance, so its position does not give it away.
            phrases, gap = torch.randint(256, (16, 12)), torch.randint(256, (16, int(torch.randint(1, 24, ()))))
            ids = torch.cat([phrases, gap, phrases], dim=1)
            losses = torch.nn.functional.cross_entropy(model(ids[:, :-1]).mT, ids[:, 1:], reduction="none")
            losses.mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return losses[:, -11:].mean().item()

    assert loss_on_the_repeat() < 3
    monkeypatch.setattr(normed, "start_with_induction_heads", lambda model: None)
    assert loss_on_the_repeat() > 4.5  # A blind guess has 5.5.


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_polar_express_comes_closer_to_the_svd_than_one_polynomial_does(dtype):
    gradient = torch.randn(2, 32, 96, generator=torch.Generator().manual_seed(0)) / torch.arange(1, 33)[:, None]
    left, _, right = torch.linalg.svd(gradient, full_matrices=False)
    polar, jordan = (torch.dist(orthogonalise(gradient, dtype, each), left @ right) for each in (POLAR_EXPRESS, JORDAN))
    assert polar < 0.7 * jordan
    # With one direction only, the largest value starts at the very edge of the polynomials' range.
    single = orthogonalise(gradient[:, :, :1] @ gradient[:, :1], dtype, POLAR_EXPRESS)
    assert torch.linalg.svdvals(single).max() < 1.3


def step_of_normuon(gradient, weight_decay):
    model = tiny_model()
    weight = model.layers[0].mlp.up_proj.weight
    before, weight.grad = weight.detach().clone(), gradient(weight.shape)
    recipe = standard(optimizer="muon", normuon=True, learning_rate=0.01, weight_decay=weight_decay)
    build_optimizer(model, recipe).step()
    return before, weight.detach() - before


def test_normuon_moves_all_neurons_alike_and_decays_only_weights_that_shrink():
    def uneven(shape):
        return torch.randn(shape, generator=torch.Generator().manual_seed(0)) / torch.arange(1, shape[0] + 1)[:, None]

    (before, plain), (_, decayed) = (step_of_normuon(uneven, weight_decay) for weight_decay in (0, 2))
    assert plain.norm(dim=1).tolist() == pytest.approx([0.01] * len(plain), rel=1e-3)
    expected = torch.where(plain * before < 0, -0.01 * 2 * before, 0)
    torch.testing.assert_close(decayed - plain, expected, atol=1e-7, rtol=0)


def test_an_overflow_leaves_no_trace_in_normuon():
    model = tiny_model(**NORMED)
    set_first_weights(model, zero_init=False)
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    optimizer = build_optimizer(model, standard(optimizer="muon", architecture="normed"))
    with updater_for(model, optimizer, dtype="float16", loss_scale=2.0**40) as (updater, precision):
        assert not math.isfinite(updater.update(MICRO_BATCHES, COUNT).grad_norm)
        torch.testing.assert_close(model.state_dict(), before, atol=1e-6, rtol=0)
        assert not any(value.any() for state in optimizer.state.values() for value in state.values())
        precision.fix_scale(256)
        losses = [updater.update(MICRO_BATCHES, COUNT).sums["loss"] for _ in range(3)]
    assert losses[2] < losses[0]


def test_packing_fills_the_rows_and_predicts_every_token_once(tokenizer):
    texts, book = corpus(20), " ".join(corpus(40, seed=1))
    records = [*([text] for text in texts), *pieces_of([book], 300)]
    rows = [row for (row,) in Documents().encode_packed(records, tokenizer, 32, np.random.RandomState(0)).examples]
    full = [row for row in rows if len(row.ids) == 33]
    assert len(full) >= len(rows) - 1
    neighbours = sum(row.ids[-1] == after.ids[0] for row, after in pairwise(rows))
    assert neighbours < len(rows) / 4
    targets = [token for row in rows for token in row.ids[row.trained].tolist()]
    wanted = [token for text in (*texts, book) for token in (*tokenizer.encode(text), tokenizer.end_id)]
    assert sorted(targets) == sorted(wanted)

    augmenter = Augmenter(tokenizer, seed=0, dropout=0, token_splitting=0.5, token_renaming=0)
    for row in full:
        split = augmenter._split(row, np.random.default_rng(0))
        assert split.ids.tolist() != row.ids.tolist()
        assert split.trained.tolist() == [False, *(split.ids[1:] != tokenizer.start_id)]
