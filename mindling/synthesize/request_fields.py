"""The fields of a request, beside its messages. No two services take the same ones, but each says which it rejects."""

import json
import re
from typing import Any

from mindling.errors import MindlingError

TOP_P = 0.95
# Thinking would cost many times the reply's tokens, for a task that needs none. Each service has its own switch, and
# most pass over those of the others. Of two that a refusal names, the earlier one is given up first.
THINKING_OFF: dict[str, Any] = {
    "reasoning_effort": "none",  # Ollama and OpenAI
    "reasoning": {"effort": "none"},  # OpenRouter
    "chat_template_kwargs": {"enable_thinking": False},  # vLLM and llama.cpp
    "enable_thinking": False,  # DashScope
    "thinking": {"type": "disabled"},  # DeepSeek
}
OURS_ALONE = ("model", "messages", "stream")


class RequestFields:
    def __init__(self, extra_body: str | None) -> None:
        self.given = _parsed(extra_body or "{}")
        self.switches = {} if self.given.keys() & THINKING_OFF.keys() else dict(THINKING_OFF)
        self.name_of_the_limit = "max_completion_tokens" if "max_completion_tokens" in self.given else "max_tokens"
        self.rejected = set[str]()
        self.are_accepted = False
        """Once a request has been answered, a refusal is about its text, and not about these."""

    def body(self, temperature: float, most_tokens: int, with_switches: bool = True) -> dict[str, Any]:
        ours = {"temperature": temperature, "top_p": TOP_P, self.name_of_the_limit: most_tokens}
        ours = {name: value for name, value in ours.items() if name not in self.rejected}
        fields = ours | (self.switches if with_switches else {}) | self.given
        return {name: value for name, value in fields.items() if value is not None}

    def learn_from(self, refusal: str) -> None:
        """Give up or change one field that the service has named. What the user gave stays."""
        if self.are_accepted:
            return
        words = set(re.findall(r"\w+", refusal.lower(), flags=re.ASCII))
        switch = next((name for name in self.switches if name in words), None)
        if switch == "reasoning_effort" and self.switches[switch] == "none" and "low" in words:
            self.switches[switch] = "low"  # This model cannot stop thinking, but it can think less.
        elif switch:
            del self.switches[switch]
        elif self.name_of_the_limit == "max_tokens" and "max_completion_tokens" in words:
            self.name_of_the_limit = "max_completion_tokens"
        else:
            self.rejected |= words & {"temperature", "top_p"}


def _parsed(extra_body: str) -> dict[str, Any]:
    try:
        fields = json.loads(extra_body)
    except ValueError:
        fields = None
    if not isinstance(fields, dict):
        raise MindlingError("""--extra_body takes a JSON object, as in --extra_body '{"top_k": 20}'.""")
    if own := [name for name in OURS_ALONE if name in fields]:
        raise MindlingError(f"--extra_body cannot set {own[0]!r}, which every request sets itself. Leave it out.")
    return fields
