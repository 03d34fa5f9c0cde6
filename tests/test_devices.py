"""Choosing a device and a precision, on machines that are acted out."""

import sys

import pytest
import torch
from accelerate import utils
from support import mindling

from mindling.console import shell_command
from mindling.devices import choose_device
from mindling.errors import MindlingError
from mindling.train.hardware import cpu, precision
from mindling.train.hardware.precision import choose_dtype
from mindling.train.options import PretrainOptions
from mindling.train.options.settings import read_toml
from mindling.train.pretrain import pretrain

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
CUDA_12_6 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def act_out(smi=None, cuda=None, offered=None, kernels=()):
        """`smi` is what a real `nvidia-smi` program prints, and `offered` the device that torch says it has."""
        for name in ("MINDLING_DEVICE", "CUDA_VISIBLE_DEVICES"):
            monkeypatch.delenv(name)
        (tmp_path / "bin").mkdir()
        monkeypatch.setenv("PATH", str(tmp_path / "bin"))
        if smi:
            (tmp_path / "bin/nvidia-smi").write_text(f"#!/bin/sh\necho '{smi}'\n")
            (tmp_path / "bin/nvidia-smi").chmod(0o755)
            name, capability, _ = smi.split(", ")
            monkeypatch.setattr(torch.cuda, "get_device_name", lambda *_: name)
            monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: tuple(map(int, capability.split("."))))
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: list(kernels))
        monkeypatch.setattr(torch.cuda, "is_available", lambda: offered == "cuda")
        # Accelerate counts a card under a driver that is too old, too.
        monkeypatch.setattr(utils, "is_cuda_available", lambda: offered == "cuda" or bool(smi and cuda))
        for kind in ("mps", "xpu"):
            monkeypatch.setattr(utils, f"is_{kind}_available", lambda kind=kind: kind == offered)

    return act_out


@pytest.mark.parametrize(
    ("facts", "device", "dtype"),
    [
        ({}, "cpu", "float32"),
        ({"smi": "RTX 4090, 8.9, 580.95", "cuda": "13.0", "offered": "cuda", "kernels": CUDA_13}, "cuda", "float16"),
        ({"smi": "GTX 1080, 6.1, 550.54", "cuda": "12.6", "offered": "cuda", "kernels": CUDA_12_6}, "cuda", "float16"),
        ({"offered": "cuda", "kernels": ["gfx1100"]}, "cuda", "float16"),
        ({"offered": "mps"}, "mps", "bfloat16"),
        ({"offered": "xpu"}, "xpu", "bfloat16"),
    ],
)
def test_auto_finds_the_device_and_its_precision(machine, capsys, facts, device, dtype):
    machine(**facts)
    assert (choose_device().type, choose_dtype("auto", choose_device())) == (device, dtype)
    assert choose_device("cpu").type == "cpu"
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("facts", "cause", "cure"),
    [
        ({"smi": "RTX 3060, 8.6, 581.29"}, "has no CUDA", "whl/cu130"),
        ({"smi": "RTX 3060, 8.6, 551.86"}, "has no CUDA", "whl/cu126"),
        ({"smi": "RTX 3090, 8.6, 535.104.05", "cuda": "13.0"}, "needs 580", "whl/cu126"),
        ({"smi": "RTX 5090, 12.0, 572.16", "cuda": "13.0"}, "needs 580", "driver to 580"),
        (
            {"smi": "Tesla V100, 7.0, 580.65", "cuda": "13.0", "offered": "cuda", "kernels": CUDA_13},
            "no kernels",
            "whl/cu126",
        ),
        (
            {"smi": "RTX 5090, 12.0, 580.65", "cuda": "12.6", "offered": "cuda", "kernels": CUDA_12_6},
            "no kernels",
            "whl/cu130",
        ),
        ({"smi": "Tesla K80, 3.7, 470.82"}, "has no CUDA", "No build"),
    ],
)
def test_a_card_that_torch_cannot_use_is_named_with_its_cure(machine, capsys, facts, cause, cure):
    machine(**facts)
    assert choose_device().type == "cpu"
    with pytest.raises(MindlingError) as refusal:
        choose_device("cuda")
    for message in (capsys.readouterr().err, str(refusal.value)):
        assert all(part in message for part in (facts["smi"].partition(",")[0], cause, cure))


def test_doctor_and_a_run_both_tell_of_an_unused_card(machine, tmp_path, command, monkeypatch):
    machine(smi="RTX 3060, 8.6, 581.29")
    monkeypatch.setattr(torch, "compile", lambda function: function)
    report = mindling("doctor", code=1).out
    assert "RTX 3060 (compute capability 8.6, driver 581)" in report
    cure = report.splitlines()[-1]
    assert cure.startswith(f"  {sys.executable} -m pip install torch==")
    assert cure in mindling(*command(tmp_path / "run", max_steps=1)).err
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "No problem" in mindling("doctor").out


@pytest.mark.parametrize("name", ["generate", "chat", "eval", "pretrain"])
def test_a_missing_device_is_refused(base_model, text_file, name):
    data = ["--data_path", text_file] if name in ("eval", "pretrain") else []
    assert "--device xpu cannot" in mindling(name, "--model", base_model, *data, "--device", "xpu", code=2).err


@pytest.mark.parametrize(
    ("native", "has_kernels", "width", "dtype"),
    [
        (True, True, 512, "bfloat16"),
        (True, False, 512, "float32"),
        (True, True, 128, "bfloat16"),
        (True, True, 64, "float32"),
        (False, True, 512, "float32"),
    ],
)
def test_a_cpu_gets_bfloat16_where_torch_has_native_kernels(monkeypatch, native, has_kernels, width, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_f": True, "avx512_bf16": native})
    monkeypatch.setattr(precision, "_has_bf16_kernels", lambda: has_kernels)
    assert choose_dtype("auto", torch.device("cpu"), width) == dtype


def test_a_resumed_run_keeps_its_precision_on_a_machine_that_would_get_another(
    tmp_path, text_file, base_model, monkeypatch
):
    shape = {"hidden_size": 256, "num_hidden_layers": 1, "intermediate_size": 32, "max_seq_len": 16, "batch_size": 1}
    settings = {"data_path": (str(text_file),), "tokenizer": str(base_model), "val_fraction": 0, **shape}
    monkeypatch.setattr(cpu, "has_native_bf16", lambda: False)
    pretrain(PretrainOptions(out_dir=tmp_path / "old", max_steps=1, **settings))
    monkeypatch.setattr(cpu, "has_native_bf16", lambda: True)
    monkeypatch.setattr(precision, "_has_bf16_kernels", lambda: True)
    for name, dtype in (("old", "float32"), ("new", "bfloat16")):
        pretrain(PretrainOptions(out_dir=tmp_path / name, max_steps=2, resume=True, **settings))
        assert read_toml(tmp_path / name / "config.toml")["dtype"] == dtype


def test_a_command_is_quoted_for_the_shell_at_hand(monkeypatch):
    words = ["mindling", "chat", "--model", r"C:\runs\R&D run", "--out", r"runs\模型"]
    assert shell_command(words) == r"mindling chat --model 'C:\runs\R&D run' --out 'runs\模型'"
    monkeypatch.setattr(sys, "platform", "win32")
    assert shell_command(words) == r'mindling chat --model "C:\runs\R&D run" --out runs\模型'
