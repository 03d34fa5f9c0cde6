"""A conversation, and the text of each of its turns. chat_template.jinja says the same in Jinja, for other programs."""

import re
from dataclasses import dataclass, field
from itertools import groupby

TOOL_NAME = re.compile(r"""["']name["']:\s*["']([^"']+)""")
TOOLS_OPENING = "# Tools\n\nYou can call these functions:\n<tools>\n"
TOOLS_CLOSING = (
    "\n</tools>\n\nTo call one, answer with:\n"
    '<tool_call>\n{"name": <function-name>, "arguments": <args-json-object>}\n</tool_call>'
)


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    """system, user, assistant or tool."""
    content: str
    reasoning: str = ""
    tool_calls: tuple[str, ...] = ()
    """Each is the JSON of a name and its arguments."""
    context_only: bool = False
    """A reply that the model reads but does not learn."""
    call_ids: tuple[str, ...] = field(default=(), compare=False)
    """Those of a reply's calls, or of the call that a result answers. The model never sees them."""

    @property
    def trained(self) -> bool:
        return self.role == "assistant" and not self.context_only


@dataclass(frozen=True, slots=True)
class Chat:
    messages: tuple[Message, ...]
    tools: tuple[str, ...] = ()
    """Each is the JSON that describes a function."""

    @property
    def system(self) -> tuple[Message, ...]:
        return tuple(message for message in self.messages[:1] if message.role == "system")

    def exchange_starts(self) -> list[int]:
        """Where each exchange begins, among the messages after the system prompt."""
        rest = self.messages[len(self.system) :]
        return sorted({0, *(index for index, message in enumerate(rest) if message.role == "user")})

    def without_oldest(self, count: int) -> "Chat":
        """The system prompt stays."""
        return Chat(self.system + self.messages[len(self.system) + count :], self.tools)


@dataclass(frozen=True, slots=True)
class Turn:
    """What stands between one `<|im_start|>` and its `<|im_end|>`."""

    role: str
    """As in its messages. In the text, a tool speaks as the user."""
    body: str
    trained: bool = False
    opening: str = ""
    """The beginning of the body that the template writes, and the model does not."""

    @property
    def text(self) -> str:
        return ("user" if self.role == "tool" else self.role) + "\n" + self.body


@dataclass(frozen=True, slots=True)
class ThinkingSwitch:
    """How a reasoning model's reply is begun for it: with an open thought to make it think, or an empty one not to."""

    unset: str
    on: str
    off: str
    in_history: bool
    in_last: bool
    """Which finished replies show the empty thought: all in minimind-3, the last in Qwen3, and none in MiniMind2."""

    def opening(self, thinking: bool | None) -> str:
        return self.unset if thinking is None else self.on if thinking else self.off


def turns_of(chat: Chat, default_system: str | None = None, switch: ThinkingSwitch | None = None) -> list[Turn]:
    messages, system = chat.messages, default_system
    if messages and messages[0].role == "system":
        system, messages = messages[0].content, messages[1:]
    if chat.tools and not _lists_tools(system or "", chat.tools):
        system = (f"{system}\n\n" if system else "") + TOOLS_OPENING + "\n".join(chat.tools) + TOOLS_CLOSING
    turns = [] if system is None else [Turn("system", system)]
    for role, run in groupby(messages, key=lambda message: message.role):
        if role == "tool":
            # The results of parallel calls come back together, in one turn.
            turns.append(Turn(role, "\n".join(_tagged("tool_response", result.content) for result in run)))
        else:
            turns += [Turn(role, body_of(message), message.trained) for message in run]
    return turns if switch is None else _with_empty_thoughts(turns, switch)


def _lists_tools(system: str, tools: tuple[str, ...]) -> bool:
    """Some files describe the tools both in the system turn and beside it."""
    listed = TOOL_NAME.findall(system)
    return all((name := TOOL_NAME.search(tool)) and name[1] in listed for tool in tools)


def _with_empty_thoughts(turns: list[Turn], switch: ThinkingSwitch) -> list[Turn]:
    for index, turn in enumerate(turns):
        is_shown = switch.in_last if index == len(turns) - 1 else switch.in_history
        if is_shown and turn.role == "assistant" and "<think>" not in turn.body:
            turns[index] = Turn(turn.role, switch.off + turn.body, turn.trained, switch.off)
    return turns


def body_of(message: Message) -> str:
    thinking = _tagged("think", message.reasoning) + "\n\n" if message.reasoning else ""
    words = [message.content] if message.content else []
    return thinking + "\n".join(words + [_tagged("tool_call", call) for call in message.tool_calls])


def _tagged(tag: str, text: str) -> str:
    return f"<{tag}>\n{text}\n</{tag}>"
