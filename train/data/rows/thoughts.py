"""A reply has at most one `<think>` block, however its row spells the thought."""

import re
from dataclasses import replace

from mindling.tokenizer.turns import Message
from mindling.train.data.rows.examples import BadRowError

# A tag that a quote or a full stop follows is only being talked about.
CLOSING = re.compile(r"</think>(?![`'\"”.,。，])")
TAG = re.compile(r"</?think(ing)?>")


class TwoThoughtsError(BadRowError):
    """In a file, `--columns` can drop the one that stands beside the text."""


def with_one_thought(reply: Message) -> Message:
    """A reply that already has one whole block, and no other thought, stays exactly as it is."""
    text = reply.content
    is_whole = text.lstrip().startswith("<think>") and text.count("<think>") == text.count("</think>") == 1
    return reply if is_whole and not reply.reasoning else with_thought_apart(reply)


def with_thought_apart(reply: Message) -> Message:
    given = TAG.sub("", reply.reasoning).strip() if TAG.search(reply.reasoning) else reply.reasoning
    written, words = split_thought(reply.content)
    if written and given.strip() not in written and written not in given:
        raise TwoThoughtsError("a reply has one thought in its text and another beside it")
    return replace(reply, content=words, reasoning=max(given, written, key=len))


def split_thought(text: str) -> tuple[str, str]:
    """The thought and the words after it. Templates that open the thought themselves leave only its closing tag."""
    thoughts: list[str] = []
    while closing := CLOSING.search(text):
        before = text[: closing.start()].strip()
        if before and not before.startswith("<think>") and (thoughts or "<think>" in before):
            break
        thoughts.append(TAG.sub("", before).strip())
        text = text[closing.end() :].lstrip()
    return "\n".join(filter(None, dict.fromkeys(thoughts))), text


def refuse_broken_thought(reply: Message) -> None:
    opening = reply.content.lstrip()
    if opening.startswith("<think>") and "</think>" not in opening:
        raise BadRowError("a reply's <think> is never closed, so the reply was cut off")
    if opening.startswith('<details type="reasoning"'):
        raise BadRowError("a reply holds its thought in a chat app's <details> markup; put it in <think> tags")
