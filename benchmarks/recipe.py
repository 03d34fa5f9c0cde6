"""Does the fast recipe hold at other widths and lengths? Each case also gets an AdamW that is tuned for it."""

import json
from dataclasses import dataclass
from pathlib import Path

import tyro

from benchmarks import ours
from benchmarks.corpus import hardware, print_table
from mindling.cli import main as mindling

# For each width and share of the text: the rows in an update and the rates to try with AdamW.
CASES = {
    (64, 0.02): [(1, 1e-3), (1, 3e-3), (2, 3e-3), (2, 8e-3), (4, 3e-3), (4, 8e-3)],
    (192, 0.02): [(1, 4e-4), (1, 1e-3), (2, 1e-3), (2, 3e-3)],
    (64, 0.2): [(1, 7e-4), (2, 1e-3), (4, 2e-3), (8, 3e-3), (8, 8e-3), (19, 5e-3)],
    (192, 0.2): [(2, 5e-4), (4, 8e-4), (8, 2e-3)],
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """Each result is stored as it comes, so a comparison that was interrupted goes on where it stopped."""

    data_path: tuple[str, ...]
    """About 40 MB of real text."""
    work_dir: Path = Path("runs/benchmarks/recipe")
    """For the tokenizer, the runs and the results. Use a new one for other data."""


def trial(options: Options, width: int, share: float, flags: str) -> tuple[float, int, int]:
    """The held-out loss, the updates and the tokens of one run, on one thread."""
    store, key = options.work_dir / "results.json", f"{width} {share} {flags}"
    results = json.loads(store.read_text()) if store.exists() else {}
    if key not in results:
        shape = ["--hidden_size", width, "--num_hidden_layers", 2, "--intermediate_size", width * 11 // 4]
        heads = ["--num_attention_heads", width // 32, "--num_key_value_heads", width // 64, "--max_seq_len", 128]
        data = ["--data_path", *options.data_path, "--tokenizer", options.work_dir / "tokenizer", "--epochs", share]
        quiet = ["--val_fraction", 0.005, "--eval_interval", 10**6, "--save_interval", 10**6, "--num_threads", 1]
        rows, _ = ours.pretrain(
            options.work_dir / "run", [*shape, *heads, *data, *quiet, "--no_fit_to_data", *flags.split()]
        )
        last = {name: value for row in rows for name, value in row.items()}
        results[key] = last["val_loss"], last["step"], last["tokens"]
        store.write_text(json.dumps(results, indent=1))
    loss, updates, tokens = results[key]
    return loss, updates, tokens


def main() -> None:
    options = tyro.cli(Options, use_underscores=True)
    if not (tokenizer := options.work_dir / "tokenizer").exists():
        mindling(["tokenizer", "--data_path", *options.data_path, "--vocab_size", "2048", "--out_dir", str(tokenizer)])
    table = []
    for (width, share), settings in CASES.items():
        loss, updates, tokens = trial(options, width, share, "--config fast")
        adamw = {
            f"{rows} rows at {rate:g}": trial(
                options, width, share, f"--accumulation_steps 1 --batch_size {rows} --learning_rate {rate:g}"
            )[0]
            for rows, rate in settings
        }
        best = min(adamw, key=adamw.__getitem__)
        table.append([width, f"{tokens / 1e6:.2f}M", updates, f"{loss:.3f}", f"{adamw[best]:.3f}", best, len(adamw)])
    print(f"{hardware()}\n")
    print_table(["Width", "Tokens", "Updates", "Fast recipe", "Best AdamW", "Its settings", "Settings tried"], table)


if __name__ == "__main__":
    main()
