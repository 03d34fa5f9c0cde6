"""Teach a chat model preferences: `accelerate launch train/dpo.py --model RUN --data_path pairs.jsonl`."""

from collections.abc import Sequence
from pathlib import Path

from mindling.program import clear_errors
from mindling.sample import sample_rows
from mindling.train.options import DPOOptions
from mindling.train.options.settings import parse_options, with_settings


def dpo(options: DPOOptions) -> Path:
    """Direct preference optimization. Run to the end, and return the run folder."""
    # These load torch, which `--help` should not wait for.
    from mindling.train.data.rows.preferences import Preferences
    from mindling.train.objectives.preference import Preference
    from mindling.train.report.samples import reply_to_a_question
    from mindling.train.run.initial_model import model_to_tune
    from mindling.train.run.main import run_stage
    from mindling.train.run.stage import Stage

    options = with_settings(options)
    stage = Stage(
        options=options,
        initial_model=model_to_tune,
        needs_initial_weights=True,  # They are the reference.
        rows=Preferences(),  # A row is a prompt with a better and a worse answer.
        built_in_rows=lambda: sample_rows("dpo"),
        objective=lambda model: Preference(model, options.dpo_beta),
        write_sample=reply_to_a_question,
        try_with="chat",
    )
    return run_stage(stage)  # This sets the run up, and then goes round the loop in loop.py.


def main(args: Sequence[str] | None = None) -> None:
    with clear_errors():
        dpo(parse_options(DPOOptions, args))


if __name__ == "__main__":
    main()
