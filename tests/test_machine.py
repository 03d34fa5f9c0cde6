"""Suiting a run to its machine: the threads, the memory, and a Mac's need for few shapes."""

import os
import platform
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch
from runs import ROUNDING, assert_same_run, launch
from support import ROOT, mindling, tiny_model
from updates import example

from mindling.model import generator
from mindling.model.config import PRESETS
from mindling.model.generation import generate
from mindling.model.gpt import GPT
from mindling.model.sampling import Sampling
from mindling.train.data.batching.batches import Batch
from mindling.train.hardware import fast_path, memory
from mindling.train.hardware.runner import MicroBatchRunner
from mindling.train.objectives import NextToken
from mindling.train.options.settings import saved_settings
from mindling.train.run import main

GB = 2**30


def without(*names):
    return {name: value for name, value in os.environ.items() if name not in names}


def test_one_thread_is_honoured_under_the_launcher_if_the_user_asked_for_it(tmp_path):
    # test_pretrain.py has the launch without the variable, which gets every core.
    (script := tmp_path / "threads.py").write_text(
        "from mindling.train.hardware import cpu; cpu.cores_per_process = lambda: 7; print(cpu.default_threads(), '!')"
    )
    assert "1 !" in launch(None, [], script=script, env=os.environ | {"OMP_NUM_THREADS": "1"})


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the settings of GNU's OpenMP")
@pytest.mark.parametrize(("users", "sleeps"), [({}, True), ({"OMP_WAIT_POLICY": "ACTIVE"}, False)])
def test_idle_threads_sleep_unless_the_user_says_otherwise(users, sleeps):
    environment = without("OMP_WAIT_POLICY", "GOMP_SPINCOUNT") | users | {"OMP_DISPLAY_ENV": "VERBOSE"}
    words = [sys.executable, "-c", "import mindling.model.gpt"]
    said = subprocess.run(words, env=environment, capture_output=True, text=True, check=True).stderr
    assert ("GOMP_SPINCOUNT = '700'" in said) == sleeps


@pytest.mark.parametrize("half", [False, True])
def test_the_estimate_of_activations_is_near_what_autograd_keeps(half):
    model, kept = GPT(PRESETS["tiny"]), {}

    def keep(tensor):
        if tensor.untyped_storage().nbytes() not in sizes_of_weights:
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    batch = Batch.of([example(65)] * 7, 64)  # With seven rows, no activation has the size of a weight.
    sizes_of_weights = {weight.numel() * size for weight in model.parameters() for size in (2, 4)}
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda it: it), torch.autocast("cpu", enabled=half):
        loss = NextToken(model)(batch)
    assert loss.requires_grad
    estimate = memory.activation_bytes(model.config, half, checkpointing=False) * batch.ids.numel()
    assert estimate == pytest.approx(sum(kept.values()), rel=0.15)


@pytest.mark.parametrize(("gigabytes", "pieces"), [(32, 1), (8, 2), (4, 4)])
def test_the_default_micro_batch_is_cut_to_fit_a_small_mac(monkeypatch, gigabytes, pieces):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=gigabytes * GB))
    mac = SimpleNamespace(device=torch.device("mps"), num_processes=1, mixed_precision="no", distributed_type="NO")
    with torch.device("meta"):
        runner = MicroBatchRunner(mac, NextToken(GPT(PRESETS["26m"])), None, print)
    runner.fit_memory(SimpleNamespace(batch_size=16, max_seq_len=512))
    assert runner.pieces == pieces


def test_a_run_that_is_cut_to_fit_makes_the_same_updates(tmp_path, command, monkeypatch):
    mindling(*command(tmp_path / "roomy", max_steps=4))
    monkeypatch.setattr(memory, "USABLE_SHARE", 1e6 / psutil.virtual_memory().total)
    assert "pieces, to fit this machine" in mindling(*command(tmp_path / "small", max_steps=4)).err
    assert_same_run(tmp_path / "small", tmp_path / "roomy", tolerance=ROUNDING)


def test_a_mac_meets_one_shape_for_each_width(tmp_path, command, monkeypatch):
    forward, shapes = NextToken.forward, {}

    def noted(self, batch):
        if torch.is_grad_enabled():
            shapes[name].add((*batch.ids.shape, len(batch.targets)))
        return forward(self, batch)

    monkeypatch.setattr(NextToken, "forward", noted)
    for name in ("cpu", "mac"):
        shapes[name] = set()
        for module in (main, fast_path):
            monkeypatch.setattr(module, "caches_every_shape", lambda _, name=name: name == "mac")
        mindling(*command(tmp_path / name, max_steps=20, packing=False))
    assert len(shapes["mac"]) <= 48 // 16 < 10 < len(shapes["cpu"])
    assert_same_run(tmp_path / "mac", tmp_path / "cpu", tolerance=ROUNDING)


def test_a_mac_generates_the_same_text_in_one_shape(monkeypatch):
    model, forward, shapes = tiny_model(), generator.Generator._forward, set()
    texts = [list(generate(model, [5, 6], Sampling(max_new_tokens=20, seed=0)))]
    monkeypatch.setattr(generator, "caches_every_shape", lambda _: True)
    monkeypatch.setattr(generator.Generator, "_forward", lambda self, *key: shapes.add(key) or forward(self, *key))
    assert [list(generate(model, [5, 6], Sampling(max_new_tokens=20, seed=0)))] == texts
    assert len(shapes) == 1


@pytest.mark.parametrize(
    ("device", "system", "release", "share"),
    [
        ("mps", "Darwin", "24.1.0", 1.0),
        ("cuda", "Windows", "11", 6.5 / 8),
        ("cuda", "Linux", "6.6.87.2-microsoft-standard-WSL2", 6.5 / 8),
        ("cuda", "Linux", "6.8.0-generic", None),
        ("cpu", "Windows", "11", None),
    ],
)
def test_a_full_gpu_raises_instead_of_swapping(monkeypatch, device, system, release, share):
    shares = []
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(platform, "release", lambda: release)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (6 * GB, 8 * GB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: GB)
    for module in (torch.cuda, torch.mps):
        monkeypatch.setattr(module, "set_per_process_memory_fraction", lambda value, *_: shares.append(value))
    memory.refuse_to_swap(torch.device(device))
    assert shares == [share] * bool(share)


@pytest.mark.parametrize(
    ("length", "compiles"),
    [
        ({"max_minutes": 5, "epochs": 10**5}, True),
        ({"max_minutes": 2, "epochs": 10**5}, False),
        ({"max_steps": 10**7}, True),
        ({"max_steps": 10**4}, False),
        ({"epochs": 10**5}, True),
        ({"epochs": 1, "max_minutes": 60}, False),
    ],
    ids=str,
)
def test_a_cpu_compiles_a_long_run_and_a_resumed_run_keeps_the_choice(tmp_path, command, monkeypatch, length, compiles):
    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(main.TrainingLoop, "run", stop)
    monkeypatch.setattr(MicroBatchRunner, "speed_up", lambda *_, **__: None)
    mindling(*command(tmp_path, **length), code=130)
    assert saved_settings(tmp_path)["compile"] == compiles
    mindling("pretrain", "--out_dir", tmp_path, "--resume", "--max_minutes", 1 if compiles else 99, code=130)
    assert saved_settings(tmp_path)["compile"] == compiles


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Only glibc is told to keep freed memory.")
def test_a_run_gives_back_the_memory_that_it_no_longer_uses():
    program = """
import psutil, torch
from support import tiny_model
from updates import COUNT, MICRO_BATCHES, updater_for
from mindling.train.hardware import cpu, runner

cpu.keep_freed_memory()
with updater_for(tiny_model()) as (updater, _):
    updater.update(MICRO_BATCHES, COUNT)
    torch.ones(400_000_000, dtype=torch.uint8)
    kept = psutil.Process().memory_info().rss
    for _ in range(runner.TIDYING_INTERVAL // len(MICRO_BATCHES)):
        updater.update(MICRO_BATCHES, COUNT)
    print(kept - psutil.Process().memory_info().rss)
"""
    result = subprocess.run([sys.executable, "-c", program], cwd=ROOT / "tests", capture_output=True, check=True)
    assert int(result.stdout) > 300_000_000
