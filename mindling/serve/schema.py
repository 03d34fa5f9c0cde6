"""The bodies of OpenAI's requests, and what each means here."""

import json
from dataclasses import fields, replace
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictBool, ValidationError

from mindling.errors import MindlingError
from mindling.model.completion import Completion, Prompter
from mindling.model.sampling import Sampling
from mindling.serve.gate import RefusedError
from mindling.tokenizer.templates import SWITCH_NAMES
from mindling.tokenizer.turns import Chat, Message, body_of
from mindling.train.data.rows.examples import require_text
from mindling.train.data.rows.fields import Fields, Taken, json_text
from mindling.train.data.rows.messages import conversation, tidied
from mindling.train.options.columns import Columns

MOST_CHOICES = 16
MOST_TOP_LOGPROBS = 20
# Ignoring these would give another reply than the one asked for.
UNSUPPORTED = ("logit_bias", "suffix", "echo", "functions")
# As in llama.cpp and vLLM, -1 stands for no limit, or for no seed of the request's own.
OFF = -1
Item = TypeVar("Item")
# Or a list of a hundred thousand wrong items would be described item by item.
Items = Annotated[list[Item], Field(fail_fast=True)]
Stop = Annotated[str, Field(max_length=200)]


class Body(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    model: str | None = None
    """There is one model, whatever a client calls it."""
    max_tokens: int | None = Field(None, ge=OFF)
    max_completion_tokens: int | None = Field(None, ge=OFF)
    best_of: Literal[1] | None = None
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=OFF, le=2**31)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    seed: int | None = None
    n: int | None = Field(None, ge=1, le=MOST_CHOICES)
    stop: Stop | Annotated[Items[Stop], Field(max_length=16)] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    truncation: Literal["auto", "disabled"] | None = None

    @classmethod
    def parse(cls, sent: bytearray) -> Self:
        try:
            return cls.model_validate(json.loads(sent))
        except ValidationError as error:
            fault = error.errors()[0]
            place = ".".join(map(str, fault["loc"]))
            message = f"{place}: {fault['msg']}." if place else "The body must be a JSON object."
            raise RefusedError(400, message, param=place or None) from None
        except (ValueError, RecursionError) as error:
            raise MindlingError(f"The body must be a JSON object, in UTF-8: {error}.") from None

    def sampling(self, defaults: Sampling, context: int) -> Sampling:
        extra = self.model_extra or {}
        if asked := [name for name in UNSUPPORTED if extra.get(name)]:
            raise MindlingError(f"This server does not support {asked[0]}. Leave it out.")
        if extra.get("response_format") not in (None, {"type": "text"}):
            raise MindlingError("This server cannot force a response_format. Ask for the format in the prompt.")
        if 0 in (self.max_tokens, self.max_completion_tokens):
            raise MindlingError("max_tokens must be at least 1, or -1 for no limit.")
        length = self.max_completion_tokens or self.max_tokens
        given = {each.name: getattr(self, each.name, None) for each in fields(Sampling)}
        given |= {"max_new_tokens": context if length == OFF else length}
        given |= {"top_k": 0} if self.top_k == OFF else {}
        given |= {"seed": None} if self.seed == OFF else {}
        given |= {"top_p": 1e-9} if self.top_p == 0 else {}
        return replace(defaults, **{name: value for name, value in given.items() if value is not None})

    def prepare(self, prompter: Prompter, defaults: Sampling) -> list[Completion]:
        raise NotImplementedError

    def likeliest_wanted(self) -> int | None:
        """How many of the likeliest tokens to list beside each one. None asks for no logprobs at all."""
        raise NotImplementedError

    def completions(self, prompter: Prompter, defaults: Sampling, prompt: Chat | str, **more: Any) -> list[Completion]:
        completions = prompter.prepare(
            prompt,
            self.sampling(defaults, prompter.context),
            stops=[self.stop] if isinstance(self.stop, str) else self.stop or [],
            count=self.n or 1,
            truncate=self.truncation == "auto",
            **more,
        )
        for completion in completions:
            completion.request.top_logprobs = self.likeliest_wanted()
        return completions


class TextBody(Body):
    prompt: str | Annotated[Items[str], Field(min_length=1, max_length=MOST_CHOICES)]
    logprobs: Annotated[int, Field(ge=0, le=MOST_TOP_LOGPROBS)] | StrictBool | None = None
    """OpenAI's takes a number here, but some clients send true or false, as they would for a chat."""

    def likeliest_wanted(self) -> int | None:
        if (self.model_extra or {}).get("top_logprobs"):
            raise MindlingError("top_logprobs is for chats. Here, give the number as logprobs.")
        if isinstance(self.logprobs, bool):
            return 0 if self.logprobs else None
        return self.logprobs

    def prepare(self, prompter: Prompter, defaults: Sampling) -> list[Completion]:
        texts = [self.prompt] if isinstance(self.prompt, str) else self.prompt
        return [
            each for text in texts for each in self.completions(prompter, defaults, require_text(text, "the prompt"))
        ]


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[dict[str, Any]] | None = None
    reasoning_content: str | None = None
    tool_calls: Items[dict[str, Any]] | None = None
    tool_call_id: str | None = None


class Function(BaseModel):
    name: str


class NamedChoice(BaseModel):
    function: Function


class Switch(BaseModel):
    open_thinking: bool | None = None
    enable_thinking: bool | None = None


class ChatBody(Body, Switch):
    messages: Items[ChatMessage] = Field(min_length=1)
    tools: Items[dict[str, Any]] | None = None
    tool_choice: Literal["none", "auto", "required"] | NamedChoice | None = None
    chat_template_kwargs: Switch | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=MOST_TOP_LOGPROBS)

    def likeliest_wanted(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise MindlingError("top_logprobs needs logprobs to be true.")
        return (self.top_logprobs or 0) if self.logprobs else None

    def prepare(self, prompter: Prompter, defaults: Sampling) -> list[Completion]:
        # The same code reads training data, so a served chat is spelled just as a trained one.
        listed = [each.model_dump() | {"content": each.content or ""} for each in self.messages]
        messages = tidied(conversation(Fields({}, Columns()), Taken("messages", listed)))
        tools = [json_text(tool, "a tool") for tool in self.tools or [] if self.tool_choice != "none"]
        beginning = self._forced_call(tools)
        if self.continue_final_message:
            if beginning:
                raise MindlingError("continue_final_message and tool_choice both begin the reply. Leave one out.")
            beginning = _written_so_far(messages.pop())
        elif self.add_generation_prompt is False:
            raise MindlingError("add_generation_prompt can be false only with continue_final_message.")
        switches = [
            getattr(place, name) for place in (self, self.chat_template_kwargs or self) for name in SWITCH_NAMES
        ]
        thinking = next((value for value in switches if value is not None), None)
        chat = Chat(tuple(messages), tuple(tools))
        return self.completions(prompter, defaults, chat, thinking=thinking, beginning=beginning)

    def _forced_call(self, tools: list[str]) -> str:
        """The beginning of the call that `tool_choice` insists on, if it does."""
        if isinstance(self.tool_choice, NamedChoice):
            name = json_text(self.tool_choice.function.name, "a name")
            if not any(f'"name": {name}' in tool for tool in tools):
                raise MindlingError(f"tool_choice names {name}, which is not among the tools.")
            return f'<tool_call>\n{{"name": {name}, "arguments":'
        if self.tool_choice == "required" and not tools:
            raise MindlingError("tool_choice asks for a call, but there are no tools.")
        return '<tool_call>\n{"name": "' if self.tool_choice == "required" else ""


def _written_so_far(message: Message) -> str:
    if message.role != "assistant" or message.tool_calls:
        raise MindlingError("continue_final_message needs a last message from the assistant, with no tool calls.")
    # With no words after it, the thought itself is unfinished.
    return f"<think>\n{message.reasoning}" if message.reasoning and not message.content else body_of(message)
