"""Markers and chat templates that are already in the data. They are read as structure, and never spelled out."""

import re
from typing import Any, NamedTuple

from mindling.tokenizer.turns import Message
from mindling.train.data.rows.examples import require_text

SPEAKER_KEYS = ("role", "from", "speaker", "sender", "角色")
CALLERS = ("function_call", "tool_call", "tool_use")
SPEAKERS = {
    **dict.fromkeys(["system", "developer", "系统"], "system"),
    **dict.fromkeys(["user", "human", "prompter", "instruction", "用户", "人类"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model", "ai", "response", "助手"], "assistant"),
    **dict.fromkeys(CALLERS, "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "function_response", "tool_response", "ipython"], "tool"),
    **dict.fromkeys(["function_call_output", "tool_result"], "tool"),
}
END_MARKERS = (
    "<|endoftext|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|end_of_text|>",
    "<|end|>",
    "<end_of_turn>",
    "<eos>",
    "</s>",
)
START = re.compile(r"\s*(<s>|<bos>|<\|begin_of_text\|>|<\|startoftext\|>|<\|endoftext\|>)")
# How each template opens a turn. The first ones have special tokens, and the last two are ordinary words.
TOKEN_HEADERS = [
    re.compile(r"<\|im_start\|>(\w+)\r?\n"),
    re.compile(r"<\|start_header_id\|>(\w+)<\|end_header_id\|>"),
    re.compile(r"<start_of_turn>(\w+)\r?\n"),
    re.compile(r"<\|(system|user|assistant)\|>"),
    re.compile(r"(?:<s>\s*)?(\[/?INST\]|<</?SYS>>)"),
]
WORD_HEADERS = [
    re.compile(r"(?i)### (system|human|user|instruction|input|assistant|response):"),
    re.compile(r"(?im)^(system|human|user|assistant|function response|系统|用户|人类|助手)[:：]"),
]
HEADER_ROLES = SPEAKERS | {
    "function response": "tool",
    "[inst]": "user",
    "[/inst]": "assistant",
    "<<sys>>": "system",
    "<</sys>>": "user",
}
ALPACA_OPENING = "Below is an instruction"


class Markers(NamedTuple):
    start: str
    end: str


# How MiniMind's files wrap each snippet of a row.
SPELLINGS = (Markers("<s>", "</s>"), Markers("<|im_start|>", "<|im_end|>"), Markers("", "<|im_end|>"))
SEPARATOR_LINE = re.compile(r"(?:\r?\n|^)<\|endoftext\|>(?:\r?\n|$)")


def names_a_role(value: Any) -> bool:
    """Whether this is an object that says it is the user's, the assistant's or the like."""
    keys = value.items() if isinstance(value, dict) else ()
    return any(key.lower() in (*SPEAKER_KEYS, "author") and str(name).strip().lower() in SPEAKERS for key, name in keys)


def markers_around(text: str) -> Markers | None:
    """Markers count only at the end of a row. Elsewhere they are words like any other."""
    text = text.strip()
    known = next((m for m in SPELLINGS if text.endswith(m.end) and text.startswith(m.start)), None)
    if known or not (end := _end_marker(text)):
        return known
    return Markers(start[1] if (start := START.match(text)) and start[1] != end else "", end)


def snippets_of(text: str) -> list[str]:
    """The documents in a pretraining row, without their markers."""
    if text[:1] in "<[" and not text.startswith("<|im_start|>") and (turns := turns_in(text, False)):
        return [f"{turn.role}\n{turn.content}" for turn in turns if turn.content]
    if markers := markers_around(text):
        inside = text.strip().removeprefix(markers.start).removesuffix(markers.end)
        if markers in SPELLINGS:
            return re.split(
                re.escape(markers.end) + (r"\s*" if markers.start else r"\s?") + re.escape(markers.start), inside
            )
        return [snippet.strip().removeprefix(markers.start) for snippet in inside.split(markers.end)]
    if "<|" not in text:
        return [text]
    return SEPARATOR_LINE.split(text[start.end() :] if (start := START.match(text)) and start[1] != "<s>" else text)


def without_end_marker(text: str) -> str:
    while end := _end_marker(text.rstrip()):
        text = text.rstrip().removesuffix(end).rstrip()
    return text


def turns_in(text: str, words_too: bool = True) -> list[Message] | None:
    """The turns of a text that is a whole chat in some template. A bare header at its end gives an empty reply."""
    text = text[start.end() :].lstrip() if (start := START.match(text)) else text.lstrip()
    if words_too and text.startswith(ALPACA_OPENING):
        text = f"### System: {text}"
    header = next((each for each in TOKEN_HEADERS + WORD_HEADERS * words_too if each.match(text)), None)
    if header is None:
        return None
    parts, turns = header.split(require_text(text, "a transcript")), list[Message]()
    for speaker, body in zip((part.lower() for part in parts[1::2]), parts[2::2], strict=True):
        content = without_end_marker(body.strip().removesuffix("</s>")).strip()
        if speaker == "input" and turns:
            turns[-1] = Message(turns[-1].role, f"{turns[-1].content}\n{content}".strip())
        elif speaker not in HEADER_ROLES:
            return None
        elif content or HEADER_ROLES[speaker] == "assistant":
            turns.append(Message(HEADER_ROLES[speaker], content))
    # `User: ...` by itself is only a sentence.
    return turns if header in TOKEN_HEADERS or {"user", "assistant"} <= {turn.role for turn in turns} else None


def templated_prompt(text: str) -> tuple[list[Message], str] | None:
    """The turns of a prompt that is in some template, and any beginning of the reply, such as `<think>`."""
    if not (turns := turns_in(text)):
        return None
    if turns[-1].role != "assistant" or _end_marker(text.rstrip()):
        return turns, ""
    # Plain words that end with a reply are a transcript that is being asked about, as for a summary.
    if turns[-1].content and not turns_in(text, words_too=False):
        return None
    return turns[:-1], text[text.rfind(turns[-1].content) :]


def _end_marker(text: str) -> str | None:
    """`</s>` is also HTML, and a word in texts about tokenizers."""
    if not text.endswith(END_MARKERS) or (
        text.endswith("</s>") and ("<s>" in text[1:] or re.search(r"\w </s>$", text[-6:]))
    ):
        return None
    return next(marker for marker in END_MARKERS if text.endswith(marker))
