"""`mindling generate`: continue a text."""

from collections.abc import Sequence
from dataclasses import dataclass

from mindling.commands.chat import readable, stream
from mindling.commands.running import LoadingOptions, sampling_for
from mindling.model.sampling import Sampling
from mindling.program import parse_flags


@dataclass(frozen=True, kw_only=True)
class Options(LoadingOptions, Sampling):
    """Continue a text. Only the continuation goes to standard output."""

    model: str
    """A run folder, a checkpoint, a model folder or a Hub id."""
    prompt: str = ""
    """The text to continue."""


def main(args: Sequence[str]) -> None:
    options = parse_flags(Options, args, "mindling generate")

    from mindling.model.generation import continue_text

    loaded = options.load(options.model)
    sampling = sampling_for(loaded, options, args)
    pieces = continue_text(loaded.model, loaded.tokenizer, readable(options.prompt), sampling, options.cuda_graphs)
    if not stream(pieces):
        raise KeyboardInterrupt
