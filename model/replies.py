"""From generated ids to what a person or a program is given: words, thoughts and tool calls, piece by piece."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from mindling.tokenizer.bpe import TextStream, Tokenizer
from mindling.tokenizer.turns import Message

# Each tag, and the part of the reply that follows it.
TAGS = {"<think>": "reasoning", "</think>": "content", "<tool_call>": "call", "</tool_call>": "content"}


class ToolCall(NamedTuple):
    name: str
    arguments: str
    """As JSON."""

    def __str__(self) -> str:
        return f"{self.name}({self.arguments})"


@dataclass
class Reply:
    """A whole reply, or the part of one that a token has added."""

    content: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    raw: str = ""
    """What the model wrote, tags and all."""

    def add(self, other: "Reply") -> None:
        self.content += other.content
        self.reasoning += other.reasoning
        self.calls += other.calls
        self.raw += other.raw

    @property
    def text(self) -> str:
        """The words and the calls, without the thoughts."""
        return "\n".join(filter(None, [self.content, *map(str, self.calls)]))

    def without_thoughts(self) -> Message:
        calls = (
            f'{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": {given}}}' for name, given in self.calls
        )
        return Message("assistant", self.content, tool_calls=tuple(calls))


class ReplyReader:
    """Holds back whatever may still turn out to be half a character, a tag or a stop string."""

    def __init__(
        self, tokenizer: Tokenizer, opening: str | None = None, stops: Sequence[str] = (), after: str = ""
    ) -> None:
        """`opening` is what the prompt holds of the reply. With None, this is no chat, and tags are only text.

        `after` is the text that is being continued. The model is not shown the spaces at its end, so it writes them
        again, and they are left out here.
        """
        self.tokenizer, self.stops = tokenizer, [stop for stop in stops if stop]
        self.tags = {} if opening is None else TAGS
        # In some tokenizers the tags are special tokens, which decoding would leave out.
        self.tag_ids = {tokenizer.backend.token_to_id(tag): tag for tag in self.tags}
        self.stream, self.whole = TextStream(tokenizer), Reply()
        self.stopped = False
        """Whether a stop string has ended the reply."""
        self.unchecked, self.unsorted, self.part, self.is_new_part = "", opening or "", "content", False
        self._sort(Reply(), final=False)
        if self.part != "call":  # What is held back of the opening is the caller's own text.
            self.unsorted = ""
        self.spaces_due = len(after) - len(after.rstrip(" "))

    def read(self, ids: Sequence[int], final: bool = False) -> Reply:
        """What these ids add to the reply. `final` says that no more will come."""
        text = ""
        for index in ids:
            decoded, tag = self.stream.step(index), self.tag_ids.get(index, "")
            text += decoded if decoded.endswith(tag) else decoded + tag
        return self.read_text(text + self.stream.end() if final else text, final)

    def read_text(self, text: str, final: bool = False) -> Reply:
        while self.spaces_due and text:
            text, self.spaces_due = (text[1:], self.spaces_due - 1) if text[0] == " " else (text, 0)
        added = Reply(raw=text)
        self.unsorted += text
        self._sort(added, final)
        words = self.unchecked + added.content
        if found := [at for stop in self.stops if (at := words.find(stop)) >= 0]:
            words, self.stopped, final = words[: min(found)], True, True
        end = len(words) - (0 if final else _overlap(words, self.stops))
        added.content, self.unchecked = words[:end], words[end:]
        self.whole.add(added)
        return added

    def _sort(self, added: Reply, final: bool) -> None:
        """The line breaks around a tag belong to the template, and not to the words."""
        while found := [(at, tag) for tag in self._tags_expected() if (at := self.unsorted.find(tag)) >= 0]:
            at, tag = min(found)
            self._emit(added, self.unsorted[:at].rstrip("\n"))
            self.unsorted, self.part, self.is_new_part = self.unsorted[at + len(tag) :], TAGS[tag], True
        if self.part == "call":
            if final and (call := _parse_call(self.unsorted)):  # One that is cut off is of no use to anyone.
                added.calls.append(call)
            return
        ready = self.unsorted
        if self.tags and not final:
            ready = ready[: len(ready) - _overlap(ready, list(self.tags))].rstrip("\n")
        self.unsorted = self.unsorted[len(ready) :]
        self._emit(added, ready)

    def _tags_expected(self) -> list[str]:
        """A thought may speak of calls, and a call's arguments of tags."""
        return {"call": ["</tool_call>"], "reasoning": ["<think>", "</think>"]}.get(self.part, list(self.tags))

    def _emit(self, added: Reply, text: str) -> None:
        text = text.lstrip("\n") if self.is_new_part else text
        self.is_new_part &= not text
        if self.part == "reasoning":
            added.reasoning += text
        elif self.part == "call" and (call := _parse_call(text)):
            added.calls.append(call)
        else:
            added.content += text.replace("<tool_call>", "") if self.tags else text


def _overlap(text: str, marks: Sequence[str]) -> int:
    """The length of the longest end of `text` with which one of the marks begins."""
    sizes = (size for mark in marks for size in range(1, min(len(mark), len(text) + 1)) if text.endswith(mark[:size]))
    return max(sizes, default=0)


def _parse_call(text: str) -> ToolCall | None:
    try:
        call = json.loads(text, strict=False)
        name, given = call["name"], call.get("arguments", {})
        arguments = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        (name + arguments).encode()  # JSON can spell half a character.
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
    return ToolCall(name, arguments)
