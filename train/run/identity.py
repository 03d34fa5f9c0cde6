"""All that a run is made from, by which it is resumed and a plan knows it, and its line in the model's record."""

import ast
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mindling.checkout import source_digests
from mindling.errors import MindlingError
from mindling.hubs import HUB_ID
from mindling.manifest import file_digest
from mindling.model.config import EXPERT_FLAGS
from mindling.text import counted
from mindling.tokenizer.bpe import Tokenizer
from mindling.train.data.convert.cache import THIS_READER
from mindling.train.data.files.paths import list_files
from mindling.train.data.rows.checking import first_rows
from mindling.train.data.rows.reader import Reader
from mindling.train.objectives import Objective
from mindling.train.options import TrainOptions
from mindling.train.options.settings import KEPT_ON_RESUME, effective_values
from mindling.train.recipe import Recipe
from mindling.train.run.data import HEAD_START, JOINED_PIECES, ORDER, PIECE_BYTES, WAS_MIGRATED, RunData
from mindling.train.run.initial_model import InitialModel
from mindling.train.run.migration import READER_VERSION
from mindling.train.run.teacher import public_name

# For each flag that names files, where the identity has the digest of what they hold.
INPUTS = {
    "data_path": "data digests",
    "val_path": "held-out digests",
    "model": "starting model",
    "tokenizer": "tokenizer",
    "teacher": "teacher",
}
CODE, ASKED_BATCH_SIZE = "code digests", "batch size asked for"
# A run goes on with other held-out rows, with a mended reward, and by its first command although its size was fitted.
MAY_CHANGE = (INPUTS["val_path"], CODE, ASKED_BATCH_SIZE, ORDER, READER_VERSION)
FILES_RECORDED, ROWS_ASKED = 10, 200
# What a run had, if it began before these flags existed.
UNSET: dict[str, Any] = {"--columns": [], "--data_weights": [], "--rope_scaling_factor": None, "--fresh_windows": False}
UNSET |= {"--architecture": "standard", "--packing": False}
UNSET |= {"--prompt_noise": 0.0} | {f"--{name}": None for name in EXPERT_FLAGS}


def identity_of(
    options: TrainOptions, recipe: Recipe, initial: InitialModel, tokenizer: Tokenizer, data: RunData
) -> dict[str, Any]:
    values = effective_values(options, recipe.settings())
    kept = {name: value for name, value in values.items() if name in KEPT_ON_RESUME}
    return {
        "stage": options.stage,
        **{f"--{name}": list(value) if isinstance(value, tuple) else value for name, value in kept.items()},
        "data": [source.watch.fingerprint if source.watch else source.fingerprint() for source in data.reader.files],
        **file_digests(options, data.reader),
        PIECE_BYTES: data.piece_bytes,
        JOINED_PIECES: data.joined_pieces,
        HEAD_START: asdict(data.head_start),
        WAS_MIGRATED: data.was_migrated,
        ORDER: data.order,
        READER_VERSION: THIS_READER,
        "tokenizer": tokenizer.fingerprint,
        "starting model": initial.fingerprint,
        "held-out share (--val_path, --val_fraction)": 0 if options.val_path else recipe.val_fraction,
    }


def file_digests(options: TrainOptions, reader: Reader | None) -> dict[str, list[str]]:
    """Of the data, the held-out data and the user's code. Without a `reader`, of those that can be had without it."""
    found = {CODE: sorted(map(file_digest, _with_local_imports(code_files(options))))}
    if options.val_path:
        found[INPUTS["val_path"]] = list(map(file_digest, list_files(options.val_path, splits=False).files))
    elif reader:
        found[INPUTS["val_path"]] = [source.digest() for source in reader.inputs.validation]
    return found | (data_digests(reader) if reader else {})


def data_digests(reader: Reader) -> dict[str, list[str]]:
    return {INPUTS["data_path"]: [source.watch.digest if source.watch else source.digest() for source in reader.files]}


def code_files(options: TrainOptions) -> list[Path]:
    specs = [*(getattr(options, "reward", None) or ()), *getattr(options, "tools", ())]
    return [Path(spec.rpartition(":")[0]).expanduser() for spec in specs if ":" in spec]


def _with_local_imports(files: list[Path]) -> set[Path]:
    """A file of rewards may import the modules and packages beside it."""
    found, waiting = set[Path](), [(file.parent, file) for file in files]
    while waiting:
        top, file = waiting.pop()
        if file in found or not file.is_file():
            continue
        found.add(file)
        with suppress(SyntaxError, ValueError):  # Then it imports nothing.
            nodes = list(ast.walk(ast.parse(file.read_bytes())))
            names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
            names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module]
            for name in {name.partition(".")[0] for name in names}:
                waiting += [(top, each) for each in (top / f"{name}.py", *(top / name).rglob("*.py"))]
    return found


def refuse_changes(saved: Mapping[str, Any], now: Mapping[str, Any], data_names: list[str]) -> None:
    """Compare what a run must keep in order to go on where it stopped."""
    differences, saved = [], {name: value for name, value in UNSET.items() if name in now} | dict(saved)
    if now[ORDER] != saved.get(ORDER, 0):  # The migration has found that the user's files are as they were.
        saved |= {name: now[name] for name in ("data", INPUTS["data_path"])}
    for name in (name for name in saved if saved[name] != now.get(name) and name not in MAY_CHANGE):
        if name == "data digests" and saved["data"] != now["data"]:
            continue
        if name in ("data", "data digests") and len(saved[name]) == len(now[name]):
            changed = [file for file, a, b in zip(data_names, saved[name], now[name], strict=True) if a != b]
            differences.append(f"the data in {', '.join(changed)} has changed")
        elif name == "data":
            differences.append(f"the data was {counted(len(saved[name]), 'file')}, and is now {len(now[name])}")
        elif name.startswith("--") or name == "stage":
            before, after = ("not set" if each is None else each for each in (saved[name], now.get(name)))
            differences.append(f"{name} was {before}, and is now {after}")
        else:
            differences.append(f"the {name} has changed")
    if differences:
        raise MindlingError(
            f"This run cannot be resumed: {'; '.join(differences)}. Go back to what it had, "
            + ("add --data_was_mended, " if saved["data"] != now["data"] else "")
            + "or start a new run from its weights with --model and another --out_dir."
        )


def _teachers_of(reader: Reader) -> list[str]:
    """The models that the first rows of each file name as their writers, as those of `mindling synthesize` do."""
    rows = (row for index in range(len(reader.sources)) for row in first_rows(reader, index, ROWS_ASKED))
    names = (row.get("written_by") for row in rows if isinstance(row, dict) and "messages" in row and "source" in row)
    return sorted({name for name in names if isinstance(name, str)})


def base_context(initial: InitialModel) -> int | None:
    """That of a model from elsewhere, which has no record to say on what lengths it was trained."""
    if initial.loaded is None or initial.stages:
        return None
    if initial.loaded.stages:  # These are the run's own weights, from the checkpoint that it resumes.
        return initial.loaded.stages[0].get("base_context")
    return initial.shape.max_position_embeddings


def stage_record(
    options: TrainOptions, recipe: Recipe, initial: InitialModel, data: RunData, objective: Objective
) -> dict[str, Any]:
    """This goes wherever the model goes, so it holds no local paths."""
    files = [Path(name).name for source in data.reader.files for name, _ in source.parts]
    if len(files) > FILES_RECORDED:
        files = [*files[: FILES_RECORDED // 2], f"and {len(files) - FILES_RECORDED // 2:,} more files"]
    return {
        "stage": options.stage,
        "data": files if options.data_path else ["built-in generated sample"],
        **({"written_by": teachers} if (teachers := _teachers_of(data.reader)) else {}),
        "optimizer": recipe.optimizer,
        "learning_rate": recipe.learning_rate,
        "max_seq_len": recipe.max_seq_len,
        **({"rope_scaling_factor": options.rope_scaling_factor} if options.rope_scaling_factor else {}),
        "lora_rank": getattr(options, "lora_rank", 0),
        "base": options.model
        if re.fullmatch(HUB_ID, options.model or "") and not Path(str(options.model)).exists()
        else None,
        "base_fingerprint": initial.fingerprint,
        **({"base_context": context} if (context := base_context(initial)) else {}),
        **({"taught_by": [public_name(teacher)]} if (teacher := getattr(options, "teacher", None)) else {}),
        "source": source_digests(),
        "figures": {figure.name: figure.label for figure in objective.declared},
    }
