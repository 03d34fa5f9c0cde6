"""How good a model the defaults make of a small text, beside a compressor and beside settings chosen by hand."""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro

from benchmarks import ours
from benchmarks.corpus import hardware, print_table
from mindling.model.record import read_stages
from mindling.train.options.settings import saved_settings
from mindling.train.report.baselines import compress
from mindling.train.report.verdict import read_verdict

MOST_HELD_OUT_BYTES = 120_000


@dataclass(frozen=True, kw_only=True)
class Options:
    """Each run is kept, so a comparison that was interrupted goes on where it stopped."""

    texts: tuple[Path, ...] = ()
    """Plain text in UTF-8. As in nanoGPT, the last tenth of each is held out, but at most 120 kB."""
    max_minutes: float | None = None
    """Of each run. Without it, the runs have no limit."""
    by_hand: bool = False
    """Also try the neighbours of what the defaults choose."""
    side_by_side: int = 1
    """Above 1, this many runs are made at once, on one thread each."""
    notes_and_faq: tuple[Path, Path] | None = None
    """Pretrain on the first, and teach the questions and answers of the second."""
    work_dir: Path = Path("runs/benchmarks/small_data")
    """For the runs."""


def split(text: Path, folder: Path) -> tuple[str, str]:
    content = text.read_bytes()
    cut = len(content) - min(len(content) - int(0.9 * len(content)), MOST_HELD_OUT_BYTES)
    training, held_out = (part.decode(errors="ignore") for part in (content[:cut], content[cut:]))
    folder.mkdir(parents=True, exist_ok=True)
    # A row is held in memory whole, so a long text goes in several.
    rows = (training[start : start + 2_000_000] for start in range(0, len(training), 2_000_000))
    (folder / "train.jsonl").write_text("".join(json.dumps({"text": row}) + "\n" for row in rows))
    (folder / "held_out.jsonl").write_text(json.dumps({"text": held_out}) + "\n")
    return training, held_out


def bits_per_byte(options: Options, folder: Path, name: str, flags: dict[str, Any]) -> float:
    if not (folder / name / "model").exists():
        flags = flags | ({"max_minutes": options.max_minutes} if options.max_minutes else {})
        flags |= {"num_threads": 1} if options.side_by_side > 1 else {}
        flags |= {"data_path": folder / "train.jsonl", "val_path": folder / "held_out.jsonl"}
        ours.pretrain(folder / name, [f"--{flag}={value}" for flag, value in flags.items()])
    return float(read_stages(folder / name / "model")[-1]["held_out"]["val_bits_per_byte"])


def neighbours(chosen: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each changes one thing. What follows from that is still chosen by the run."""
    yield "wider", {"hidden_size": chosen["hidden_size"] + 32}
    yield "twice the vocabulary", {"vocab_size": 2 * chosen["vocab_size"]}
    yield (
        "half the update",
        {"batch_size": max(1, chosen["batch_size"] * chosen["accumulation_steps"] // 2), "accumulation_steps": 1},
    )


def compare_texts(options: Options) -> None:
    folders = [options.work_dir / f"{text.stem}-{options.max_minutes}" for text in options.texts]
    parts = [split(text, folder) for text, folder in zip(options.texts, folders, strict=True)]

    def row(text: Path, folder: Path, training: str, held_out: str) -> list[object]:
        found, chosen = bits_per_byte(options, folder, "defaults", {}), saved_settings(folder / "defaults")
        tried = neighbours(chosen) if options.by_hand else ()
        others = {name: bits_per_byte(options, folder, name, flags) for name, flags in tried}
        return [
            f"{text.name}, {len(training.encode()) / 1e6:.1f} MB",
            f"{chosen['num_hidden_layers']} x {chosen['hidden_size']}, {chosen['vocab_size']} tokens",
            f"{compress([training], [held_out]).bits_per_byte:.3f}",
            f"{found:.3f}",
            ", ".join(f"{name} {value:.3f}" for name, value in others.items()),
        ]

    with ThreadPoolExecutor(options.side_by_side) as pool:
        rows = list(pool.map(row, options.texts, folders, *zip(*parts, strict=True)))
    print_table(["Text", "Chosen", "Compressor", "Defaults", "By hand"], rows)


def teach_faq(notes: Path, faq: Path, folder: Path) -> None:
    from mindling.cli import main as mindling

    mindling(["pretrain", "--data_path", str(notes), "--out_dir", str(folder / "base"), "--resume"])
    mindling(
        ["sft", "--model", str(folder / "base"), "--data_path", str(faq), "--out_dir", str(folder / "chat"), "--resume"]
    )
    verdict = read_verdict(folder / "chat")
    print(verdict.finding if verdict else "The run has no verdict.")


def main() -> None:
    options = tyro.cli(Options, use_underscores=True)
    print(f"{hardware()}\n")
    if options.texts:
        compare_texts(options)
    if options.notes_and_faq:
        teach_faq(*options.notes_and_faq, options.work_dir / "faq")


if __name__ == "__main__":
    main()
