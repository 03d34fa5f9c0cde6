"""Exporting a standalone model folder, which `transformers` and the tools built on it open."""

from pathlib import Path

import torch

from mindling.errors import MindlingError
from mindling.exchange.destination import claim_folder
from mindling.exchange.number_range import check_weights_fit
from mindling.files import written_aside
from mindling.model.folder import load_model, save_model

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def export_folder(model: str | Path, out: Path, dtype: str = "fp32", *, overwrite: bool = False) -> None:
    target = claim_folder(out, "--out", overwrite=overwrite)
    loaded = load_model(model)
    if target == loaded.folder.resolve():
        raise MindlingError(f"--out {out} is the model being exported. Choose another --out.")
    check_weights_fit(loaded.model, DTYPES[dtype])
    with written_aside(target) as folder:
        save_model(folder, loaded.model, loaded.tokenizer, loaded.stages, DTYPES[dtype])
