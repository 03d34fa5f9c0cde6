"""A conversation with a chat model: its history, and the part of it that fits the model's context."""

from collections.abc import Iterator
from dataclasses import replace

from mindling.errors import MindlingError
from mindling.model.generation import generate
from mindling.model.gpt import GPT
from mindling.model.sampling import Sampling
from mindling.tokenizer.bpe import Tokenizer
from mindling.tokenizer.chat import ChatFormat


class Conversation:
    def __init__(self, model: GPT, tokenizer: Tokenizer, sampling: Sampling, system: str | None = None) -> None:
        self.model, self.tokenizer, self.sampling = model, tokenizer, sampling
        self.format = ChatFormat.of(tokenizer)
        self.context = model.config.max_position_embeddings
        self.system = [] if system is None else [{"role": "system", "content": system}]
        self.history: list[dict[str, str]] = []
        self.reply_tokens = 0
        """The length of the latest reply."""
        self.reply_limit = 0
        """How long it was allowed to be."""

    def reset(self) -> None:
        self.history.clear()

    def reply(self, text: str) -> Iterator[str]:
        """Stream the reply to `text`. A reply that is stopped early is remembered as far as it got."""
        question, answer = {"role": "user", "content": text}, {"role": "assistant", "content": ""}
        self.history, prompt = self._fit(question)
        self.history += [question, answer]
        for piece in self.tokenizer.decode_stream(self._generate(prompt)):
            answer["content"] += piece
            yield piece

    def _fit(self, question: dict[str, str]) -> tuple[list[dict[str, str]], list[int]]:
        """Forget the oldest exchanges, whole, until the prompt leaves room for a reply."""
        room = min(self.sampling.max_new_tokens, self.context // 2)
        history = self.history
        while len(prompt := self.format.prompt_ids([*self.system, *history, question])) + room > self.context:
            if not history:
                break
            history = history[2:]
        if len(prompt) >= self.context:
            raise MindlingError(
                f"The message takes {len(prompt):,} tokens with any system prompt, and the model's context of "
                f"{self.context:,} must hold the reply too. Shorten it."
            )
        return history, prompt

    def _generate(self, prompt: list[int]) -> Iterator[int]:
        self.reply_tokens, self.reply_limit = 0, min(self.sampling.max_new_tokens, self.context - len(prompt))
        sampling = replace(self.sampling, max_new_tokens=self.reply_limit)
        for token in generate(self.model, prompt, sampling, self.tokenizer.stop_ids):
            self.reply_tokens += 1
            yield token
