"""GRPO's rows: a prompt in any layout, with whatever a reward function may need in order to judge a reply to it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mindling.tokenizer.bpe import Tokenizer
from mindling.tokenizer.chat import ChatFormat
from mindling.tokenizer.turns import Chat, turns_of
from mindling.train.data.rows.by_columns import ByColumns, stage_for
from mindling.train.data.rows.chats import Chats
from mindling.train.data.rows.examples import BadRowError, Encoded, Tokens
from mindling.train.data.rows.fields import Fields
from mindling.train.data.rows.preferences import Preferences
from mindling.train.data.rows.prompts import before_last_reply
from mindling.train.data.rows.questions import Questions

SHORTEST_REPLY = 2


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
        given = fields.take("answer") or fields.pop("gt", "reward_model.ground_truth")  # MiniMind's and verl's names.
        prompt, reply = self._take_prompt(fields)
        if not any(message.role == "user" and message.content.strip() for message in prompt.messages):
            raise BadRowError("the prompt is empty")
        answer = given.value if given and given.value not in ("", []) else reply or None
        if answer is None and self.needs_answer:
            raise BadRowError(
                f"the row has no answer, which --reward {self.needs_answer} needs; name its key with "
                f"--columns answer=KEY, or choose another --reward ({fields.keys_found()})"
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
