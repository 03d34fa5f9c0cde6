"""`mindling push`: upload a model to the Hugging Face Hub or to ModelScope."""

from collections.abc import Sequence
from dataclasses import dataclass

from mindling.console import printable, say
from mindling.program import parse_flags


@dataclass(frozen=True, kw_only=True)
class Options:
    """Upload a model, its tokenizer, its curves and a model card. For the Hub, run `hf auth login` first."""

    model: str
    """A run folder, a checkpoint, a model folder or an adapter."""
    repo_id: str
    """Where it goes: USER/NAME on the Hub, or ms://USER/NAME on ModelScope. The repository is created if need be."""
    public: bool = False
    """Let everyone see the model. Otherwise it is private."""
    dry_run: bool = False
    """List the files, print the model card, and upload nothing."""


def main(args: Sequence[str]) -> None:
    options = parse_flags(Options, args, "mindling push")

    from mindling.exchange.hub import CARD, check_repo_id, files_to_upload, push_model

    if not options.dry_run:
        print(push_model(options.model, options.repo_id, private=not options.public))
        return
    check_repo_id(options.repo_id)
    with files_to_upload(options.model, options.repo_id) as files:
        for file in files:
            print(f"{file.name:<24} {file.stat().st_size:>15,} bytes")
        card = next(file for file in files if file.name == CARD).read_text(encoding="utf-8")
    print(f"\nThe model card, {CARD}:\n\n{printable(card)}")
    say(f"Dry run: nothing was uploaded to {options.repo_id} ({'public' if options.public else 'private'}).")
