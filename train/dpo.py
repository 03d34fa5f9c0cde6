"""Teach a chat model preferences: `accelerate launch train/dpo.py --model RUN --data_path pairs.jsonl`."""

from collections.abc import Sequence
from pathlib import Path

from mindling.program import clear_errors
from mindling.train.options import DPOOptions
from mindling.train.settings import parse_options


def dpo(options: DPOOptions) -> Path:
    """An example is a pair of answers, and the objective compares them."""
    from mindling.train.data.preferences import Preferences
    from mindling.train.objectives import Preference
    from mindling.train.run import train

    return train(options, Preferences(), lambda model: Preference(model, options.dpo_beta))


def main(args: Sequence[str] | None = None) -> None:
    with clear_errors():
        dpo(parse_options(DPOOptions, args))


if __name__ == "__main__":
    main()
