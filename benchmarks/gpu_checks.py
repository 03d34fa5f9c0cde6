"""What has to work on a GPU. `gpu_check` runs these."""

import subprocess
import time
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks import ours
from benchmarks.corpus import DEVICE, Corpus, CorpusOptions
from mindling.train.options import PretrainOptions
from mindling.train.report.curves import read_metrics

ON_GPU = DEVICE.type == "cuda"
PRESET = "26m" if ON_GPU else "tiny"
VARIANTS = {
    "plain": ["--no_compile"],
    "compiled": ["--compile"],
    "graphs": ["--no_compile", "--cuda_graphs"],
    "compiled graphs": ["--compile", "--cuda_graphs"],
    "fp16 accumulation": ["--compile", "--cuda_graphs"],
}
# A GeForce card multiplies faster if it also adds in fp16. No flag offers that until its loss has been seen on a card.
SETUPS = {"fp16 accumulation": "torch.backends.cuda.matmul.allow_fp16_accumulation = True"}
# What was found, and whether it passed. A figure, or a check that could not run, has None.
Finding = tuple[str, bool | None]
Rows = list[dict[str, Any]]


class Checks:
    def __init__(self, options: CorpusOptions) -> None:
        self.corpus = Corpus.prepare(options)
        small = [] if ON_GPU else ["--batch_size", 1, "--accumulation_steps", 1, "--max_seq_len", 32, "--max_steps", 6]
        data = ["--data_path", self.corpus.folder / "train.jsonl", "--tokenizer", self.corpus.folder]
        sizes = ["--max_steps", 40, "--log_interval", 1, "--save_interval", 2 + 18 * ON_GPU, "--val_fraction", 0.002]
        self.flags = [*data, "--preset", PRESET, *sizes, *small, "--dtype", "float16"]

    def plain(self, dtype: str = "float16") -> Rows:
        """Several checks compare with this run, so it is kept."""
        folder = self.corpus.folder / f"check-{dtype}"
        if not (folder / "model").is_dir():
            ours.pretrain(folder, [*self.flags, *VARIANTS["plain"], "--dtype", dtype])
        return read_metrics(folder / "metrics.jsonl")

    def precision(self, dtype: str) -> Finding:
        if dtype == "bfloat16" and ON_GPU and not torch.cuda.is_bf16_supported(including_emulation=False):
            return "this card has no bf16", None
        half, full = self.plain(dtype), self.plain("float32")
        loss, speed, memory = ((last(half, key), last(full, key)) for key in ("val_loss", "tokens_per_s", "memory_gb"))
        found = f"held-out loss {loss[0]:.3f} against {loss[1]:.3f}; {speed[0] / speed[1]:.2f}x the speed"
        return f"{found} in {memory[0] / memory[1]:.0%} of the memory", abs(loss[0] - loss[1]) < 0.1

    def attention(self) -> Finding:
        settings = PretrainOptions(preset=PRESET, accumulation_steps=1, dtype="float16" if ON_GPU else "float32")  # type: ignore[arg-type]
        with (
            ours.training_parts(self.corpus, settings) as (updater, source),
            profile(activities=[ProfilerActivity.CPU]) as seen,
        ):
            batch = source.next()
            updater.update(batch.micro_batches, batch.count)
        names = {event.key for event in seen.key_averages() if event.key.startswith("aten::_scaled_dot_product")}
        return ", ".join(sorted(names)), bool(names) and not any("math" in name or "cudnn" in name for name in names)

    def fast_path(self, variant: str) -> Finding:
        rows, said = run_variant(self.corpus.folder / "check-run", self.flags, variant)
        if refusals := fast_path_refusals(said):
            return refusals, False if ON_GPU else None
        gap = self._gap(rows)
        return f"held-out loss differs by {gap:.4f}", gap < 0.05

    def out_of_memory(self, variant: str) -> Finding:
        if not ON_GPU:
            return "needs a GPU", None
        # A real shortage: torch's allocator is allowed 60% of what the run took when it had room.
        allowed = 0.6 * last(self.plain(), "memory_gb") * 2**30 / torch.cuda.get_device_properties(0).total_memory
        limit = f"torch.cuda.set_per_process_memory_fraction({allowed})"
        rows, said = ours.pretrain(self.corpus.folder / "check-run", [*self.flags, *VARIANTS[variant]], limit)
        incidents, gap = [row["detail"] for row in rows if row.get("event") == "out_of_memory"], self._gap(rows)
        found = (
            f"{'; '.join(incidents) or 'no shortage'}; held-out loss differs by {gap:.4f} {fast_path_refusals(said)}"
        )
        return found, bool(incidents) and gap < 0.05 and not fast_path_refusals(said)

    def resume(self) -> Finding:
        folder = self.corpus.folder / f"check-resume-{time.time_ns()}"
        words = ours.pretrain_command(folder, [*self.flags, *VARIANTS["plain"], "--resume"])
        with subprocess.Popen(words, stderr=subprocess.DEVNULL) as process:
            while process.poll() is None and len(list(folder.glob("checkpoints/step-*"))) < 2:
                time.sleep(0.01)
            process.kill()
        subprocess.run(words, capture_output=True, check=True)
        rows = read_metrics(folder / "metrics.jsonl")
        resumed, gap = any(row.get("event") == "resume" for row in rows), self._gap(rows)
        return f"held-out loss differs by {gap:.4f}", resumed and gap < 0.05 and last(rows, "tokens") == last(
            self.plain(), "tokens"
        )

    def _gap(self, rows: Rows) -> float:
        return abs(last(rows, "val_loss") - last(self.plain(), "val_loss"))


def run_variant(folder: Path, flags: list[object], variant: str) -> tuple[Rows, str]:
    return ours.pretrain(folder, [*flags, *VARIANTS[variant]], SETUPS.get(variant, ""))


def fast_path_refusals(said: str) -> str:
    return " ".join(line for line in said.splitlines() if line.startswith("Training without"))


def last(rows: Rows, key: str) -> float:
    return float([row[key] for row in rows if key in row][-1])
