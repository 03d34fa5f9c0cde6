"""What all contestants share: the text, the held-out rows, the tokenizer, and how a model is scored."""

import json
import platform
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch

from mindling.model.gpt import GPT
from mindling.tokenizer.bpe import Tokenizer
from mindling.train.data.batching.batches import Batch
from mindling.train.data.batching.padding import group_examples
from mindling.train.data.files.blocks import seeded
from mindling.train.data.rows.documents import Documents
from mindling.train.data.rows.held_out import split_off
from mindling.train.data.rows.reader import Reader
from mindling.train.data.rows.vocabulary import train_tokenizer
from mindling.train.hardware.cpu import cores_per_process
from mindling.train.objectives import NextToken
from mindling.train.options.data import DataOptions
from mindling.train.report.evaluation import measure

SEQUENCE = 512
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@dataclass(frozen=True, kw_only=True)
class CorpusOptions:
    data_path: tuple[str, ...]
    """Real text."""
    work_dir: Path = Path("runs/benchmarks")
    """For the prepared text, the runs and the results. Use a new one for other data."""
    tokens: int = 2_000_000
    """How much text the baseline trains on."""
    vocab_size: int = 6400
    """Of the tokenizer that is trained on the text."""


@dataclass(frozen=True)
class Corpus:
    folder: Path
    tokenizer: Tokenizer

    @classmethod
    def prepare(cls, options: CorpusOptions) -> Self:
        folder = options.work_dir / f"text-{options.tokens}-{options.vocab_size}"
        if not (folder / "train.jsonl").exists():
            reader = Reader.open(options.data_path, Documents(), DataOptions())
            held_out = split_off(reader, 0.02)
            tokenizer = train_tokenizer(reader, options.vocab_size, held_out)
            tokenizer.save(folder)
            _write(folder / "held_out.jsonl", [" ".join(record) for record in held_out.values()])
            rows = [" ".join(r) for r in reader.sample(6 * options.tokens) if reader.content_hash(r) not in held_out]
            rows = [rows[index] for index in seeded(0).permutation(len(rows))]
            targets = torch.tensor([min(len(ids) + 1, SEQUENCE - 1) for ids in tokenizer.encode_batch(rows)])
            _write(folder / "train.jsonl", rows[: int((targets.cumsum(0) <= options.tokens).sum())])
        return cls(folder, Tokenizer.load(folder))

    def texts(self, name: str = "train") -> list[str]:
        return [json.loads(line)["text"] for line in (self.folder / f"{name}.jsonl").read_bytes().splitlines()]

    def cut_rows(self) -> list[list[int]]:
        """The training text as MiniMind sees it: what is past the sequence length is lost."""
        return [[1, *ids[: SEQUENCE - 2], 2] for ids in self.tokenizer.encode_batch(self.texts())]

    def held_out_loss(self, model: GPT) -> float:
        examples = Documents().encode([[text] for text in self.texts("held_out")], self.tokenizer, SEQUENCE).examples
        batches = (Batch.of(group, SEQUENCE) for group in group_examples(examples, 4, SEQUENCE))
        objective = NextToken(model)
        return measure(objective, self.tokenizer, batches).figures(objective)["loss"]


def hardware() -> str:
    name = (
        torch.cuda.get_device_name() if DEVICE.type == "cuda" else f"{cores_per_process()} {platform.machine()} cores"
    )
    return f"{name}, torch {torch.__version__}"


def wait_for_device() -> None:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for cells in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
    print()


def _write(path: Path, texts: Sequence[str]) -> None:
    path.write_text("".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts), encoding="utf-8")
