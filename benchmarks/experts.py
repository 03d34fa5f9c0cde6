"""A mixture of experts: its speed beside transformers' Qwen3-MoE, and its held-out loss beside a dense model's."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import tyro

from benchmarks import ours, throughput, turns
from benchmarks.corpus import DEVICE, SEQUENCE, Corpus, hardware, print_table
from mindling.model.config import PRESETS
from mindling.train.options import PretrainOptions


@dataclass(frozen=True, kw_only=True)
class Options(throughput.Options):
    """By default, time the 198m preset."""

    loss: bool = False
    """Instead, train `tiny` with and without experts, once over the text."""


def qwen3_moe(corpus: Corpus, options: throughput.Options, turn: turns.Turn, kernel: str) -> None:
    """At its best, and on our micro-batches: grouped by length, with no attention mask, and with fused AdamW."""
    import transformers

    settings = PretrainOptions(preset="tiny", batch_size=options.batch_size, dtype="float32")
    config = transformers.AutoConfig.for_model(**PRESETS["198m"].to_transformers(), output_router_logits=True)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation=kernel).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    with ours.training_parts(corpus, replace(settings, accumulation_steps=options.accumulation_steps)) as (_, source):
        while True:
            update = source.next()
            for batch in (each.to(DEVICE) for each in update.micro_batches):
                labels = torch.full([batch.ids.numel()], -100, device=DEVICE).index_put(
                    (batch.positions,), batch.targets
                )
                shifted: dict[str, Any] = {
                    "shift_labels": labels.view(batch.ids.shape),
                    "num_items_in_batch": update.count,
                }
                model(batch.ids, labels=batch.ids, use_cache=False, **shifted).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            turn(update.count)


def compare_speed(options: Options) -> None:
    same = {"dtype": "float32", "compile": False}
    contestants = {
        "Mindling, 198m": throughput.entered(throughput.mindling, options, **same, preset="198m"),
        "transformers, grouped_mm": throughput.entered(qwen3_moe, options, kernel="grouped_mm"),
        "transformers, eager": throughput.entered(qwen3_moe, options, kernel="eager"),
        "Mindling, 64m (dense)": throughput.entered(throughput.mindling, options, **same, preset="64m"),
    }
    with turns.started(contestants) as pipes:
        speeds = turns.take_turns(pipes, options.rounds)
    rate = speeds["Mindling, 198m"].tokens_per_s
    print(f"{hardware()}; fp32; updates of {options.accumulation_steps} x {options.batch_size} x {SEQUENCE}\n")
    print_table(
        ["", "Tokens/s", "Mindling's 198m is", "Peak GB"],
        [
            [name, f"{s.tokens_per_s:,.0f}", f"{rate / s.tokens_per_s:.2f}x", f"{s.memory_gb:.1f}"]
            for name, s in speeds.items()
        ],
    )


def compare_loss(options: Options) -> None:
    corpus, rows = Corpus.prepare(options), []
    flags = [*ours.corpus_flags(corpus, PRESETS["tiny"]), "--config", "fast", "--max_seq_len", 128]

    def train(name: str, *more: object) -> dict[str, Any]:
        metrics, _ = ours.pretrain(options.work_dir / "experts" / name, [*flags, *more])
        last = {key: value for row in metrics for key, value in row.items()}
        rows.append([name, f"{last['tokens']:,}", f"{last['train_seconds']:.0f}", f"{last['val_loss']:.3f}"])
        return last

    dense = train("dense")
    train("4 experts, equal tokens", "--num_experts", 4)
    train("4 experts, equal time", "--num_experts", 4, "--max_minutes", dense["train_seconds"] / 60)
    print(f"{hardware()}\n")
    print_table(["", "Tokens", "Seconds", "Held-out loss"], rows)


if __name__ == "__main__":
    chosen = tyro.cli(Options, use_underscores=True)
    (compare_loss if chosen.loss else compare_speed)(chosen)
