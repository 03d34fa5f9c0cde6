"""Fitting `--max_seq_len` to the chats of a new run, since a reply that is cut loses its end token."""

from dataclasses import replace
from typing import TypeVar

from mindling.console import say
from mindling.model.gpt import GPT
from mindling.tokenizer.bpe import Tokenizer
from mindling.train.data.rows.lengths import LONGEST_FITTED, needed_length, refuse_short_length
from mindling.train.options import GRPOOptions, TrainOptions
from mindling.train.options.resolve import fewest_updates
from mindling.train.run.data import RunData
from mindling.train.run.initial_model import InitialModel
from mindling.train.run.stage import Stage

Options = TypeVar("Options", bound=TrainOptions)


def fitted_to_rows(stage: Stage, initial: InitialModel, data: RunData) -> tuple[Stage, InitialModel]:
    """A length that the user gave stays, and is refused if it is far too short."""
    options, tokenizer = stage.options, initial.tokenizer
    if tokenizer is None:
        return stage, initial
    if "max_seq_len" not in options.given:
        needed = needed_length(data.reader, tokenizer, getattr(options, "max_new_tokens", 0))
        if (length := min(needed, stage.longest_rows or LONGEST_FITTED, LONGEST_FITTED)) > options.max_seq_len:
            say(f"The rows are long, so the run raises --max_seq_len to {length}.")
            options, initial = with_length(options, length), _with_context(initial, length)
    refuse_short_length(data.reader, tokenizer, options.max_seq_len)
    return replace(stage, options=options), initial


def with_length(options: Options, length: int) -> Options:
    """A micro-batch keeps its positions, and so its memory. In GRPO, the batch size counts replies instead."""
    if "batch_size" in options.given or isinstance(options, GRPOOptions):
        return options.filled(max_seq_len=length)
    rows = max(1, options.batch_size * options.max_seq_len // length)
    return options.filled(max_seq_len=length, batch_size=rows, min_updates=fewest_updates(options))


def _with_context(initial: InitialModel, length: int) -> InitialModel:
    def build(tokenizer: Tokenizer) -> GPT:
        model = initial.build(tokenizer)
        model.config = replace(model.config, max_position_embeddings=max(model.config.max_position_embeddings, length))
        return model

    return replace(initial, build=build)
