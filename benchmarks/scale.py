"""Does anything grow with the file? Makes sorted files of 40 MB, 160 MB and 1.6 GB, and starts a run on each."""

import json
import re
import shutil
import subprocess
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import psutil
import tyro

from benchmarks.corpus import SEQUENCE, Corpus, CorpusOptions, hardware, print_table
from benchmarks.ours import pretrain_command
from mindling.locate import checkpoint_folders
from mindling.manifest import MANIFEST, STATE
from mindling.train.checkpoint import files as checkpoint
from mindling.train.data.batching.lanes import LanePosition, Stream
from mindling.train.data.batching.pools import BatchMaker
from mindling.train.data.files.blocks import BlockIds
from mindling.train.data.rows.documents import Documents
from mindling.train.data.rows.held_out import split_off
from mindling.train.data.rows.reader import Reader
from mindling.train.options.data import DataOptions
from mindling.train.report.curves import read_metrics

LANES, BATCH_SIZE, SEED, STEPS = 4, 16, 42, 3


@dataclass(frozen=True, kw_only=True)
class Options(CorpusOptions):
    """The model is `tiny`, so that the memory is the data path's. The files are deleted afterwards."""

    megabytes: tuple[int, ...] = (40, 160, 1600)
    """The sizes to try."""


def is_chinese(text: str) -> bool:
    return re.search("[\u4e00-\u9fff]{4}", text[:200]) is not None


def write_sorted(path: Path, texts: list[str], size: int) -> float:
    """All the Chinese first, then all the English, each row distinct. Returns the Chinese share of the rows."""
    lines = {
        language: [json.dumps(t, ensure_ascii=False)[1:] for t in texts if is_chinese(t) == language]
        for language in (True, False)
    }
    copies = max(1, round(size / sum(len(line.encode()) + 16 for part in lines.values() for line in part)))
    with path.open("w", encoding="utf-8") as file:
        for part in lines.values():
            for copy in range(copies):
                file.writelines(f'{{"text": "{copy} {line}}}\n' for line in part)
    return len(lines[True]) / len(texts)


def run(folder: Path, flags: list[object]) -> tuple[float, float]:
    """Seconds from the start of the process to the start of its first update, and its peak memory in MB."""
    metrics = folder / "metrics.jsonl"

    def updates() -> list[dict[str, float]]:
        return [row for row in read_metrics(metrics) if "loss" in row] if metrics.exists() else []

    before, started, first_row, peak = len(updates()), time.perf_counter(), 0.0, 0
    process = psutil.Popen(pretrain_command(folder, [*flags, "--no_fit_to_data"]), stderr=subprocess.DEVNULL)
    while process.poll() is None:
        peak = max(peak, process.memory_info().rss)
        if not first_row and len(updates()) > before:
            first_row = time.perf_counter() - started
        time.sleep(0.05)
    seconds = [0.0, *(row["train_seconds"] for row in updates())]
    return first_row - (seconds[before + 1] - seconds[before]), peak / 1e6


def move_to_90_percent(folder: Path, plans: list[list[BlockIds]]) -> None:
    """Training that far would take days on a CPU, so the checkpoint's position is moved instead."""
    newest = checkpoint_folders(folder)[-1]
    state, manifest = checkpoint.read_state(newest), json.loads((newest / MANIFEST).read_text())
    for lane, plan in zip(state["run"]["places"], plans, strict=True):
        lane["pool"] = int(0.9 * len(plan))
    (newest / STATE).write_text(json.dumps(state))
    del manifest["files"][STATE]
    (newest / MANIFEST).write_text(json.dumps(manifest))


def main() -> None:
    options = tyro.cli(Options, use_underscores=True)
    corpus, data, folder = Corpus.prepare(options), options.work_dir / "sorted.jsonl", options.work_dir / "scale-run"
    rows = []
    for megabytes in options.megabytes:
        true_share = write_sorted(data, corpus.texts(), megabytes * 10**6)
        reader = Reader.open([str(data)], Documents(), DataOptions())
        with closing(Stream(BatchMaker(reader, corpus.tokenizer, BATCH_SIZE, SEQUENCE), LANES, SEED)) as stream:
            stream.seek(0, [LanePosition()] * LANES)
            plans = [lane.plan for lane in stream.lanes]
        early = [
            is_chinese(text)
            for plan in plans
            for pool in plan[: -(-len(plan) // 20)]
            for (text,) in reader.read(pool).records
        ]
        held_out = [is_chinese(text) for (text,) in split_off(reader, 0.02).values()]
        shares = [true_share, sum(early) / len(early), sum(held_out) / len(held_out)]

        shutil.rmtree(folder, ignore_errors=True)
        flags = ["--data_path", data, "--tokenizer", corpus.folder, "--preset", "tiny", "--log_interval", 1]
        start, memory = run(folder, [*flags, "--max_steps", STEPS])
        move_to_90_percent(folder, plans)
        resume, _ = run(folder, [*flags, "--max_steps", STEPS + 1, "--resume"])
        size = f"{data.stat().st_size / 1e6:,.0f} MB"
        rows.append(
            [size, f"{memory:,.0f} MB", f"{start:.1f} s", f"{resume:.1f} s", *(f"{share:.1%}" for share in shares)]
        )
    data.unlink()
    print(f"{hardware()}\n")
    print_table(
        ["File", "Peak memory", "First update", "Resumed at 90%", "Chinese rows", "in the first 5%", "held out"], rows
    )


if __name__ == "__main__":
    main()
