"""Training a tokenizer on a bounded sample of the data."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from mindling.console import say
from mindling.tokenizer.bpe import Tokenizer
from mindling.tokenizer.chat import ChatFormat
from mindling.train.data.rows.reader import PART_BYTES, Reader

SAMPLE_BYTES = 16_000_000


def train_tokenizer(reader: Reader, vocab_size: int, held_out: Collection[int]) -> Tokenizer:
    def texts() -> Iterator[str]:
        for part in reader.blocks.cut(reader.blocks.sample(SAMPLE_BYTES), PART_BYTES):
            rows = reader.read(part)
            reader.report(rows.problems)
            for record in rows.records:
                if not reader.is_held_out(record, held_out):
                    yield from reader.format.texts(record)

    say(f"Training a tokenizer with a vocabulary of {vocab_size:,}, on a sample from across the data.")
    # A list, because `tokenizers` would draw from an iterator on threads of its own, and hide its errors.
    tokenizer = Tokenizer.train(list(texts()), vocab_size)
    return replace(tokenizer, chat_template=ChatFormat.of(tokenizer).template)
