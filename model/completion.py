"""Messages and tools in, a reply out. Nothing is remembered, so chat, the server and evaluation can all use it."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

from mindling.errors import MindlingError
from mindling.model.generation import USUAL_ROWS, generate_batch, samples_of, text_prompt
from mindling.model.generator import Request
from mindling.model.gpt import GPT
from mindling.model.replies import Reply, ReplyReader
from mindling.model.sampling import Sampling
from mindling.tokenizer.bpe import Tokenizer
from mindling.tokenizer.chat import ChatFormat
from mindling.tokenizer.turns import Chat, turns_of

SLICE_CHARACTERS = 8192


class PromptTooLongError(MindlingError):
    """A prompt leaves no room in the context for a reply."""


@dataclass(eq=False)
class Completion:
    """One reply: what the generator is asked for, and what has been read of it."""

    request: Request
    reader: ReplyReader
    dropped: int = 0
    """How many of the oldest messages, or of a text's first characters, were left out to fit the context."""
    tokens_read: int = 0

    @property
    def reply(self) -> Reply:
        return self.reader.whole

    @property
    def finish_reason(self) -> str | None:
        """In OpenAI's words."""
        reason = "stop" if self.reader.stopped else self.request.finish
        return "tool_calls" if reason == "stop" and self.reply.calls else reason

    def read(self) -> Reply:
        """What has been added since the last call. A stop string ends the request."""
        new, self.tokens_read = self.request.tokens[self.tokens_read :], len(self.request.tokens)
        added = self.reader.read(new, final=self.request.finish is not None)
        if self.reader.stopped:
            self.request.cancel()
        return added


@dataclass(frozen=True)
class Prompter:
    tokenizer: Tokenizer
    context: int
    """The most tokens that a prompt and its reply may have together."""

    @cached_property
    def format(self) -> ChatFormat:
        return ChatFormat.of(self.tokenizer)

    def prepare(
        self,
        prompt: Chat | str,
        sampling: Sampling,
        *,
        thinking: bool | None = None,
        beginning: str = "",
        stops: Sequence[str] = (),
        count: int = 1,
        truncate: bool = False,
    ) -> list[Completion]:
        """`count` replies to a chat, or continuations of a text. A reply can be given a `beginning` to go on from.

        With `truncate`, the oldest part of the prompt is dropped until there is room for a reply.
        """
        is_chat = isinstance(prompt, Chat)
        opening = self._opening(thinking, beginning) if is_chat else ""
        dropped = self._to_drop(prompt, opening, min(sampling.max_new_tokens, self.context // 2)) if truncate else 0
        prompt = _without_oldest(prompt, dropped)
        ids = self._ids(prompt, opening)
        if ids is None or len(ids) >= self.context:
            raise PromptTooLongError(self._why_too_long(prompt, opening, is_continued=bool(beginning)))
        sampling = replace(sampling, max_new_tokens=min(sampling.max_new_tokens, self.context - len(ids)))
        after = prompt if isinstance(prompt, str) else beginning
        return [
            Completion(request, ReplyReader(self.tokenizer, opening if is_chat else None, stops, after), dropped)
            for request in samples_of(ids, sampling, self.tokenizer.stop_ids, count)
        ]

    def _opening(self, thinking: bool | None, beginning: str) -> str:
        """A reply that has begun is past its thought, unless it brings its own. `text_prompt` says why spaces go."""
        if not beginning:
            return self.format.opening(thinking)
        return ("" if beginning.startswith("<think>") else self.format.opening(False)) + beginning.rstrip(" ")

    def _ids(self, prompt: Chat | str, opening: str) -> list[int] | None:
        """None if it is far too long. Tokenizing takes hundreds of bytes for each character, so slices go first."""
        text = prompt if isinstance(prompt, str) else "".join(turn.text for turn in turns_of(prompt)) + opening
        if len(text) > SLICE_CHARACTERS:
            slices = (text[start : start + SLICE_CHARACTERS] for start in range(0, len(text), SLICE_CHARACTERS))
            # A cut through a word adds a token or two, so this is only an estimate.
            if any(total > 2 * self.context for total in accumulate(map(len, map(self.tokenizer.encode, slices)))):
                return None
        return text_prompt(self.tokenizer, prompt) if isinstance(prompt, str) else self.format.prompt(prompt, opening)

    def _length(self, prompt: Chat | str, opening: str) -> float:
        return math.inf if (ids := self._ids(prompt, opening)) is None else len(ids)

    def _to_drop(self, prompt: Chat | str, opening: str, room: int) -> int:
        """The least that leaves `room` tokens free. Exchanges go whole, and the last one always stays."""

        def fits(count: int) -> bool:
            return self._length(_without_oldest(prompt, count), opening) + room <= self.context

        starts = prompt.exchange_starts() if isinstance(prompt, Chat) else range(len(prompt) + 1)
        return 0 if fits(0) else starts[bisect_left(starts, True, hi=len(starts) - 1, key=fits)]

    def _why_too_long(self, prompt: Chat | str, opening: str, is_continued: bool) -> str:
        length = self._length(prompt, opening)
        size = f"over {2 * self.context:,}" if length == math.inf else f"{length:,}"
        limit = f"{size} tokens, and the model's context of {self.context:,} must hold the reply too"
        if isinstance(prompt, str):
            return f"The text takes {limit}. Shorten it."
        last = prompt.without_oldest(prompt.exchange_starts()[-1])
        if self._length(last, opening) < self.context:
            return f"The history is too long: the conversation takes {limit}. Drop its oldest messages."
        if is_continued and self._length(last, self.format.opening(False)) < self.context:
            return f"The reply has filled the model's context of {self.context:,} tokens. Send a new message."
        standing, message = Chat(last.system, last.tools), Chat(last.messages[len(last.system) :])
        if self._length(standing, "") > self._length(message, ""):
            name = "The list of tools, with any system prompt," if last.tools else "The system prompt"
            return f"{name} is too long: the prompt takes {limit}. Shorten it."
        return f"The message is too long: the prompt takes {limit}. Shorten it."


def _without_oldest(prompt: Chat | str, count: int) -> Chat | str:
    return prompt[count:] if isinstance(prompt, str) else prompt.without_oldest(count)


def complete(
    model: GPT, completions: Sequence[Completion], rows: int = USUAL_ROWS, cuda_graphs: bool = False
) -> Iterator[Completion]:
    """Generate them all, and yield each as it is finished."""
    owners = {completion.request: completion for completion in completions}
    for request in generate_batch(model, list(owners), rows, cuda_graphs):
        owners[request].read()
        yield owners[request]
