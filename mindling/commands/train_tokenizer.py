"""`mindling tokenizer`: train a tokenizer, and measure it on text that it has not seen."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mindling.errors import MindlingError
from mindling.files import entries, written_into
from mindling.program import parse_flags
from mindling.train.options.data import DataOptions


@dataclass(frozen=True, kw_only=True)
class Options(DataOptions):
    """Train a byte-level BPE tokenizer on text, chats or preference pairs."""

    out_dir: Path
    """A new folder for the tokenizer."""
    vocab_size: int = 6400
    """How many tokens it should have."""


def main(args: Sequence[str]) -> None:
    options = parse_flags(Options, args, "mindling tokenizer")
    if options.out_dir.exists() and (options.out_dir.is_file() or entries(options.out_dir)):
        raise MindlingError(f"{options.out_dir} is not an empty folder. Use another --out_dir.")

    from mindling.tokenizer.bpe import check_vocab_size
    from mindling.train.data.files.inputs import open_inputs
    from mindling.train.data.rows.checking import check_and_announce, reader_of
    from mindling.train.data.rows.formats import AnyText
    from mindling.train.data.rows.held_out import hashes_to_skip, hold_out
    from mindling.train.data.rows.vocabulary import train_tokenizer

    check_vocab_size(options.vocab_size)
    reader = reader_of(open_inputs(options.data_path, options), AnyText(options.text_key), options)
    check_and_announce(reader)
    held_out = [record for records in hold_out(reader, 0.02) for record in records]
    tokenizer = train_tokenizer(reader, options.vocab_size, hashes_to_skip(reader, held_out))
    with written_into(options.out_dir.absolute(), last="tokenizer.json") as aside:
        tokenizer.save(aside)
    print(f"Wrote a tokenizer of {tokenizer.vocab_size:,} tokens to {options.out_dir}.")
    if texts := [text for record in held_out for text in record]:
        tokens = sum(map(len, tokenizer.encode_batch(texts)))
        size, characters = sum(len(text.encode()) for text in texts), sum(map(len, texts))
        print(
            f"On held-out text, the average token covers {size / tokens:.2f} bytes, or {characters / tokens:.2f} "
            "characters."
        )
    else:
        print("There are too few rows to measure its compression on held-out text.")
