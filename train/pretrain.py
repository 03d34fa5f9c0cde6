"""Pretrain a GPT on text: `accelerate launch train/pretrain.py --data_path text.jsonl`."""

from collections.abc import Sequence
from pathlib import Path

from mindling.program import clear_errors
from mindling.train.options import PretrainOptions
from mindling.train.settings import parse_options


def pretrain(options: PretrainOptions) -> Path:
    """Run to the end, and return the run folder."""
    # These load torch, which `--help` should not wait for.
    from mindling.train.data.documents import Documents
    from mindling.train.objectives import NextToken
    from mindling.train.run import train

    return train(options, Documents(options.text_key), NextToken)


def main(args: Sequence[str] | None = None) -> None:
    with clear_errors():
        pretrain(parse_options(PretrainOptions, args))


if __name__ == "__main__":
    main()
