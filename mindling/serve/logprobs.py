"""How likely each generated token was, in the two forms that OpenAI's routes give."""

from collections.abc import Sequence
from typing import Any

from mindling.model.generator import Logprobs
from mindling.tokenizer.bpe import Tokenizer


class LogprobsWriter:
    """Writes the log-probabilities of one reply, all at once or a part at a time."""

    def __init__(self, tokenizer: Tokenizer, is_chat: bool) -> None:
        self.tokenizer = tokenizer
        self.is_chat = is_chat
        self.characters_written = 0

    def write(self, steps: Sequence[Logprobs]) -> dict[str, Any]:
        return self._for_chat(steps) if self.is_chat else self._for_text(steps)

    def _for_chat(self, steps: Sequence[Logprobs]) -> dict[str, Any]:
        content = []
        for step in steps:
            likeliest = [self._entry(token, logprob) for token, logprob in step.likeliest.items()]
            content.append(self._entry(step.token, step.logprob) | {"top_logprobs": likeliest})
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        spelled = self.tokenizer.spell(token)
        return {"token": spelled, "logprob": logprob, "bytes": list(self.tokenizer.bytes_of(token))}

    def _for_text(self, steps: Sequence[Logprobs]) -> dict[str, Any]:
        spell = self.tokenizer.spell
        offsets, likeliest = [], []
        for step in steps:
            offsets.append(self.characters_written)
            self.characters_written += _characters_begun(self.tokenizer.bytes_of(step.token))
            # In this form the chosen token is always among them.
            listed = step.likeliest | {step.token: step.logprob}
            likeliest.append({spell(token): logprob for token, logprob in listed.items()})
        return {
            "tokens": [spell(step.token) for step in steps],
            "token_logprobs": [step.logprob for step in steps],
            "top_logprobs": likeliest,
            "text_offset": offsets,
        }


def _characters_begun(text: bytes) -> int:
    """In UTF-8, the bytes from 0x80 to 0xBF go on with a character, and every other byte begins one."""
    return sum(not 0x80 <= byte <= 0xBF for byte in text)
