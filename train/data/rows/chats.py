"""SFT rows: a chat becomes its turns in ChatML, of which only the assistant's are trained."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any, ClassVar

import numpy as np

from mindling.tokenizer.bpe import Tokenizer
from mindling.tokenizer.chat import ChatFormat, EncodedTurn
from mindling.tokenizer.turns import Chat, Message, turns_of
from mindling.train.data.rows.by_columns import ByColumns, is_exchange, is_tree, reply_role, stage_for, text_keys
from mindling.train.data.rows.examples import BadRowError, Encoded, LeftOutError, Tokens
from mindling.train.data.rows.exams import spell_out_options
from mindling.train.data.rows.fields import Fields
from mindling.train.data.rows.markers import turns_in
from mindling.train.data.rows.messages import conversation, read_message
from mindling.train.data.rows.prompts import (
    holds_messages,
    reply_beginning,
    take_prompt,
    with_material,
    with_opening,
    with_reply,
)
from mindling.train.data.rows.thoughts import refuse_broken_thought
from mindling.train.data.rows.tool_calls import take_tools

LABELS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


class Chats(ByColumns[Chat]):
    stage = "sft"
    needs: ClassVar[tuple[str, ...]] = ("prompt", "response")

    def parse_fields(self, fields: Fields) -> Chat:
        if stage_for(fields) == "dpo" and not (fields.named_keys("response") or fields.named_keys("messages")):
            raise self.wrong_kind(fields)
        fields.take("rejected")
        spell_out_options(fields)
        if (turns := _take_turns(fields)) is None:
            raise self.wrong_kind(fields)
        if turns and turns[-1].trained and not turns[-1].reasoning:
            turns[-1] = replace(turns[-1], reasoning=fields.take_text("reasoning"))
        (messages,) = with_opening(fields, turns)
        replies = [message for message in messages if message.trained]
        if not replies:
            raise BadRowError("the chat has no assistant turn to train on")
        if not any(reply.content.strip() or reply.reasoning or reply.tool_calls for reply in replies):
            raise BadRowError("the assistant says nothing in the chat")
        for reply in replies:
            refuse_broken_thought(reply)
        if (label := kto_label(fields)) is not None:
            if not label:
                raise LeftOutError(
                    f"labelled false, as bad answers are for KTO ({self.columns.flag('label=')} trains on them)"
                )
            fields.take("label")
        # Some files also hold the whole exchange as one `text`, in a template of their own.
        text, openings = str(fields.peek("text")), (turn.content.strip().partition("\n")[0] for turn in messages[-2:])
        if all(opening in text for opening in openings):
            fields.take("text")
        return Chat(tuple(messages), take_tools(fields))

    def describe(self, row: Any) -> str:
        fields = Fields.of_row(row, self.columns)
        self.parse_fields(fields)
        return "a bare list of messages" if isinstance(row, list) else fields.keys_taken()

    def texts(self, record: Chat) -> list[str]:
        return [turn.text for turn in turns_of(record)]

    def prompt_texts(self, record: Chat) -> list[str]:
        prompt = takewhile(lambda message: message.role != "assistant", record.messages)
        return [*record.tools, *(f"{message.role}: {message.content.strip()}" for message in prompt)]

    def encode(self, records: Sequence[Chat], tokenizer: Tokenizer, max_seq_len: int) -> Encoded:
        encoded = Encoded()
        for turns in ChatFormat.of(tokenizer).encode(records):
            tokens = fit(turns, max_seq_len)
            if tokens.trained.any():
                encoded.examples.append((tokens,))
                encoded.truncated += len(tokens.ids) < length(turns)
                encoded.unended += loses_its_end(turns, max_seq_len)
            else:
                encoded.dropped += 1
        return encoded


def length(turns: Sequence[EncodedTurn]) -> int:
    return sum(len(turn.ids) for turn in turns)


def fit(turns: Sequence[EncodedTurn], max_seq_len: int) -> Tokens:
    """Join the turns. Too long, they end after the last whole reply that fits, or failing that, inside the first."""
    ids = np.array([token for turn in turns for token in turn.ids], dtype=np.int32)
    trained = np.zeros(len(ids), dtype=np.bool_)
    start, end = 0, max_seq_len
    for turn in turns:
        trained[start + turn.trained.start : start + turn.trained.stop] = True
        if len(ids) > max_seq_len and turn.trained and start + turn.trained.stop <= max_seq_len:
            end = min(start + len(turn.ids), max_seq_len)
        start += len(turn.ids)
    return Tokens(ids[:end], trained[:end])


def loses_its_end(turns: Sequence[EncodedTurn], max_seq_len: int) -> bool:
    first = next(index for index, turn in enumerate(turns) if turn.trained)
    return length(turns[:first]) + turns[first].trained.stop > max_seq_len


def kto_label(fields: Fields) -> bool | None:
    return LABELS.get(str(fields.peek("label")).strip().lower())


def _take_turns(fields: Fields) -> list[Message] | None:
    """None if the row is no chat."""
    beginning, role = reply_beginning(fields), reply_role(fields)
    overridden = is_exchange(fields) and (fields.named_keys("prompt") or fields.named_keys("response"))
    if (fields.named_keys("messages") or not overridden) and (listed := fields.take("messages")):
        turns = with_material(conversation(fields, listed), fields)
        if turns and turns[-1].role == "assistant" and not fields.named_keys("response"):
            return turns
    elif is_tree(fields):
        return read_message(fields)
    elif isinstance(root := fields.peek("prompt"), dict) and "replies" in root:
        return take_prompt(fields)
    elif is_exchange(fields):
        turns = take_prompt(fields)
    else:
        return _take_transcript(fields)
    if (reply := fields.take(role)) is None:
        return turns
    if role == "answer" and isinstance(reply.value, float) and reply.value.is_integer():
        reply = reply._replace(value=int(reply.value))  # 12.0 is how a column of numbers stores 12.
    return with_reply(turns, fields, reply, beginning)


def _take_transcript(fields: Fields) -> list[Message] | None:
    """A whole chat under one key: in a text, or in a response that comes with no prompt."""
    role = "response" if fields.named_keys("response") else "text"
    keys = (fields.named_keys(role) or text_keys(fields))[:1]
    value = fields.peek(role) or (fields.left.get(keys[0]) if keys else None)
    is_chat = holds_messages(value) or (isinstance(value, str) and turns_in(value))
    return conversation(fields, taken) if is_chat and (taken := fields.pop(*keys)) else None
