"""The batched generator, against `transformers` and against a model with no cache."""

import random
from collections import Counter
from contextlib import redirect_stderr
from dataclasses import replace
from io import StringIO
from itertools import islice

import pytest
import torch
import transformers
from consumers import lively_model
from recorder import CpuRecorder

from mindling.errors import MindlingError
from mindling.model import generator as generator_module
from mindling.model.folder import save_model
from mindling.model.generation import generate, generate_batch, samples_of
from mindling.model.generator import Generator, Request, choose, settings_of
from mindling.model.gpt import GPT
from mindling.model.lora import add_lora, lora_layers
from mindling.model.sampling import Sampling


def uneven_requests(count, **settings):
    rng = random.Random(0)
    prompts = [[rng.randrange(3, 300) for _ in range(rng.choice([1, 2, 9, 40, 300]))] for _ in range(count)]
    return [
        Request(prompt, Sampling(max_new_tokens=rng.randint(1, 25), **settings), range(280, 300)) for prompt in prompts
    ]


def finished(model, requests, **how):
    assert set(generate_batch(model, requests, **how)) == set(requests)
    return [request.tokens for request in requests]


@pytest.mark.parametrize(("shape", "penalty"), [({}, 1), ({"qk_norm": True}, 1.3)])
def test_each_row_gets_the_greedy_text_of_transformers_whatever_its_neighbours(tmp_path, tokenizer, shape, penalty):
    save_model(tmp_path, model := lively_model(**shape), tokenizer)
    theirs, expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path), []
    for each in uneven_requests(20):
        settings = {"max_new_tokens": each.sampling.max_new_tokens, "eos_token_id": list(each.stop_ids)}
        ids = torch.tensor([each.prompt])
        output = theirs.generate(
            ids, attention_mask=torch.ones_like(ids), do_sample=False, repetition_penalty=float(penalty), **settings
        )
        expected.append([token for token in output[0, len(each.prompt) :].tolist() if token not in each.stop_ids])
    for rows in (1, 3, 32):
        requests = uneven_requests(20, temperature=0, repetition_penalty=penalty)
        assert finished(model, requests, rows=rows) == expected
        assert {request.finish for request in requests} == {"stop", "length"}


def test_presence_and_frequency_penalties_follow_openais_formula_whatever_the_neighbours():
    model, penalties = lively_model(), [(0, 0), (-1.5, 0), (0, -0.6), (2, -1), (2, 2)]
    requests, expected = uneven_requests(15, temperature=0), []
    for request, (presence, frequency) in zip(requests, penalties * 3, strict=True):
        request.sampling = replace(request.sampling, presence_penalty=presence, frequency_penalty=frequency)
        request.stop_ids, reply = (), []
        for _ in range(request.sampling.max_new_tokens):
            logits = model(torch.tensor([request.prompt + reply]))[0, -1].detach()
            for token, count in Counter(reply).items():
                logits[token] -= presence + count * frequency
            reply.append(int(logits.argmax()))
        expected.append(reply)
    plain = [Request(each.prompt, replace(each.sampling, presence_penalty=0, frequency_penalty=0)) for each in requests]
    assert finished(model, requests, rows=4) == expected != finished(model, plain)


def test_a_seed_gives_the_same_sample_alone_and_in_a_batch_and_leaves_torchs_state_alone():
    model, requests = lively_model(), uneven_requests(9, temperature=2, seed=5)
    state = torch.get_rng_state()
    assert finished(model, requests, rows=4) == [
        list(generate(model, r.prompt, r.sampling, r.stop_ids)) for r in requests
    ]
    assert torch.equal(state, torch.get_rng_state())


def test_one_prefill_serves_all_the_samples_of_a_prompt(monkeypatch):
    shapes, run_blocks = [], GPT.run_blocks
    monkeypatch.setattr(
        GPT, "run_blocks", lambda self, ids, *rest: shapes.append(ids.shape) or run_blocks(self, ids, *rest)
    )
    texts = finished(lively_model(), samples_of([5, 6, 7], Sampling(max_new_tokens=4, temperature=3, seed=0), (), 8))
    assert shapes[1:] == [(1, 3), (8, 1), (8, 1), (8, 1)]  # The first is the probe of the patched code.
    assert len(set(map(tuple, texts))) == 8


def test_samples_follow_the_distribution_of_transformers():
    logits, draws = torch.randn(12, generator=torch.Generator().manual_seed(0)), 4000
    scores = logits[None]
    for warper in (
        transformers.TemperatureLogitsWarper(0.7),
        transformers.TopKLogitsWarper(8),
        transformers.TopPLogitsWarper(0.9),
    ):
        scores = warper(None, scores)
    settings = [settings_of(Sampling(temperature=0.7, top_k=8, top_p=0.9), (n + 0.5) / draws) for n in range(draws)]
    counts = Counter(choose(logits.expand(draws, -1), torch.tensor(settings), None).tolist())
    assert [counts[token] / draws for token in range(12)] == pytest.approx(scores.softmax(1)[0].tolist(), abs=1e-3)


def test_a_cancelled_request_frees_its_row():
    generator = Generator(lively_model(), 1, 1000)
    endless, short = (generator.add(Request([5], Sampling(max_new_tokens=count))) for count in (900, 2))
    generator.step()
    endless.cancel()
    assert [generator.step() for _ in range(3)] == [[short], [short], []]
    assert (len(endless.tokens), short.finish, generator.is_busy) == (1, "length", False)


def test_an_adapter_in_training_takes_part():
    add_lora(model := lively_model(), 4, 8, ["q_proj", "down_proj"])
    for layer in lora_layers(model).values():
        torch.nn.init.normal_(layer.lora_B)
    text = [5, 6]
    for _ in range(8):
        text.append(int(model(torch.tensor([text]))[0, -1].argmax()))
    assert finished(model, samples_of([5, 6], Sampling(max_new_tokens=8, temperature=0), (), 2)) == [text[2:]] * 2


def test_damaged_weights_are_named():
    (model := lively_model()).norm.weight.data[0] = torch.nan
    with pytest.raises(MindlingError, match="damaged"):
        list(generate(model, [5], Sampling()))


@pytest.mark.parametrize(
    "settings", [{"temperature": 0}, {"seed": 1, "repetition_penalty": 1.2, "frequency_penalty": -1}]
)
def test_replayed_steps_give_the_same_text(monkeypatch, settings):
    monkeypatch.setattr(generator_module, "Recorder", CpuRecorder)
    model, CpuRecorder.recorded, CpuRecorder.replayed = lively_model(), 0, 0
    plain = finished(model, uneven_requests(20, **settings), rows=6)
    assert finished(model, uneven_requests(20, **settings), rows=6, cuda_graphs=True) == plain
    assert 0 < CpuRecorder.recorded <= 8 < CpuRecorder.replayed / 2


def test_where_graphs_cannot_work_it_says_so_and_goes_on(capsys):
    model, greedy = lively_model(), Sampling(max_new_tokens=5, temperature=0)
    assert list(generate(model, [5], greedy, cuda_graphs=True)) == list(generate(model, [5], greedy))
    assert capsys.readouterr().err.count("without CUDA graphs") == 1


def texts_on_the_card():
    model = lively_model().cuda()
    with redirect_stderr(StringIO()) as said:
        texts = [finished(model, uneven_requests(20, temperature=0), rows=6, cuda_graphs=on) for on in (False, True)]
    return *texts, said.getvalue()


@pytest.mark.gpu
def test_graphs_on_a_card_give_the_same_text(card):
    plain, replayed, said = card.call(texts_on_the_card)
    assert replayed == plain and "without CUDA graphs" not in said


def test_a_huge_limit_costs_nothing_and_a_full_cache_changes_nothing(monkeypatch):
    model, sampling = lively_model(), Sampling(max_new_tokens=10**12, seed=1)
    expected = list(islice(generate(model, [5, 6], sampling), 30))
    monkeypatch.setattr("mindling.model.generation.FIRST_ROOM", 3)
    assert list(islice(generate(model, [5, 6], sampling), 30)) == expected
