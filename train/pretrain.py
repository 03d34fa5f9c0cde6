"""Pretrain a GPT on text: `accelerate launch train/pretrain.py --data_path text.jsonl`."""

from collections.abc import Sequence
from pathlib import Path

from mindling.program import clear_errors
from mindling.sample import sample_rows
from mindling.train.options import PretrainOptions
from mindling.train.options.settings import parse_options, with_settings


def pretrain(options: PretrainOptions) -> Path:
    """Run to the end, and return the run folder."""
    # These load torch, which `--help` should not wait for.
    from mindling.train.data.rows.documents import Documents
    from mindling.train.objectives.next_token import NextToken
    from mindling.train.report.samples import text_from_nothing
    from mindling.train.run.initial_model import model_to_pretrain
    from mindling.train.run.main import run_stage
    from mindling.train.run.stage import Stage

    options = with_settings(options)  # Fills in those of --config, or of a run that is resumed.
    stage = Stage(
        options=options,
        initial_model=model_to_pretrain,  # The GPT of model/gpt.py, with random weights.
        rows=Documents(options.text_key),  # Cuts each text of the file into tokens: numbers for parts of words.
        built_in_rows=lambda: sample_rows("pretrain"),
        objective=NextToken,  # The loss, in objectives/next_token.py.
        write_sample=text_from_nothing,  # Shows what the model writes, at each evaluation.
        try_with="generate",  # The command that the run suggests at its end.
    )
    return run_stage(stage)  # This sets the run up, and then goes round the loop in loop.py.


def main(args: Sequence[str] | None = None) -> None:
    with clear_errors():
        pretrain(parse_options(PretrainOptions, args))


if __name__ == "__main__":
    main()
