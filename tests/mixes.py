"""Does the guard leave healthy runs alone, and catch blow-ups? `python tests/mixes.py ENGLISH.jsonl CHINESE.jsonl`.

Each seed mixes real prose, books made of it, a log and a table. Each mix is trained at batch 1 and at the default size,
once left alone and once with its weights damaged at a random step.
"""

import json
import random
import re
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from runs import column, events, flags
from support import mindling, write_jsonl

from mindling.train.update import WeightUpdater

SHAPE = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "intermediate_size": 176,
}
PART_BYTES = 150_000


def prose(rng, rows, size):
    start, chosen = rng.randrange(len(rows) // 2), []
    while sum(len(row.encode()) for row in chosen) < size:
        chosen.append(rows[start + len(chosen)])
    return chosen


def log(rng, size):
    line = "2024-03-{:02} 12:00:{:02} INFO worker-{} request handled with status 200\n"
    return "".join(line.format(1 + n // 900, n % 60, rng.randrange(3)) for n in range(size // 68))


def table(rng, size):
    return "id,price,stock\n" + "".join(
        f"{n},{rng.uniform(1, 99):.2f},{rng.randrange(500)}\n" for n in range(size // 15)
    )


def mix(rng, english, chinese):
    makers = {
        "English rows": lambda size: prose(rng, english, size),
        "Chinese rows": lambda size: prose(rng, chinese, size),
        "an English book": lambda size: ["\n\n".join(prose(rng, english, size))],
        "a Chinese book": lambda size: ["\n\n".join(prose(rng, chinese, size))],
        "a log": lambda size: [log(rng, size)],
        "a table": lambda size: [table(rng, size // 2)],
    }
    names = rng.sample(list(makers), rng.randint(3, 5))
    return names, [text for name in names for text in makers[name](int(PART_BYTES * rng.uniform(0.5, 1.5)))]


def damage_at(monkeypatch, step, kind):
    update, done = WeightUpdater.update, []

    def damaging(self, *args):
        done.append(update(self, *args))
        if len(done) == step:
            with torch.no_grad():
                for name, weight in self.objective.model.named_parameters():
                    if kind == "noise" and weight.ndim == 2:
                        weight.add_(torch.randn_like(weight) * weight.std() * 4)
                    elif kind == "norm" and name == "norm.weight":
                        weight.mul_(-2)
        return done[-1]

    monkeypatch.setattr(WeightUpdater, "update", damaging)


def main(english_path, chinese_path, first_seed="0", end_seed="20"):
    folder = Path(tempfile.mkdtemp())
    english, chinese = (
        [json.loads(line)["text"] for line in Path(path).read_bytes().splitlines()]
        for path in (english_path, chinese_path)
    )
    mindling(
        "tokenizer", "--data_path", english_path, chinese_path, "--vocab_size", 2048, "--out_dir", folder / "tokenizer"
    )
    failures = 0
    for seed in range(int(first_seed), int(end_seed)):
        rng = random.Random(seed)
        names, texts = mix(rng, english, chinese)
        data = write_jsonl(folder / "mix.jsonl", [{"text": text} for text in texts])
        for size, options in {"batch 1": {"batch_size": 1, "accumulation_steps": 1}, "default": {}}.items():
            recipe = {"config": "fast"} if seed % 3 else {"optimizer": "adamw", "learning_rate": 3e-3}
            words = [
                "pretrain",
                *flags(data_path=data, tokenizer=folder / "tokenizer", num_threads=1, **SHAPE, **options, **recipe),
            ]
            run = folder / f"{seed} {size}"
            planned = int(re.search(r"about (\d+) steps", mindling(*words, "--out_dir", run).err)[1])
            steps, at, kind = column(run, "loss")[-1][0], rng.randrange(20, planned - 10), rng.choice(["noise", "norm"])
            with pytest.MonkeyPatch.context() as patch:
                damage_at(patch, at, kind)
                said = mindling(*words, "--out_dir", f"{run} damaged", "--max_retries", 0, code=None).err
            delay = int(stop[1]) - at if (stop := re.search(r"stopped at step (\d+)", said)) else -1
            failures += bool(events(run)) or delay < 0 or abs(planned / steps - 1) > 0.1
            found = (
                f"{len(events(run))} rollbacks, {steps} steps of {planned} planned; {kind} at {at} caught after {delay}"
            )
            print(f"{seed}, {size} ({', '.join(names)}): {found}", flush=True)
    sys.exit(failures)


if __name__ == "__main__":
    main(*sys.argv[1:])
