"""Mindling as a contestant: the real program in a process of its own, or its real parts an update at a time."""

import math
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import torch

from benchmarks.corpus import DEVICE, SEQUENCE, Corpus
from mindling.model.config import SHAPE_FLAGS, ModelConfig
from mindling.model.gpt import GPT
from mindling.model.recording import recordable_stream
from mindling.train.data.batching.lanes import LanePosition, Stream
from mindling.train.data.batching.pools import BatchMaker
from mindling.train.data.batching.source import DataPosition, FileSource
from mindling.train.data.rows.documents import Documents
from mindling.train.data.rows.reader import Reader
from mindling.train.hardware import cpu
from mindling.train.hardware.processes import build_accelerator, joined
from mindling.train.objectives import NextToken
from mindling.train.objectives.routing import Balanced
from mindling.train.optim.build import build_optimizer
from mindling.train.options import PretrainOptions
from mindling.train.options.facts import DataFacts, MachineKind, Origin
from mindling.train.recipe import Recipe, choose
from mindling.train.report.curves import read_metrics
from mindling.train.update import WeightUpdater


def pretrain_command(folder: Path, flags: Sequence[object]) -> list[str]:
    return [sys.executable, "-m", "mindling", "pretrain", "--out_dir", str(folder), *map(str, flags)]


def pretrain(
    folder: Path, flags: Sequence[object], setup: str = "", checkout: Path | None = None
) -> tuple[list[dict[str, Any]], str]:
    """Run afresh, and return the metrics and what was said. `setup` is Python that runs first, with torch.

    `checkout` holds another version of Mindling. The run starts in that folder, where Python looks first.
    """
    shutil.rmtree(folder, ignore_errors=True)
    words = pretrain_command(folder, flags)
    if setup:
        words[1:3] = ["-c", f"from mindling.cli import main; import torch; {setup}; main()"]
    result = subprocess.run(words, capture_output=True, text=True, check=False, cwd=checkout)
    if result.returncode:
        raise RuntimeError(result.stderr)
    return read_metrics(folder / "metrics.jsonl"), result.stderr


def corpus_flags(corpus: Corpus, shape: ModelConfig) -> list[object]:
    sizes = [word for name in SHAPE_FLAGS[:-1] for word in (f"--{name}", getattr(shape, name))]
    files = ["--data_path", corpus.folder / "train.jsonl", "--val_path", corpus.folder / "held_out.jsonl"]
    return [*files, "--no_fit_to_data", "--tokenizer", corpus.folder, *sizes]


def standard_recipe(options: PretrainOptions) -> Recipe:
    """What these flags and --no_fit_to_data would make of a large corpus."""
    machine = MachineKind(DEVICE.type, dtype="float32" if options.dtype == "auto" else options.dtype)
    return choose(options.filled(fit_to_data=False), DataFacts(bytes=1e9), machine, Origin())


@contextmanager
def training_parts(corpus: Corpus, options: PretrainOptions) -> Iterator[tuple[WeightUpdater, FileSource]]:
    recipe = standard_recipe(options)
    reader = Reader.open([str(corpus.folder / "train.jsonl")], Documents(), options)
    maker = BatchMaker(reader, corpus.tokenizer, recipe.batch_size, SEQUENCE, pin_memory=DEVICE.type == "cuda")
    stream = Stream(
        maker, recipe.accumulation_steps, options.seed, workers=4 if DEVICE.type == "cuda" else 0, epochs=math.inf
    )
    with joined(DEVICE), closing(stream), recordable_stream(DEVICE, bool(options.cuda_graphs)):
        if DEVICE.type == "cpu":
            cpu.keep_freed_memory()
        torch.manual_seed(0)
        model = GPT(recipe.shape).to(DEVICE)
        model.gradient_checkpointing = options.gradient_checkpointing
        accelerator = build_accelerator(options, recipe, DEVICE, [])
        objective = (
            Balanced(NextToken(model), options.router_aux_loss_coef) if model.config.num_experts else NextToken(model)
        )
        updater = WeightUpdater(accelerator, objective, build_optimizer(model, recipe), options.grad_clip)
        source = FileSource(stream, updater.objective.count)
        source.seek(DataPosition([LanePosition()] * recipe.accumulation_steps))
        if options.compile or options.cuda_graphs:
            wishes = {"compile": bool(options.compile), "cuda_graphs": bool(options.cuda_graphs)}
            updater.runner.speed_up(source.peek(), recipe, **wishes)
        yield updater, source
