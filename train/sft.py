"""Teach a model to chat: `accelerate launch train/sft.py --model RUN --data_path chats.jsonl`."""

from collections.abc import Sequence
from pathlib import Path

from mindling.program import clear_errors
from mindling.train.options import SFTOptions
from mindling.train.settings import parse_options


def sft(options: SFTOptions) -> Path:
    """The objective is that of pretraining. What differs is that only the assistant's tokens are trained."""
    from mindling.train.data.chats import Chats
    from mindling.train.objectives import NextToken
    from mindling.train.run import train

    return train(options, Chats(), NextToken)


def main(args: Sequence[str] | None = None) -> None:
    with clear_errors():
        sft(parse_options(SFTOptions, args))


if __name__ == "__main__":
    main()
