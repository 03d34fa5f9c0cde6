"""Pretraining rows: a text becomes start, text, end."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mindling.tokenizer.bpe import WORD_END, Tokenizer
from mindling.tokenizer.turns import Message
from mindling.train.data.rows.by_columns import TITLES, ByColumns, stage_for, text_keys
from mindling.train.data.rows.chats import Chats
from mindling.train.data.rows.examples import BadRowError, Encoded, LeftOutError, Tokens, require_text
from mindling.train.data.rows.fields import Fields, as_text
from mindling.train.data.rows.markers import markers_around, snippets_of
from mindling.train.data.rows.messages import conversation
from mindling.train.data.rows.unused import UnusedKeys
from mindling.train.options.columns import Columns, plain_name

# Where the tokenizer would cut anyway: before a space or a mark that follows a word, or at the start of a line.
CUT = re.compile(rf"{WORD_END.pattern}|(?<=\n)(?=\S)")
CONTEXT_CHARACTERS = 32


class Piece(list[str]):
    """Some snippets of a long row, of which the first and the last may be only parts."""

    before = ""
    """If the first snippet began earlier, the text just before this piece. It gets no start token then."""
    ends = True
    """Whether the last snippet ends here, and so gets its end token."""

    @classmethod
    def from_row(cls, row: list[Any]) -> "Piece":
        piece = cls(row[0])
        piece.before, piece.ends = row[1:]
        return piece

    def to_row(self) -> list[Any]:
        return [list(self), self.before, self.ends]


def pieces_of(snippets: list[str], piece_bytes: int) -> list[Piece]:
    """Pieces of about equal size, whose tokens together are those of the whole."""
    characters = sum(map(len, snippets))
    size = -(-characters // max(1, round(sum(len(snippet.encode()) for snippet in snippets) / piece_bytes)))
    pieces, room = [Piece()], size
    for snippet in snippets:
        if room <= 0:
            pieces.append(Piece())
            room = size
        start = 0
        while len(snippet) - start > room + size // 2:
            boundary = CUT.search(snippet, start + room, start + room + size // 2)
            end = boundary.start() if boundary else start + room
            pieces[-1].append(snippet[start:end])
            pieces[-1].ends = False
            pieces.append(Piece.from_row([[], snippet[max(0, end - CONTEXT_CHARACTERS) : end], True]))
            start, room = end, size
        pieces[-1].append(snippet[start:])
        room -= len(snippet) - start
    return pieces


@dataclass(frozen=True)
class Documents(ByColumns[list[str]]):
    """A record is a row's snippets, without their markers. Most rows have one."""

    text_key: str = "text"
    stage, needs = "pretrain", ("text",)

    def __post_init__(self) -> None:
        vars(self)["columns"] = Columns(text_key=self.text_key)

    def with_columns(self, columns: Columns) -> Self:
        return super().with_columns(replace(columns, text_key=self.text_key))

    def read(self, row: Any, unused: UnusedKeys) -> list[str]:
        """With a short cut for the commonest row, in which no key can be left over."""
        text = row.get(self.text_key) if isinstance(row, dict) and len(row) == 1 and not self.columns.given else None
        # Every marker has a `<` in it, and every template that is looked for here begins with `<` or `[`.
        if isinstance(text, str) and "<" not in text and text[:1] != "[" and text and not text.isspace():
            return [require_text(text, repr(self.text_key))]
        return super().read(row, unused)

    def must_use(self, key: str, value: Any) -> bool:
        """A document is whole without its title, and without the keys that the user has passed over."""
        return not self.columns.chooses_text and plain_name(key) not in TITLES and super().must_use(key, value)

    def parse_fields(self, fields: Fields) -> list[str]:
        text = self._take_text(fields)
        if snippets := [snippet for snippet in snippets_of(text) if snippet.strip()]:
            return snippets
        if text.strip():
            raise LeftOutError("only a separator between documents")
        raise BadRowError(f"{self.text_key!r} is empty")

    def describe(self, row: Any) -> str:
        fields = Fields.of_row(row, self.columns)
        if not text_keys(fields):
            return "a chat, as plain text"
        markers = markers_around(self._take_text(fields))
        return f"text with markers {markers.start}...{markers.end}" if markers else "text without markers"

    def texts(self, record: list[str]) -> list[str]:
        return record

    def encode(
        self,
        records: Sequence[list[str]],
        tokenizer: Tokenizer,
        max_seq_len: int,
        random: np.random.RandomState | None = None,
    ) -> Encoded:
        """With `random`, a long text's first window is shorter by chance, so that the cuts fall elsewhere each time."""
        trained = np.arange(max_seq_len) > 0
        encoded = Encoded()
        for ids in _ids_of(records, tokenizer):
            encoded.split += len(ids) > max_seq_len
            shift = int(random.randint(max_seq_len - 1)) if random and len(ids) > max_seq_len else 0
            # A window begins with the last id of the one before, so that every id is predicted exactly once.
            for first in range(-shift, len(ids) - 1, max_seq_len - 1):
                window = ids[max(first, 0) : first + max_seq_len]
                encoded.examples.append((Tokens(window, trained[: len(window)]),))
        return encoded

    def encode_packed(
        self, records: Sequence[list[str]], tokenizer: Tokenizer, max_seq_len: int, random: np.random.RandomState
    ) -> Encoded:
        """The texts end to end in a random order, cut into full rows. So nothing is padded, and every micro-batch is a
        fair sample of the data, where one of equal lengths may hold nothing but stubs.
        """
        texts = _ids_of(records, tokenizer)
        encoded = Encoded(split=sum(len(ids) > max_seq_len for ids in texts))
        texts = [texts[index] for index in random.permutation(len(texts))]
        # A piece from the middle of a text begins with an id that belongs to the piece before it.
        texts[1:] = [ids if ids[0] == tokenizer.start_id else ids[1:] for ids in texts[1:]]
        joined = np.concatenate(texts)
        # As without packing, the start token of a text is given, and not predicted.
        is_target = np.concatenate([(np.arange(len(ids)) > 0) | (ids != tokenizer.start_id) for ids in texts])
        # Neighbouring rows say much the same, so an update learns more from rows that lie far apart.
        for start in random.permutation(range(0, len(joined) - 1, max_seq_len)):
            window = slice(start, start + max_seq_len + 1)  # The last id is only a target, and takes no position.
            trained = is_target[window].copy()
            trained[0] = False
            encoded.examples.append((Tokens(joined[window], trained),))
        return encoded

    def _take_text(self, fields: Fields) -> str:
        """A chat is taken when `--columns` names it. Its turns follow each other, with no roles."""
        if not (keys := text_keys(fields)):
            if self.columns.asks_for_chats and stage_for(fields) == "sft":
                chat = Chats().with_columns(self.columns).parse_fields(fields)
                return _as_prose(chat.messages)
            if fields.whole.get(self.text_key, "") is None and stage_for(fields) is None:
                raise BadRowError(f"{self.text_key!r} is null, not a string")
            raise self.wrong_kind(fields)
        parts = []
        for taken in filter(None, map(fields.pop, keys)):
            key, value = taken
            if isinstance(value, list) and value and isinstance(value[0], dict) and self.columns.names(key):
                parts.append(_as_prose(conversation(fields, taken)))
            elif self.columns.names(key) or (isinstance(value, list) and all(isinstance(line, str) for line in value)):
                parts.append(as_text(value, repr(key)))
            else:
                parts.append(require_text(value, repr(key)))
        return "\n".join(filter(None, parts))


def _ids_of(records: Sequence[list[str]], tokenizer: Tokenizer) -> list[NDArray[np.int32]]:
    snippet_ids = iter(tokenizer.encode_batch([snippet for record in records for snippet in record]))
    start, end = tokenizer.start_id, tokenizer.end_id
    texts = []
    for record in records:
        joined: list[int] = []
        for _ in record:
            joined += [start, *next(snippet_ids), end]
        if isinstance(record, Piece):
            # The first id is never predicted, so after a cut it is the last one of the piece before.
            joined[:1] = tokenizer.encode(record.before)[-1:] or [start]
            joined = joined if record.ends else joined[:-1]
        texts.append(np.array(joined, dtype=np.int32))
    return texts


def _as_prose(messages: Sequence[Message]) -> str:
    return "\n".join(part for turn in messages for part in (turn.reasoning, turn.content, *turn.tool_calls) if part)
