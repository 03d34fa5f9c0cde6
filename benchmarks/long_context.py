"""Held-out loss at four times the trained length: as the model is, with YaRN, and after a little training with YaRN."""

import shutil
from dataclasses import dataclass

import torch
import torch.nn.functional as F
import tyro

from benchmarks.corpus import Corpus, CorpusOptions, hardware, print_table
from mindling.cli import main as mindling
from mindling.model.folder import load_model

TRAINED, FACTOR = 128, 4


@dataclass(frozen=True, kw_only=True)
class Options(CorpusOptions):
    """The model is `tiny`, trained once over the text at 128 positions."""


def main() -> None:
    options = tyro.cli(Options, use_underscores=True)
    corpus, folder, long = Corpus.prepare(options), options.work_dir / "long-context", TRAINED * FACTOR
    shutil.rmtree(folder, ignore_errors=True)
    data = ["pretrain", "--data_path", corpus.folder / "train.jsonl", "--config", "fast", "--no_fit_to_data"]
    new = ["--tokenizer", corpus.folder, "--preset", "tiny", "--max_seq_len", TRAINED, "--out_dir", folder / "short"]
    more = ["--model", folder / "short", "--max_seq_len", long, "--max_steps", 40, "--learning_rate", 1e-3]
    for flags in (new, [*more, "--rope_scaling_factor", FACTOR, "--out_dir", folder / "long"]):
        mindling(list(map(str, data + flags)))

    texts = corpus.tokenizer.encode_batch(corpus.texts("held_out"))
    ids = torch.tensor([[corpus.tokenizer.start_id, *each[:long]] for each in texts if len(each) >= long])
    models = {
        "As trained": load_model(folder / "short"),
        "With YaRN": load_model(folder / "short", rope_scaling_factor=FACTOR),
        "With YaRN, after 40 updates at the new length": load_model(folder / "long"),
    }
    rows = []
    for name, loaded in models.items():
        with torch.no_grad():
            losses = torch.stack(
                [F.cross_entropy(loaded.model(row[None, :-1])[0], row[1:], reduction="none") for row in ids]
            )
        rows.append([name, *(f"{part.mean():.3f}" for part in (losses[:, :TRAINED], losses[:, -TRAINED:], losses))])
    print(f"{hardware()}; {len(ids)} held-out documents\n")
    print_table(["", f"First {TRAINED} positions", f"Last {TRAINED}", f"All {long}"], rows)


if __name__ == "__main__":
    main()
