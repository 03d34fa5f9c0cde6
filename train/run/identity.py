"""The facts about a run that may not change when it is resumed, and its line in the model's record."""

import re
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mindling.errors import MindlingError
from mindling.hubs import HUB_ID
from mindling.model.config import EXPERT_FLAGS, SHAPE_FLAGS
from mindling.text import counted
from mindling.tokenizer.bpe import Tokenizer
from mindling.train.objectives import Objective
from mindling.train.options import TrainOptions
from mindling.train.run.data import PIECE_BYTES, READER_VERSION, RunData
from mindling.train.run.initial_model import InitialModel

# These decide which examples each update holds, or what the saved optimizer state means.
KEPT_ON_RESUME = (
    *("seed", "max_seq_len", "batch_size", "text_key", "columns", "data_weights", "optimizer"),
    *("lora_rank", "lora_alpha", "lora_targets", "rope_scaling_factor", "preset", *SHAPE_FLAGS, *EXPERT_FLAGS),
)
# Kept beside the identity, and not compared: the first command may be repeated although its size was fitted.
ASKED_BATCH_SIZE = "batch size asked for"
FILES_RECORDED = 10
# What a run had, if it began before these flags existed.
UNSET: dict[str, Any] = {"--columns": [], "--data_weights": [], "--rope_scaling_factor": None}
UNSET |= {f"--{name}": None for name in EXPERT_FLAGS}


def identity_of(options: TrainOptions, initial: InitialModel, tokenizer: Tokenizer, data: RunData) -> dict[str, Any]:
    kept = {name: value for name, value in asdict(options).items() if name in KEPT_ON_RESUME}
    return {
        "stage": options.stage,
        **{f"--{name}": list(value) if isinstance(value, tuple) else value for name, value in kept.items()},
        "data": [source.watch.fingerprint if source.watch else source.fingerprint() for source in data.reader.files],
        "data digests": [source.watch.digest if source.watch else source.digest() for source in data.reader.files],
        PIECE_BYTES: data.piece_bytes,
        **({} if data.reader.inputs.legacy else {READER_VERSION: data.reader.inputs.version}),
        "tokenizer": tokenizer.fingerprint,
        "starting model": initial.fingerprint,
        "held-out share (--val_path, --val_fraction)": 0 if options.val_path else options.val_fraction,
    }


def refuse_changes(saved: Mapping[str, Any], now: Mapping[str, Any], data_names: list[str]) -> None:
    """Compare what a run must keep in order to go on where it stopped."""
    differences, saved = [], {name: value for name, value in UNSET.items() if name in now} | dict(saved)
    for name in (name for name in saved if saved[name] != now.get(name) and name != ASKED_BATCH_SIZE):
        if name == "data digests" and saved["data"] != now["data"]:
            continue
        if name in ("data", "data digests") and len(saved[name]) == len(now[name]):
            changed = [file for file, a, b in zip(data_names, saved[name], now[name], strict=True) if a != b]
            differences.append(f"the data in {', '.join(changed)} has changed")
        elif name == "data":
            differences.append(f"the data was {counted(len(saved[name]), 'file')}, and is now {len(now[name])}")
        elif name.startswith("--") or name == "stage":
            differences.append(f"{name} was {saved[name]}, and is now {now.get(name)}")
        elif name == "starting model":
            differences.append(
                "the starting model has changed (a run that is trained further keeps it as model-step-N)"
            )
        else:
            differences.append(f"the {name} has changed")
    if differences:
        raise MindlingError(
            f"This run cannot be resumed: {'; '.join(differences)}. Put that back, "
            "or start a new run from its weights with --model and another --out_dir."
        )


def stage_record(options: TrainOptions, initial: InitialModel, data: RunData, objective: Objective) -> dict[str, Any]:
    """This goes wherever the model goes, so it holds no local paths."""
    files = [Path(name).name for source in data.reader.files for name, _ in source.parts]
    if len(files) > FILES_RECORDED:
        files = [*files[: FILES_RECORDED // 2], f"and {len(files) - FILES_RECORDED // 2:,} more files"]
    return {
        "stage": options.stage,
        "data": files if options.data_path else ["built-in generated sample"],
        "optimizer": options.optimizer,
        "learning_rate": options.peak_rate,
        "max_seq_len": options.max_seq_len,
        **({"rope_scaling_factor": options.rope_scaling_factor} if options.rope_scaling_factor else {}),
        "lora_rank": getattr(options, "lora_rank", 0),
        "base": options.model
        if re.fullmatch(HUB_ID, options.model or "") and not Path(str(options.model)).exists()
        else None,
        "base_fingerprint": initial.fingerprint,
        "figures": {figure.name: figure.label for figure in objective.declared},
    }
