"""Checking, before a model is written, that it may go where it is sent, and fits the number type it is stored in."""

from collections.abc import Iterable
from pathlib import Path

import torch

from mindling.errors import MindlingError
from mindling.files import entries
from mindling.model.gpt import GPT

MODEL_FOLDER_FILES = {
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "training_record.json",
}


def claim_file(path: Path, flag: str, *, overwrite: bool) -> Path:
    """The absolute path of a file that may be written."""
    target = path.expanduser().resolve()
    if target.is_dir():
        raise MindlingError(f"{flag} {path} is a folder. Name a file, such as {path / 'model.gguf'}.")
    if target.exists() and not overwrite:
        raise MindlingError(f"{path} already exists. Choose another {flag}, or pass --overwrite to replace it.")
    return target


def claim_folder(path: Path, flag: str, *, overwrite: bool) -> Path:
    """The absolute path of a model folder that may be written. Writing it replaces everything inside."""
    target = path.expanduser().resolve()
    if not target.exists():
        return target
    if not target.is_dir():
        raise MindlingError(f"{flag} {path} is a file, but a model is a folder. Choose another {flag}.")
    names = entries(target)
    if others := sorted(names - MODEL_FOLDER_FILES):
        raise MindlingError(
            f"{path} already exists and holds more than a model ({', '.join(others[:3])}), which even --overwrite "
            f"will not delete. Choose another {flag}."
        )
    if names and not overwrite:
        raise MindlingError(f"{path} already exists. Choose another {flag}, or pass --overwrite to replace it.")
    return target


def refuse_own_input(target: Path, flag: str, inputs: Iterable[Path]) -> None:
    """`inputs` are the folders that the model is read from. A GGUF file beside the weights is not one of theirs."""
    for folder in inputs:
        files = (
            [file for file in folder.iterdir() if file.is_file() and file.suffix != ".gguf"] if folder.is_dir() else []
        )
        if target.exists() and any(target.samefile(path) for path in (folder, *files)):
            raise MindlingError(f"{flag} {target} is the model being exported, or a part of it. Choose another {flag}.")


def check_weights_fit(model: GPT, dtype: torch.dtype) -> None:
    for name, weight in model.state_dict().items():
        if not weight.isfinite().all():
            raise MindlingError(f"{name} holds NaN or infinity: the training diverged. Use an earlier checkpoint.")
        if (largest := weight.abs().max().item()) > torch.finfo(dtype).max:
            raise MindlingError(f"{name} reaches {largest:.3g}, which is too large for {dtype}. Use --dtype fp32.")
