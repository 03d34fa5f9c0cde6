import signal

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from consumers import lively_model
from runs import SHAPE, SMALL, Process, assert_same_run, column, flags, rows, run_ranks, weights
from support import corpus, mindling, tiny_model
from torch.utils._python_dispatch import TorchDispatchMode
from trl.experimental.gkd import GKDTrainer

from mindling.model.folder import load_model, save_model
from mindling.tokenizer.bpe import Tokenizer
from mindling.train.data.batching.batches import Batch
from mindling.train.data.rows.examples import Tokens
from mindling.train.hardware.graphs import FixedBatches, Shapes
from mindling.train.objectives import cross_entropy
from mindling.train.objectives.distillation import Distillation


def batch_of(*lengths):
    ids = [np.random.RandomState(length).randint(3, 400, length).astype(np.int32) for length in lengths]
    return Batch.of([(Tokens(each, np.arange(len(each)) >= 4),) for each in ids], 320)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setitem(cross_entropy.LOGITS_AT_ONCE, "cpu", 0)  # Which leaves 256 positions in each.


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("alpha", "temperature"), [(0, 1), (0.3, 2.5)])
def test_loss_and_gradient_are_trls(small_chunks, reverse, alpha, temperature):
    student, teacher = lively_model(), lively_model(hidden_size=48, seed=1, qk_norm=True, num_experts=2)
    batch = batch_of(300, 40, 270)
    labels = torch.full([batch.ids.numel()], -100).index_put((batch.positions,), batch.targets).view(batch.ids.shape)
    logits, taught = student(batch.ids), teacher(batch.ids).detach()
    kl = GKDTrainer.generalized_jsd_loss(logits, taught, labels, beta=int(reverse), temperature=temperature)
    plain = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
    loss = alpha * plain + (1 - alpha) * temperature**2 * kl
    objective = Distillation(student, teacher, alpha, temperature, reverse)
    expected = torch.autograd.grad(loss, list(objective.parameters()))
    for each in (batch, FixedBatches(Shapes(4, 320, 1), torch.device("cpu")).load(batch)):
        means = objective(each) / objective.count(batch)
        torch.testing.assert_close(means, torch.stack([loss, plain, kl]))
        torch.testing.assert_close(torch.autograd.grad(means[0], list(student.parameters())), expected)


def test_the_logits_of_a_whole_micro_batch_are_never_held(small_chunks):
    sizes, kept = [], []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    objective = Distillation(tiny_model(3000), tiny_model(3008, seed=1), 0.5, 1)
    with Watch(), torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.shape) or t, lambda t: t):
        objective(batch_of(300, 310, 320))[0].backward()
    assert max(sizes) == 256 * 3008 and kept and not any(3000 in shape for shape in kept)


@pytest.fixture(scope="module")
def teacher(tmp_path_factory, command):
    run = tmp_path_factory.mktemp("teacher") / "run"
    mindling(*command(run, max_steps=60, learning_rate=1e-2, hidden_size=64))
    return run


@pytest.fixture
def distill(teacher, text_file):
    usual = SMALL | SHAPE | {"teacher": teacher, "data_path": text_file, "max_steps": 10}
    return lambda out_dir, **options: ["distill", *flags(**usual | {"out_dir": out_dir} | options)]


def test_the_teacher_alone_teaches_a_new_student_the_text(distill, teacher, tmp_path):
    mindling(*distill(tmp_path, alpha=0, max_steps=40, learning_rate=1e-2))
    first, *_, last = rows(tmp_path, "val_kl")
    assert last["val_kl"] < first["val_kl"] / 4 and last["val_cross_entropy"] < first["val_cross_entropy"] - 2
    assert load_model(tmp_path).tokenizer.fingerprint == load_model(teacher).tokenizer.fingerprint
    assert not load_model(tmp_path).can_chat and len(rows(tmp_path, "kl")) == 40


def test_with_no_weight_on_the_teacher_it_is_sft(command, tmp_path):
    _, *words = command(tmp_path / "sft", "sft", max_steps=5, lora_rank=2, fit_to_data=False)
    mindling("sft", *words)
    mindling("distill", *words, "--out_dir", tmp_path / "distill", "--teacher", tmp_path / "sft", "--alpha", 1)
    assert_same_run(tmp_path / "distill", tmp_path / "sft", tolerance=1e-5)
    assert load_model(tmp_path / "distill").can_chat


def test_a_teacher_is_asked_only_what_it_has_learned(command, distill, teacher, tmp_path):
    _, *on_chats = command(run := tmp_path / "run", "sft", max_steps=1, teacher=teacher)
    assert "has not learned to chat" in mindling("distill", *on_chats, code=2).err
    assert "can read only 48 tokens" in mindling(*distill(run, max_seq_len=512), code=2).err
    assert not run.exists()
    mindling(*distill(run, max_seq_len=None, max_steps=1))
    assert load_model(run).model.config.max_position_embeddings == 48
    mindling(*distill(run, max_seq_len=None, max_steps=2, resume=True))


def test_a_killed_run_resumes_exactly_but_not_with_another_teacher(distill, base_model, tmp_path):
    options = {"dtype": "float16", "save_interval": 3, "kl_direction": "reverse"}
    mindling(*distill(tmp_path / "whole", **options))
    Process(distill(tmp_path / "killed", **options), kill_at=8).wait(-signal.SIGKILL)
    resume = ["distill", "--out_dir", tmp_path / "killed", "--resume"]
    assert "the teacher has changed" in mindling(*resume, "--teacher", base_model, code=2).err
    mindling(*resume)
    assert_same_run(tmp_path / "killed", tmp_path / "whole")


def test_two_processes_match_one(distill, tmp_path):
    mindling(*distill(tmp_path / "one", dtype="float32"))
    run_ranks(distill(tmp_path / "two", dtype="float32", accumulation_steps=1))
    assert_same_run(tmp_path / "two", tmp_path / "one", tolerance=1e-5)


def test_a_blow_up_is_rolled_back(distill, tmp_path):
    said = Process(distill(tmp_path, max_steps=40, learning_rate=1e-2, save_interval=5), blow_up_at=25).wait().err
    assert "rollback" in said and column(tmp_path, "val_kl")[-1][1] < 1
    assert weights(tmp_path)["model.norm.weight"].mean() > 0


def test_another_tokenizer_is_refused_even_at_the_same_size(distill, tmp_path):
    save_model(tmp_path / "other", tiny_model(), Tokenizer.train(corpus(400, seed=5), 400))
    for flag in ("model", "tokenizer"):
        words = distill(tmp_path / "run", **dict.fromkeys(SHAPE), **{flag: tmp_path / "other"})
        assert "different tokenizers" in mindling(*words, code=2).err
    assert "Pass --teacher" in mindling(*distill(tmp_path / "run", teacher=None), code=2).err
    assert "--teacher" in mindling(*distill(tmp_path / "run", teacher=tmp_path), code=2).err
    assert not (tmp_path / "run").exists()
