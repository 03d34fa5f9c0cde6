"""DPO rows: one prompt with a better and a worse answer becomes two sequences."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from mindling.tokenizer.bpe import Tokenizer
from mindling.tokenizer.chat import ChatFormat, EncodedTurn, common_prefix_length
from mindling.tokenizer.turns import Chat, Message, turns_of
from mindling.train.data.rows.by_columns import ByColumns, reply_role, stage_for
from mindling.train.data.rows.chats import Chats, fit, kto_label, length, loses_its_end
from mindling.train.data.rows.examples import BadRowError, Encoded, json_type
from mindling.train.data.rows.exams import spell_out_options
from mindling.train.data.rows.fields import Fields, Taken
from mindling.train.data.rows.markers import turns_in
from mindling.train.data.rows.messages import conversation
from mindling.train.data.rows.prompts import (
    joined,
    reply_beginning,
    take_prompt,
    with_material,
    with_opening,
    with_reply,
)
from mindling.train.data.rows.tool_calls import take_tools


class Pair(NamedTuple):
    """Two whole conversations. Replies inside the prompt that they share are context only."""

    chosen: Chat
    rejected: Chat


class Preferences(ByColumns[Pair]):
    stage, needs = "dpo", ("prompt", "chosen", "rejected")

    def parse_fields(self, fields: Fields) -> Pair:
        if stage_for(fields) != "dpo" and not _is_ranking(fields):
            if stage_for(fields) == "sft" and kto_label(fields) is not None:
                raise BadRowError(
                    "the row is one answer with a label (KTO), not a pair with 'chosen' and 'rejected'; "
                    "train/sft.py trains on the answers that are labelled true"
                )
            raise self.wrong_kind(fields)
        spell_out_options(fields)
        chosen, rejected = with_opening(fields, *_take_sides(fields))
        shared = _shared_prompt_length(chosen, rejected)
        context = [replace(message, context_only=True) for message in chosen[:shared]]
        tools = take_tools(fields)
        return Pair(Chat((*context, *chosen[shared:]), tools), Chat((*context, *rejected[shared:]), tools))

    def describe(self, row: Any) -> str:
        fields = Fields.of_row(row, self.columns)
        ranked = stage_for(fields) != "dpo"
        self.parse_fields(fields)
        return fields.keys_taken() + (", whose answers are ranked with the best first" if ranked else "")

    def texts(self, record: Pair) -> list[str]:
        chosen, rejected = ([turn.text for turn in turns_of(side)] for side in record)
        return chosen + rejected[common_prefix_length(chosen, rejected) :]

    def prompt_texts(self, record: Pair) -> list[str]:
        return Chats().prompt_texts(record.chosen)

    def encode(self, records: Sequence[Pair], tokenizer: Tokenizer, max_seq_len: int) -> Encoded:
        encoded = Encoded()
        sides = ChatFormat.of(tokenizer).encode([side for pair in records for side in pair])
        for whole in zip(sides[::2], sides[1::2], strict=True):
            shortened = _without_old_turns(*whole, max_seq_len)
            chosen, rejected = (fit(side, max_seq_len) for side in shortened)
            # Answers that are cut before they differ show no preference.
            if chosen.trained.any() and rejected.trained.any() and not np.array_equal(chosen.ids, rejected.ids):
                encoded.examples.append((chosen, rejected))
                encoded.truncated += max(map(length, whole)) > max_seq_len
                encoded.unended += loses_its_end(shortened[0], max_seq_len)
            else:
                encoded.dropped += 1
        return encoded


def _without_old_turns(
    chosen: list[EncodedTurn], rejected: list[EncodedTurn], max_seq_len: int
) -> tuple[list[EncodedTurn], list[EncodedTurn]]:
    """Make room for the answers: both sides lose the prompt's oldest exchanges, but not its system turn or its last."""
    excess = max(length(chosen), length(rejected)) - max_seq_len
    answer = next(index for index, turn in enumerate(chosen) if turn.trained)
    first = kept = int(chosen[0].role == "system")
    for index in range(first, answer):
        if chosen[index].role == "user" and length(chosen[first:kept]) < excess:
            kept = index
    return chosen[:first] + chosen[kept:], rejected[:first] + rejected[kept:]


def _is_ranking(fields: Fields) -> bool:
    """LLaMA-Factory's older pairs are a list under `output`, best first."""
    ranked = fields.left.get(fields.spelling.get("output", "output"))
    return isinstance(ranked, list) and all(isinstance(answer, str) for answer in ranked)


def _take_sides(fields: Fields) -> list[list[Message]]:
    beginning, answers = reply_beginning(fields), _take_answers(fields)
    prefers_messages = fields.named_keys("messages") or not (fields.has("prompt") or fields.named_keys("prompt"))
    if (prefers_messages or len(answers) == 1) and (listed := fields.take("messages")):
        prompt = with_material(conversation(fields, listed), fields)
    else:
        prompt = take_prompt(fields)
    if len(answers) == 2:
        return [_side(prompt, fields, answer, beginning) for answer in answers]
    if not prompt or prompt[-1].role != "assistant":
        raise BadRowError("the pair has no 'chosen'")
    return [prompt, _side(prompt[:-1], fields, answers[0], beginning)]


def _take_answers(fields: Fields) -> list[Taken]:
    """Chosen, then rejected. With only the rejected one, the chosen one is the last reply of the messages."""
    if stage_for(fields) != "dpo":
        ranked = fields.pop_all("output")[0]
        if len(ranked) < 2:
            raise BadRowError("'output' ranks fewer than two answers")
        return [Taken("output", answer) for answer in ranked[:2]]
    chosen, rejected = fields.take("chosen") or fields.take(reply_role(fields)), fields.take("rejected")
    if rejected is None:
        raise BadRowError("the pair has no 'rejected'")
    return [chosen, rejected] if chosen else [rejected]


def _side(prompt: list[Message], fields: Fields, answer: Taken, beginning: str | None) -> list[Message]:
    if not isinstance(answer.value, str | dict | list):  # A number here is usually an index.
        raise BadRowError(f"{answer.key!r} is {json_type(answer.value)}, not a string or messages")
    whole = turns_in(answer.value) if isinstance(answer.value, str) else None
    return joined(prompt, whole) if whole else with_reply(prompt, fields, answer, beginning)


def _shared_prompt_length(chosen: list[Message], rejected: list[Message]) -> int:
    if chosen == rejected:
        raise BadRowError("'chosen' and 'rejected' are the same, so the pair shows no preference")
    shared = common_prefix_length(chosen, rejected)
    if not all(any(message.trained for message in side[shared:]) for side in (chosen, rejected)):
        raise BadRowError("'chosen' or 'rejected' has no assistant turn after the prompt that they share")
    if not (chosen[shared].trained and rejected[shared].trained):
        raise BadRowError("'chosen' and 'rejected' have different prompts; they must first differ in an assistant turn")
    if shared == 0:
        raise BadRowError(
            "the pair has no prompt; add 'prompt', or give 'chosen' and 'rejected' as whole conversations"
        )
    return shared
