"""Rows that are put to a model: a question, and for GRPO whatever a reward may need in order to judge a reply."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mindling.tokenizer.bpe import Tokenizer
from mindling.tokenizer.chat import ChatFormat
from mindling.tokenizer.turns import Chat, Message, turns_of
from mindling.train.data.rows.by_columns import ByColumns, stage_for, text_keys
from mindling.train.data.rows.chats import Chats
from mindling.train.data.rows.cures import naming_answer
from mindling.train.data.rows.examples import BadRowError, Encoded, Tokens
from mindling.train.data.rows.exams import spell_out_options
from mindling.train.data.rows.fields import Fields, as_text
from mindling.train.data.rows.messages import conversation
from mindling.train.data.rows.preferences import Preferences
from mindling.train.data.rows.prompts import before_last_reply, take_prompt, with_material, with_opening
from mindling.train.data.rows.tool_calls import take_tools

SHORTEST_REPLY = 2


class Questions(Chats):
    """A chat of any layout without its last reply, or a question by itself."""

    needs = ("prompt",)

    def parse_fields(self, fields: Fields) -> Chat:
        spell_out_options(fields)
        listed = fields.take("messages")
        turns = with_material(conversation(fields, listed), fields) if listed else take_prompt(fields)
        if not turns and (text := fields.pop(*text_keys(fields))):
            turns = [Message("user", as_text(text.value, repr(text.key)))]
        if not turns:
            raise self.wrong_kind(fields)
        for role in ("reasoning", "response", "answer", "chosen", "rejected"):
            fields.take(role)
        chat = Chat(tuple(with_opening(fields, turns)[0]), take_tools(fields))
        return before_last_reply(chat) if turns[-1].role == "assistant" else chat


class Task(NamedTuple):
    prompt: Chat
    answer: Any
    """The row's own, or else the reply that it came with, or else None."""
    row: dict[str, Any]


@dataclass(frozen=True)
class Tasks(ByColumns[Task]):
    needs_answer: str | None = None
    """The reward that cannot do without one."""
    passes_keys_on: bool = False
    """A reward function of the user's gets all the keys of a row, so none is unused."""
    tools: tuple[str, ...] = ()
    """For the rows that describe none of their own."""
    thinking: bool | None = None
    stage, needs = "sft", ("prompt",)

    def parse_fields(self, fields: Fields) -> Task:
        spell_out_options(fields)
        given = fields.take("answer") or fields.pop("gt", "reward_model.ground_truth")  # MiniMind's and verl's names.
        prompt, reply = self._take_prompt(fields)
        if not any(message.role == "user" and message.content.strip() for message in prompt.messages):
            raise BadRowError("the prompt is empty")
        answer = given.value if given and given.value not in ("", []) else reply or None
        if answer is None and self.needs_answer:
            raise BadRowError(
                f"the row has no answer, which --reward {self.needs_answer} needs ({fields.keys_found()}); "
                f"{naming_answer(fields.whole, self.columns)}choose another --reward"
            )
        for each in fields.opened if self.passes_keys_on else ():
            each.left.clear()
        return Task(Chat(prompt.messages, prompt.tools or self.tools), answer, fields.whole)

    def _take_prompt(self, fields: Fields) -> tuple[Chat, str]:
        """A row that is also good for SFT or DPO is read as they read it, and gives up its last reply."""
        if stage_for(fields) == "dpo":
            chat = Preferences().with_columns(self.columns).parse_fields(fields).chosen
        else:
            chats = Chats().with_columns(self.columns)
            try:
                chats.parse(dict(fields.left))  # A trial, which takes nothing from `fields`.
            except BadRowError:
                return Questions().with_columns(self.columns).parse_fields(fields), ""
            chat = chats.parse_fields(fields)
        last = chat.messages[-1]
        return (before_last_reply(chat), last.content.strip()) if last.trained else (chat, "")

    def describe(self, row: Any) -> str:
        return "a prompt" if self.parse(row).answer is None else "a prompt with an answer"

    def texts(self, record: Task) -> list[str]:
        return [turn.text for turn in turns_of(record.prompt)]

    def prompt_ids(self, task: Task, chat_format: ChatFormat) -> list[int]:
        return chat_format.prompt(task.prompt, chat_format.opening(self.thinking))

    def encode(self, records: Sequence[Task], tokenizer: Tokenizer, max_seq_len: int) -> Encoded:
        """The replies are not written yet, so an end token stands in for each."""
        encoded, chat_format = Encoded(), ChatFormat.of(tokenizer)
        for task in records:
            ids = np.array([*self.prompt_ids(task, chat_format), chat_format.end_id], dtype=np.int32)
            if len(ids) - 1 + SHORTEST_REPLY <= max_seq_len:
                encoded.examples.append((Tokens(ids, np.arange(len(ids)) == len(ids) - 1),))
            else:
                encoded.dropped += 1
        return encoded
