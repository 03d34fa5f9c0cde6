"""`mindling chat`: talk to a model in the terminal."""

from __future__ import annotations

import io
import json
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from mindling.commands.running import LoadingOptions, sampling_for
from mindling.console import printable, say, warn
from mindling.errors import MindlingError
from mindling.files import read_json
from mindling.model.sampling import Sampling
from mindling.program import parse_flags
from mindling.text import counted

if TYPE_CHECKING:
    from mindling.model.conversation import Conversation
    from mindling.model.folder import LoadedModel
    from mindling.model.replies import Reply

HELP = """/retry asks again, /reset forgets the conversation, and /temperature 0.5 sets how varied replies are.
/think switches thinking. Alt-Enter starts a new line, Ctrl-C stops a reply, and /exit or Ctrl-D leaves."""
# `/usr/bin is what?` is a message, and `//reset` sends the word `/reset`.
COMMAND = re.compile(r"(?s)/([^\s/]+)(?:\s+(.*))?")
NO_SWITCH = "This model's chat template has no thinking switch, so the model decides for itself."


@dataclass(frozen=True, kw_only=True)
class Options(LoadingOptions, Sampling):
    """Talk to a model. Only its replies go to standard output."""

    model: str
    """A run folder, a checkpoint, a model folder or a Hub id."""
    prompt: str | None = None
    """Reply to this one message, and exit."""
    system: str | None = None
    """A system prompt, in place of the model's default one."""
    thinking: bool | None = None
    """Turn thinking on or off, if the model can think before it answers. By default, its chat template decides."""
    tools: Path | None = None
    """A JSON file with a list of functions, as OpenAI describes them. After a call, you type its result."""


def main(args: Sequence[str]) -> None:
    options = parse_flags(Options, args, "mindling chat")
    tools = read_tools(options.tools) if options.tools else []

    from mindling.model.conversation import Conversation

    loaded = options.load(options.model, to_chat=True)
    if not loaded.can_chat:
        continue_texts(loaded, options, sampling_for(loaded, options, args))
        return
    system = None if options.system is None else readable(options.system)
    conversation = Conversation(loaded.model, loaded.tokenizer, sampling_for(loaded, options, args), system, tools)
    conversation.thinking, conversation.cuda_graphs = options.thinking, options.cuda_graphs
    if options.thinking is not None and conversation.format.switch is None:
        warn(NO_SWITCH)
    if options.prompt is not None:
        answer(conversation, readable(options.prompt))
    else:
        converse(conversation)


def read_tools(file: Path) -> list[str]:
    tools = read_json(file)
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise MindlingError(f'--tools {file} must hold a list such as [{{"type": "function", "function": {{...}}}}].')
    return [readable(json.dumps(tool, ensure_ascii=False)) for tool in tools]


def continue_texts(loaded: LoadedModel, options: Options, sampling: Sampling) -> None:
    from mindling.model.generation import continue_text

    warn(
        "This is a base model: it only continues text, and does not answer. "
        f"To teach it to chat, run `mindling sft --model {options.model} --data_path CHATS.jsonl`."
    )
    last = None
    for text in typed_lines() if options.prompt is None else [readable(options.prompt)]:
        command = COMMAND.fullmatch(text) if options.prompt is None else None
        if not command or (command[1] == "retry" and last is not None):
            if command:
                sampling = _with_new_seed(sampling)
            else:
                last = _unescaped(text) if options.prompt is None else text
            stream(continue_text(loaded.model, loaded.tokenizer, last or "", sampling, options.cuda_graphs))
        elif command[1] == "temperature":
            sampling = _with_temperature(sampling, command[2])
        elif command[1] != "reset":
            say("[A base model has /retry, /temperature and /exit.]")


def _unescaped(line: str) -> str:
    """A line that should start with a slash, and is no command, is typed with two."""
    return line[1:] if line.startswith("//") else line


def converse(conversation: Conversation) -> None:
    say(HELP)
    for text in typed_lines(lambda: "result> " if conversation.awaits_result else "> "):
        try:
            if command := COMMAND.fullmatch(text):
                _obey(conversation, command[1], command[2])
            else:
                answer(conversation, _unescaped(text), "tool" if conversation.awaits_result else "user")
        except MindlingError as error:
            warn(str(error))


def _obey(conversation: Conversation, command: str, value: str | None) -> None:
    if command == "reset":
        conversation.reset()
        say("[The conversation is forgotten.]")
    elif command == "retry":
        if not conversation.history:
            raise MindlingError("There is no reply to try again.")
        *conversation.history, question, _ = conversation.history
        conversation.sampling = _with_new_seed(conversation.sampling)
        answer(conversation, question["content"], question["role"])
    elif command == "temperature":
        conversation.sampling = _with_temperature(conversation.sampling, value)
    elif command in ("think", "thinking"):
        if (switch := conversation.format.switch) is None or value not in (None, "on", "off"):
            raise MindlingError("/think takes on or off." if switch else NO_SWITCH)
        conversation.thinking = value == "on" if value else switch.opening(conversation.thinking) != switch.on
        say(f"[Thinking is {'on' if conversation.thinking else 'off'}.]")
    else:
        say(HELP if command == "help" else f"[There is no command /{command}. See /help, or send it as //{command}.]")


def _with_temperature(sampling: Sampling, value: str | None) -> Sampling:
    try:
        sampling = replace(sampling, temperature=float(value)) if value else sampling
    except (ValueError, MindlingError):
        warn("/temperature takes a number of 0 or more, such as 0.7.")
    say(f"[The temperature is {sampling.temperature:g}.]")
    return sampling


def _with_new_seed(sampling: Sampling) -> Sampling:
    return sampling if sampling.seed is None else replace(sampling, seed=sampling.seed + 1)


def answer(conversation: Conversation, text: str, role: str = "user") -> None:
    remembered, start = len(conversation.history) + 2, time.perf_counter()
    finished = stream(_shown(conversation.respond(text, role)))
    tokens = conversation.reply_tokens
    notes = [f"{counted(tokens, 'token')}, {tokens / (time.perf_counter() - start):.0f} tokens/s"]
    if not finished:
        notes.append("stopped")
    elif tokens == conversation.sampling.max_new_tokens:
        notes.append("cut off at --max_new_tokens")
    elif tokens == conversation.reply_limit:
        notes.append("cut off at the end of the model's context")
    if forgotten := remembered - len(conversation.history):
        notes.append(f"forgot the {forgotten} oldest turns to fit the context")
    if conversation.awaits_result:
        notes.append("your next message is the call's result")
    say(f"[{'; '.join(notes)}]")


def _shown(parts: Iterable[Reply]) -> Iterator[str]:
    is_thinking = has_written = False
    for added in parts:
        if added.reasoning:
            yield "<think>\n" * (not is_thinking) + added.reasoning
            is_thinking = True
        if is_thinking and added.text:
            yield "\n</think>\n\n"
            is_thinking = False
        yield added.content
        has_written |= bool(added.content)
        for call in added.calls:
            yield "\n" * has_written + f"[calls {call}]"
            has_written = True


def stream(pieces: Iterable[str]) -> bool:
    """Print text as it comes. Returns False if Ctrl-C stopped it."""
    try:
        for piece in pieces:
            print(printable(piece) if sys.stdout.isatty() else piece, end="", flush=True)
    except KeyboardInterrupt:
        return False
    finally:
        print(flush=True)
    return True


def typed_lines(label: Callable[[], str] = lambda: "> ") -> Iterator[str]:
    """What the user types, pastes or pipes in, until they leave. A pipe has a message on each line."""
    read: Callable[[], str] = input
    if sys.stdin.isatty() and sys.stdout.isatty():
        from prompt_toolkit import PromptSession
        from prompt_toolkit.key_binding import KeyBindings

        keys = KeyBindings()
        keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        read = PromptSession[str](label, key_bindings=keys).prompt
    elif isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    with suppress(EOFError):
        while (text := readable(read()).strip()) not in ("/exit", "/quit"):
            if text:
                yield text


def readable(text: str) -> str:
    """Python keeps the bytes that it could not decode as lone surrogates, which a tokenizer rejects."""
    return text.encode(errors="replace").decode()
