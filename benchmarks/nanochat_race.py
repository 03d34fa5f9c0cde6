"""Mindling against nanochat: the same text, tokenizer, depth and width, once through on one thread.

Each call trains one contestant and prints its line of the table. The clock is the processor time of the updates,
without compiling, so other programs on the machine change it little.
"""

import json
import math
import os
import shlex
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal

import torch
import torch.nn.functional as F
import tyro
from torch import Tensor

from benchmarks import ours
from mindling.model.folder import load_model
from mindling.tokenizer.bpe import Tokenizer
from mindling.train.data.files.blocks import seeded
from mindling.train.data.rows.documents import Documents
from mindling.train.data.rows.reader import Reader
from mindling.train.hardware import cpu
from mindling.train.options.data import DataOptions

POSITIONS, VOCABULARY, HELD_OUT_TOKENS = 256, 2048, 150_000
POOL_CHARACTERS = 90_000_000
SPARE_ROWS = 30
# Runs inside Mindling's process, and adds up the processor time of its loop. Evaluating and compiling are outside.
CLOCK = """import atexit, sys, time; from mindling.train.loop import TrainingLoop as Loop
spent, untimed = [], Loop.learn_from_next_batch
def timed(loop):
    began = time.process_time(); result = untimed(loop); spent.append(time.process_time() - began); return result
Loop.learn_from_next_batch = timed
atexit.register(lambda: print("Processor seconds:", sum(spent), file=sys.stderr))"""


@dataclass(frozen=True, kw_only=True)
class Options:
    data_path: tuple[str, ...]
    """Real text."""
    contestant: Literal["mindling", "nanochat"] = "mindling"
    mindling: Path | None = None
    """A checkout of another version of Mindling, to race in place of this one."""
    nanochat: Path = Path("nanochat")
    """A checkout of karpathy/nanochat."""
    work_dir: Path = Path("runs/nanochat-race")
    """For the prepared text and the runs. Use a new one for other data."""
    tokens: int = 3_000_000
    width: int = 128
    layers: int = 4
    seed: int = 0
    dtype: Literal["float32", "bfloat16"] = "bfloat16"
    """A processor without native bf16 needs float32."""
    flags: str = ""
    """More flags for `mindling pretrain`."""
    rate_scale: float = 0.5
    """The share of its own rates that nanochat gets. A half did better than a quarter, and than all."""
    no_shortcuts: bool = False
    """Switch off nanochat's paths around its blocks, for which a Llama or a Qwen3 has no weights."""


def prepare(options: Options) -> Path:
    """Whole documents in a random order. Runs of every length share the tokenizer and the held-out ones."""
    folder = options.work_dir.resolve() / "text"
    if (folder / "pool.jsonl").exists():
        return folder
    reader = Reader.open(options.data_path, Documents(), DataOptions())
    texts = sorted({" ".join(record) for record in reader.sample(POOL_CHARACTERS)})
    texts = [texts[index] for index in seeded(0).permutation(len(texts))]
    tokenizer = Tokenizer.train(texts[-len(texts) // 10 :], VOCABULARY)
    tokenizer.save(folder)
    lengths = [len(ids) + 2 for ids in tokenizer.encode_batch(texts)]  # With the start token and the end token.
    rows = [json.dumps({"text": text, "tokens": length}) + "\n" for text, length in zip(texts, lengths, strict=True)]
    held_out = first_rows(rows, HELD_OUT_TOKENS)
    (folder / "held_out.jsonl").write_text("".join(held_out))
    # Mindling measures itself on these few. The held-out ones judge it, so it must not choose its weights by them.
    (folder / "spare.jsonl").write_text("".join(rows[-SPARE_ROWS:]))
    (folder / "pool.jsonl").write_text("".join(rows[len(held_out) : -SPARE_ROWS]))
    return folder


def first_rows(rows: list[str], tokens: int) -> list[str]:
    for count, total in enumerate(accumulate(json.loads(row)["tokens"] for row in rows)):
        if total > tokens:
            return rows[:count]
    raise SystemExit(f"The text has fewer than {tokens:,} tokens.")


def training_file(folder: Path, tokens: int) -> Path:
    path = folder / f"train-{tokens}.jsonl"
    if not path.exists():
        pool = (folder / "pool.jsonl").read_text().splitlines(keepends=True)
        path.write_text("".join(first_rows(pool, tokens)))
    return path


def documents(path: Path) -> list[Tensor]:
    tokenizer = Tokenizer.load(path.parent)
    texts = [json.loads(line)["text"] for line in path.read_bytes().splitlines()]
    return [torch.tensor([tokenizer.start_id, *ids, tokenizer.end_id]) for ids in tokenizer.encode_batch(texts)]


@torch.no_grad()
def held_out_loss(model: Callable[[Tensor], Tensor], texts: list[Tensor], start_id: int) -> float:
    """Each text is read in windows. The start token is given, and not predicted."""
    total, count = 0.0, 0
    for text in texts:
        for first in range(0, len(text) - 2, POSITIONS - 1):
            window = text[first : first + POSITIONS]
            logits = model(window[None, :-1])[0]
            total += float(F.cross_entropy(logits, window[1:], ignore_index=start_id, reduction="sum"))
            count += int((window[1:] != start_id).sum())
    return total / count


def train_mindling(options: Options, folder: Path) -> tuple[Any, float]:
    text = training_file(folder, options.tokens)
    files = ["--data_path", text, "--val_path", folder / "spare.jsonl", "--tokenizer", folder]
    shape = ["--hidden_size", options.width, "--num_hidden_layers", options.layers, "--max_seq_len", POSITIONS]
    rest = ["--epochs", 1, "--num_threads", 1, "--dtype", options.dtype, "--compile", "--seed", options.seed]
    flags = [*files, *shape, *rest, *shlex.split(options.flags)]
    with tempfile.TemporaryDirectory(dir=folder.parent) as run:
        _, said = ours.pretrain(Path(run), flags, setup=f"exec({CLOCK!r})", checkout=options.mindling)
        model = load_model(run).model
    return model, float(said.split("Processor seconds:")[1].split()[0])


def train_nanochat(options: Options, folder: Path) -> tuple[Any, float]:
    """Its own model and optimizer, on windows of the joined text, with Mindling's size of update and schedule."""
    sys.path.insert(0, str(options.nanochat))
    os.environ["NANOCHAT_DTYPE"] = options.dtype
    theirs: Any = __import__("nanochat.gpt").gpt
    heads, scale = options.width // 64, options.rate_scale
    model = theirs.GPT(theirs.GPTConfig(POSITIONS, VOCABULARY, options.layers, heads, heads, options.width, "L"))
    model.init_weights()
    optimizer = model.setup_optimizer(0.008 * scale, 0.3 * scale, 0.02 * scale, 0.0, 0.5 * scale)
    compiled = torch.compile(model, dynamic=False)

    windows = torch.cat(documents(training_file(folder, options.tokens))).unfold(0, POSITIONS + 1, POSITIONS)
    rows = round((1.2 * math.sqrt(options.tokens * POSITIONS / 128) + 3 * options.width) / POSITIONS)
    batches = windows[torch.randperm(len(windows))[: len(windows) // rows * rows]].split(rows)
    spent = []
    for step, batch in enumerate(batches, start=1):
        if options.no_shortcuts:
            zero_shortcuts(model)
        began, progress = time.process_time(), step / len(batches)
        for group in optimizer.param_groups:
            group["lr"] = group["initial_lr"] * min(progress / 0.02, 0.02 + 0.98 * min(1, (1 - progress) / 0.6))
            if group["kind"] == "muon":
                group["momentum"] = 0.85 + 0.1 * min(1, step / 300)
        compiled(batch[:, :-1].contiguous(), batch[:, 1:].contiguous()).backward()
        optimizer.step()
        model.zero_grad()
        spent.append(time.process_time() - began)
    if options.no_shortcuts:
        zero_shortcuts(model)
    return model, sum(spent[2:]) / len(spent[2:]) * len(spent)  # The first updates compile.


@torch.no_grad()
def zero_shortcuts(model: Any) -> None:
    """The value embeddings, and the shares of the previous token, of the embedding and of the middle block."""
    for weight in (*model.value_embeds.parameters(), model.smear_lambda, model.x0_lambdas, model.backout_lambda):
        weight.zero_()


def main() -> None:
    options = tyro.cli(Options, use_underscores=True)
    torch.manual_seed(options.seed)
    cpu.use_cores(1, torch.device("cpu"))
    folder = prepare(options)
    train = train_nanochat if options.contestant == "nanochat" else train_mindling
    model, seconds = train(options, folder)
    held_out, start_id = documents(folder / "held_out.jsonl"), Tokenizer.load(folder).start_id
    apart, joined = (held_out_loss(model, texts, start_id) for texts in (held_out, [torch.cat(held_out)]))
    weights = sum(weight.numel() for weight in model.parameters())
    print(
        f"| {options.contestant} {options.flags} | {weights / 1e6:.2f}M | {seconds:.0f} | {apart:.3f} | {joined:.3f} |"
    )


if __name__ == "__main__":
    main()
