"""SFT rows: a chat becomes its turns in ChatML, of which only the assistant's are trained."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

import numpy as np

from mindling.tokenizer.bpe import Tokenizer
from mindling.tokenizer.chat import ChatFormat, EncodedTurn
from mindling.tokenizer.turns import Chat, Message, turns_of
from mindling.train.data.rows.by_columns import ByColumns, is_exchange, is_tree, reply_role, stage_for, text_keys
from mindling.train.data.rows.examples import BadRowError, Encoded, LeftOutError, Tokens
from mindling.train.data.rows.fields import Fields
from mindling.train.data.rows.markers import turns_in
from mindling.train.data.rows.messages import SPEAKER_KEYS, conversation, joined, tree_of
from mindling.train.data.rows.prompts import reply_beginning, reply_in, take_prompt, with_input, with_opening
from mindling.train.data.rows.tool_calls import take_tools

LABELS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


class Chats(ByColumns[Chat]):
    stage, needs = "sft", ("prompt", "response")

    def parse_fields(self, fields: Fields) -> Chat:
        if stage_for(fields) == "dpo" and not (fields.named_keys("response") or fields.named_keys("messages")):
            raise self.wrong_kind(fields)
        if (turns := _take_turns(fields)) is None:
            raise self.wrong_kind(fields)
        (messages,) = with_opening(fields, turns)
        replies = [message for message in messages if message.trained]
        if not replies:
            raise BadRowError("the chat has no assistant turn to train on")
        if not any(reply.content.strip() or reply.reasoning or reply.tool_calls for reply in replies):
            raise BadRowError("the assistant says nothing in the chat")
        if (label := kto_label(fields)) is not None:
            if not label:
                raise LeftOutError("labelled false, as bad answers are for KTO (--columns label= trains on them)")
            fields.take("label")
        last = messages[-1]
        if fields.keys_of("reasoning") and last.trained and not last.reasoning and "<think>" not in last.content:
            messages[-1] = replace(last, reasoning=fields.take_text("reasoning"))
        return Chat(tuple(messages), take_tools(fields))

    def describe(self, row: Any) -> str:
        fields = Fields.of_row(row, self.columns)
        listed = fields.peek("messages")
        self.parse_fields(fields)
        name = "a bare list of messages" if isinstance(row, list) else fields.keys_taken()
        first = listed[0] if isinstance(listed, list) and listed else None
        if first and not (isinstance(first, dict) and Fields(first, self.columns).has(*SPEAKER_KEYS)):
            return f"{name}, with no speakers named, so the user and the assistant take turns"
        return name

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
    beginning = reply_beginning(fields)
    overridden = is_exchange(fields) and (fields.named_keys("prompt") or fields.named_keys("response"))
    if (fields.named_keys("messages") or not overridden) and (listed := fields.take("messages")):
        turns = with_input(conversation(fields, listed), fields)
        if turns and turns[-1].role == "assistant" and not fields.named_keys("response"):
            return turns
    elif is_tree(fields):
        return tree_of(fields)
    elif isinstance(root := fields.peek("prompt"), dict) and "replies" in root:
        return take_prompt(fields)
    elif is_exchange(fields) or fields.named_keys("response"):
        turns = take_prompt(fields)
    else:
        keys = text_keys(fields)[:1]
        text = fields.left.get(keys[0]) if keys else None
        transcript = turns_in(text) if isinstance(text, str) else None
        return transcript if transcript and fields.pop(*keys) else None
    reply = fields.take(reply_role(fields) or "response")
    return joined(turns, reply_in(fields, reply, beginning)) if reply else turns
