"""Teach a model to chat: `accelerate launch train/sft.py --model RUN --data_path chats.jsonl`."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from mindling.program import clear_errors
from mindling.sample import sample_rows
from mindling.train.options import SFTOptions
from mindling.train.options.settings import parse_options, with_settings


def sft(options: SFTOptions) -> Path:
    """Supervised fine-tuning. Run to the end, and return the run folder."""
    # These load torch, which `--help` should not wait for.
    from mindling.train.answers.fixed import with_answer_facts
    from mindling.train.answers.quiz import Quiz
    from mindling.train.data.rows.chats import Chats
    from mindling.train.objectives.next_token import NextToken
    from mindling.train.report.samples import reply_to_a_question
    from mindling.train.run.initial_model import model_to_tune
    from mindling.train.run.main import run_stage
    from mindling.train.run.stage import Stage

    options = with_settings(options)
    stage = Stage(
        options=options,
        initial_model=model_to_tune,
        rows=Chats(),  # A row is a conversation, and only the assistant's tokens are trained.
        facts=partial(with_answer_facts, options.fixed_answers),  # Is it an FAQ? The recipe needs to know.
        learns_to_think=True,
        built_in_rows=lambda: sample_rows("sft"),
        objective=NextToken,
        exam=partial(Quiz.on, options.fixed_answers),
        write_sample=reply_to_a_question,
        try_with="chat",
    )
    return run_stage(stage)  # This sets the run up, and then goes round the loop in loop.py.


def main(args: Sequence[str] | None = None) -> None:
    with clear_errors():
        sft(parse_options(SFTOptions, args))


if __name__ == "__main__":
    main()
