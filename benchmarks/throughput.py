"""Real target tokens a second, over whole updates, loading included."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, cycle, islice
from typing import Any, Literal

import torch
import torch.nn.functional as F
import tyro

from benchmarks import ours
from benchmarks.corpus import DEVICE, SEQUENCE, Corpus, CorpusOptions, hardware, print_table
from benchmarks.turns import SPINNING, Contestant, Speed, Turn, started, take_turns
from mindling.model.config import ModelConfig
from mindling.model.gpt import GPT
from mindling.train.data.batching.batches import Batch
from mindling.train.hardware.cpu import has_native_bf16
from mindling.train.hardware.precision import choose_dtype
from mindling.train.options import PretrainOptions

ON_GPU = DEVICE.type == "cuda"
MODELS: dict[str, dict[str, Any]] = {
    "26m": {"preset": "26m"},
    "small": {"preset": "tiny", "num_hidden_layers": 4, "optimizer": "muon"},
}


@dataclass(frozen=True, kw_only=True)
class Options(CorpusOptions):
    """Time Mindling against the fixed-padding baseline, the transformers Trainer and nanoGPT's way of training."""

    model: Literal["26m", "small"] = "26m"
    """small has 4 layers of width 128, and Mindling trains it with Muon."""
    batch_size: int = 16 if ON_GPU else 4
    """Rows of 512 positions in a micro-batch."""
    accumulation_steps: int = 4 if ON_GPU else 2
    """Micro-batches in an update."""
    rounds: int = 30 if ON_GPU else 10
    """Timed updates for each contestant."""
    ablation: bool = False
    """Instead of the rivals, time Mindling with one thing changed at a time."""
    bfloat16: bool = ON_GPU
    """Try bf16 in the ablation. A CPU that emulates it takes minutes for an update."""

    @property
    def settings(self) -> PretrainOptions:
        """What a long run gets."""
        options = PretrainOptions(**MODELS[self.model], vocab_size=self.vocab_size, compile=True)
        options = replace(options, batch_size=self.batch_size, accumulation_steps=self.accumulation_steps)
        return replace(options, dtype=choose_dtype("auto", DEVICE, ours.standard_recipe(options).shape.hidden_size))  # type: ignore[arg-type]

    @property
    def shape(self) -> ModelConfig:
        return ours.standard_recipe(self.settings).shape


def mindling(corpus: Corpus, options: Options, turn: Turn, fixed_padding: bool = False, **changes: Any) -> None:
    with ours.training_parts(corpus, replace(options.settings, **changes)) as (updater, source):
        ungrouped = _ungrouped(corpus, options) if fixed_padding else None
        while True:
            micro_batches = (
                list(islice(ungrouped, options.accumulation_steps)) if ungrouped else source.next().micro_batches
            )
            tokens = sum(len(batch.targets) for batch in micro_batches)
            updater.update(micro_batches, tokens)
            turn(tokens)


def _ungrouped(corpus: Corpus, options: Options) -> Iterator[Batch]:
    rows = corpus.cut_rows()
    for start in cycle(range(0, len(rows) - options.batch_size, options.batch_size)):
        ids = torch.tensor([row + [0] * (SEQUENCE + 1 - len(row)) for row in rows[start : start + options.batch_size]])
        real = ids[:, 1:] != 0
        yield Batch(ids[:, :-1], real.flatten().nonzero()[:, 0], ids[:, 1:][real], [], int(real.sum()))


def baseline(corpus: Corpus, options: Options, turn: Turn) -> None:
    from benchmarks.baseline import Baseline, Recipe

    contestant = Baseline(options.shape, Recipe(rows=options.batch_size, accumulation=options.accumulation_steps))
    for micro_batches in cycle(contestant.batches(corpus.cut_rows())):
        turn(contestant.update(micro_batches, 0.0))


def trainer(corpus: Corpus, options: Options, turn: Turn) -> None:
    """At its best: tokenized beforehand, grouped by length, no attention mask, fused AdamW, and on a GPU compiled."""
    import datasets
    import transformers

    from benchmarks.baseline import llama

    def collate(rows: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
        width = -(-max(len(row["input_ids"]) for row in rows) // 8) * 8
        ids = torch.tensor([row["input_ids"] + [0] * (width - len(row["input_ids"])) for row in rows])
        return {"input_ids": ids, "labels": ids.masked_fill(ids == 0, -100)}

    class TakingTurns(transformers.Trainer):  # type: ignore[misc]
        def get_batch_samples(self, *args: Any) -> Any:
            if self.state.global_step:
                turn(self.tokens)
            batches, count = super().get_batch_samples(*args)
            self.tokens: int = sum(int((batch["labels"][:, 1:] != -100).sum()) for batch in batches)
            return batches, count

    arguments = transformers.TrainingArguments(
        tempfile.mkdtemp(dir=options.work_dir),
        per_device_train_batch_size=options.batch_size,
        gradient_accumulation_steps=options.accumulation_steps,
        train_sampling_strategy="group_by_length",
        optim="adamw_torch_fused",
        fp16=ON_GPU,
        torch_compile=ON_GPU,
        dataloader_pin_memory=ON_GPU,
        max_steps=10**6,
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
    )
    rows = datasets.Dataset.from_dict({"input_ids": corpus.cut_rows()})
    TakingTurns(llama(options.shape), arguments, data_collator=collate, train_dataset=rows).train()


def nanogpt(corpus: Corpus, options: Options, turn: Turn) -> None:
    """Random windows of packed text, the whole model compiled, and fused AdamW, in the precision that Mindling gets."""
    from benchmarks.baseline import llama

    text = torch.tensor([*chain.from_iterable([*ids, 2] for ids in corpus.tokenizer.encode_batch(corpus.texts()))])
    windows, model = text.unfold(0, SEQUENCE + 1, 1), llama(options.shape)
    dtype = getattr(torch, options.settings.dtype)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler(DEVICE.type, enabled=dtype == torch.float16)

    @torch.compile
    def loss_of(inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(model(inputs).logits.flatten(0, 1), targets.flatten())

    while True:
        for _ in range(options.accumulation_steps):
            rows = windows[torch.randint(len(windows), (options.batch_size,))]
            rows = (rows.pin_memory() if ON_GPU else rows).to(DEVICE, non_blocking=True)
            with torch.autocast(DEVICE.type, dtype, enabled=dtype != torch.float32):
                loss = loss_of(rows[:, :-1], rows[:, 1:])
            scaler.scale(loss / options.accumulation_steps).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        turn(options.accumulation_steps * options.batch_size * SEQUENCE)


def matrix_products(corpus: Corpus, options: Options, turn: Turn) -> None:
    """The machine's limit: nothing but the model's largest product, counted as the tokens that it would train."""
    shape, dtype, rows = options.shape, getattr(torch, options.settings.dtype), options.batch_size * SEQUENCE
    # Six operations for each weight and token, and causal attention over a typical 256 positions.
    weights = sum(weight.numel() for weight in GPT(shape).parameters())
    operations_per_token = 6 * (weights + shape.num_hidden_layers * shape.hidden_size * 256)
    sizes = (rows, shape.hidden_size), (shape.hidden_size, shape.intermediate_size), (rows, shape.intermediate_size)
    left, right, out = (torch.randn(size, device=DEVICE, dtype=dtype) for size in sizes)
    repeats = 500 if ON_GPU else 30
    while True:
        for _ in range(repeats):
            torch.mm(left, right, out=out)
        turn(repeats * 2 * rows * right.numel() // operations_per_token)


def entered(train: Callable[..., None], options: Options, **changes: Any) -> Contestant:
    return Contestant(
        partial(train, Corpus.prepare(options), options, **changes), {} if train is mindling else SPINNING
    )


def compare(options: Options) -> dict[str, Speed]:
    contestants = {"Mindling": entered(mindling, options)}
    if options.ablation:
        changes: dict[str, dict[str, Any]] = {
            "not compiled": {"compile": False},
            "fixed padding, no grouping": {"fixed_padding": True, "compile": False},
            "no accumulation": {"accumulation_steps": 1},
            "gradient checkpointing": {"gradient_checkpointing": True},
            **({"bfloat16": {"dtype": "bfloat16"}} if options.bfloat16 else {}),
            **({"float32": {"dtype": "float32"}} if ON_GPU or has_native_bf16() else {}),
            **({"CUDA graphs": {"cuda_graphs": True}} if ON_GPU else {}),
        }
        contestants |= {name: entered(mindling, options, **change) for name, change in changes.items()}
    else:
        contestants["Mindling, not compiled"] = entered(mindling, options, compile=False)
        rivals = {"fixed-padding baseline": baseline, "transformers Trainer": trainer, "nanoGPT's way": nanogpt}
        contestants |= {name: entered(train, options) for name, train in rivals.items()}
    with started(contestants | {"matrix products alone": entered(matrix_products, options)}) as pipes:
        speeds = take_turns(pipes, options.rounds)
    ours_rate, limit = speeds["Mindling"].tokens_per_s, speeds["matrix products alone"].tokens_per_s
    rows = [
        [
            name,
            f"{speed.tokens_per_s:,.0f}",
            f"{speed.quartiles[0]:,.0f} to {speed.quartiles[2]:,.0f}",
            f"{ours_rate / speed.tokens_per_s:.2f}x",
            f"{speed.tokens_per_s / limit:.0%}",
            f"{speed.memory_gb:.2f}",
        ]
        for name, speed in speeds.items()
    ]
    print(f"{hardware()}; updates of {options.accumulation_steps} x {options.batch_size} x {SEQUENCE}\n")
    print_table(["", "Tokens/s", "Middle half of updates", "Mindling is", "Share of the limit", "Peak GB"], rows)
    return speeds


if __name__ == "__main__":
    compare(tyro.cli(Options, use_underscores=True))
