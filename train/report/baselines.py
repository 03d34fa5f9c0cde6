"""What a model's held-out loss is held against, and whether the held-out text can show anything at all."""

import bz2
import lzma
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

# Of the training data, a compressor reads this much. Both try the smaller amount, and the better one goes on.
BYTES_READ = 1_200_000
BYTES_TRIED = 100_000
COMPRESSORS: dict[str, Callable[[bytes], bytes]] = {"bzip2": bz2.compress, "xz": lzma.compress}
# Of the training data, this much is searched for passages of the held-out text.
BYTES_SEARCHED = 8_000_000
PASSAGES = 100
# About ten English words or sixteen Chinese characters, which two texts hardly ever share by chance.
PASSAGE_BYTES = 48


class Compressed(NamedTuple):
    name: str
    bits_per_byte: float


def compress(training: Iterable[str], held_out: Iterable[str]) -> Compressed:
    """Compressing is predicting: the bits that the held-out text adds to the training text are its loss."""
    read, new = ("\n".join(texts).encode() for texts in (training, held_out))

    def added_bytes(name: str, amount: int) -> int:
        before = read[-amount:]
        return max(1, len(COMPRESSORS[name](before + new)) - len(COMPRESSORS[name](before)))

    best = min(COMPRESSORS, key=lambda name: added_bytes(name, BYTES_TRIED))
    return Compressed(best, 8 * added_bytes(best, BYTES_READ) / max(len(new), 1))


def copied_share(training: Iterable[str], held_out: Iterable[str]) -> float:
    """The share of the held-out text that the training text has too, judging by evenly spread passages."""
    read, new = _letters(training), _letters(held_out)
    stride = max(PASSAGE_BYTES, len(new) // PASSAGES)
    passages = [new[start : start + PASSAGE_BYTES] for start in range(0, len(new) - PASSAGE_BYTES + 1, stride)]
    return sum(passage in read for passage in passages) / len(passages) if passages else 0.0


def _letters(texts: Iterable[str]) -> bytes:
    """Two editions of a text differ in their line breaks, their punctuation and their capitals."""
    return re.sub(r"[\W_]+", "", "".join(texts).lower()).encode()


class Baselines(NamedTuple):
    compressed: Compressed | None = None
    copied_share: float = 0.0
    rows: int = 0
    """How many training rows were read for this."""
