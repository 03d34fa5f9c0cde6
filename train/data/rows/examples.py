"""What a stage trains on, and the two functions by which it gets there from a row of a file."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from mindling.tokenizer.bpe import Tokenizer

Record = TypeVar("Record")


class BadRowError(Exception):
    """A row that cannot be used. The message is the reason, with the cure if there is one."""


class LeftOutError(BadRowError):
    """A sound row that is not meant to be trained on. The message says why."""


@dataclass(frozen=True, slots=True)
class Tokens:
    """One sequence. `trained[i]` says whether the model learns to predict `ids[i]`; the first never is."""

    ids: NDArray[np.int32]
    trained: NDArray[np.bool_]


# One sequence, or for DPO two: chosen, then rejected.
Example = tuple[Tokens, ...]


@dataclass
class Encoded:
    """Examples in the order of their records, and what did not fit `max_seq_len`."""

    examples: list[Example] = field(default_factory=list)
    split: int = 0
    truncated: int = 0
    unended: int = 0
    """Those of the truncated that keep no whole reply, and so no end token."""
    dropped: int = 0


class RowFormat(Protocol[Record]):
    """How one stage understands rows. A record is a row's content, however its file spells it."""

    def parse(self, row: Any) -> Record:
        """Turn a JSON value into a record, or raise `BadRowError`."""

    def describe(self, row: Any) -> str:
        """Name the spelling of a row that `parse` accepts, for `mindling inspect`."""

    def texts(self, record: Record) -> list[str]:
        """All the record's text: what a tokenizer is trained on, and what identifies the record."""

    def encode(self, records: Sequence[Record], tokenizer: Tokenizer, max_seq_len: int) -> Encoded:
        """Tokenize records into examples of at most `max_seq_len` ids. Called from several threads."""


def require_text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise BadRowError(f"{name} is {json_type(value)}, not a string")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise BadRowError(f"{name} holds a lone surrogate, which is half of a character") from None
    return value


def json_type(value: Any) -> str:
    names = {type(None): "null", bool: "a boolean", str: "a string", list: "a list", dict: "an object"}
    return names.get(type(value), "a number")
