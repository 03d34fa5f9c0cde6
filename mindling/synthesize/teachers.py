"""The two kinds of teacher: a model that runs here, and one behind an OpenAI-style endpoint."""

import asyncio
import json
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol
from urllib.parse import urlsplit

import xxhash

from mindling.errors import MindlingError
from mindling.model.completion import Completion, Prompter, PromptTooLongError, complete
from mindling.model.folder import LoadedModel, weights_fingerprint
from mindling.model.sampling import Sampling
from mindling.tokenizer.turns import Chat

if TYPE_CHECKING:
    from openai import AsyncOpenAI

KEY_VARIABLE = "MINDLING_TEACHER_KEY"
RETRIES, TOP_P = 5, 0.95
# A reply takes about 200 tokens. But a teacher at an endpoint may think first.
LOCAL_TOKENS, ENDPOINT_TOKENS = 320, 2048


class Request(NamedTuple):
    chat: Chat
    temperature: float
    sample: int
    """Sets it apart from other requests with the same chat."""

    @property
    def messages(self) -> list[Any]:
        return [{"role": each.role, "content": each.content} for each in self.chat.messages]

    def digest(self, identity: object) -> str:
        return xxhash.xxh3_128_hexdigest(json.dumps([identity, self.messages, self.temperature, self.sample]).encode())


class Reply(NamedTuple):
    text: str = ""
    is_cut: bool = False
    refusal: str = ""
    """Why the teacher would not take the request."""


OnReply = Callable[[Request, Reply], None]


class Teacher(Protocol):
    name: str
    """For the model card, so with no local path."""
    identity: list[object]
    """All that its replies depend on, beside the request."""
    notice: str
    """Where the user's text goes."""

    def answer(self, requests: Sequence[Request], on_reply: OnReply) -> None: ...


class LocalTeacher:
    def __init__(self, name: str, loaded: LoadedModel, max_new_tokens: int | None, cuda_graphs: bool) -> None:
        if not loaded.can_chat:
            raise MindlingError(f"--teacher {name} is a base model, which follows no instruction. Give a chat model.")
        self.loaded, self.max_new_tokens, self.cuda_graphs = loaded, max_new_tokens or LOCAL_TOKENS, cuda_graphs
        self.name = path.resolve().name if (path := Path(name).expanduser()).exists() else name
        self.identity: list[object] = [weights_fingerprint(loaded.model), self.max_new_tokens]
        self.notice = f"The teacher, {name}, runs on this machine, and your text goes nowhere else."

    def answer(self, requests: Sequence[Request], on_reply: OnReply) -> None:
        prompter = Prompter(self.loaded.tokenizer, self.loaded.model.config.max_position_embeddings)
        owners: dict[Completion, Request] = {}
        for request in requests:
            seed = int(request.digest(None), 16)
            sampling = Sampling(max_new_tokens=self.max_new_tokens, temperature=request.temperature, seed=seed)
            try:
                owners[prompter.prepare(request.chat, sampling, thinking=False)[0]] = request
            except PromptTooLongError:
                on_reply(request, Reply(refusal=f"the prompt does not fit its context of {prompter.context:,} tokens"))
        for done in complete(self.loaded.model, list(owners), cuda_graphs=self.cuda_graphs):
            on_reply(owners[done], Reply(done.reply.text, done.finish_reason == "length"))


@dataclass
class EndpointTeacher:
    model: str
    url: str
    max_new_tokens: int | None
    concurrency: int
    timeout: float

    def __post_init__(self) -> None:
        _check_url(self.url)
        try:
            import openai  # noqa: F401
        except ImportError:
            raise MindlingError("--teacher_url needs the `synthesize` extra. Run `pip install openai`.") from None
        self.key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self.key.isascii() and self.key.isprintable()):
            raise MindlingError(f"{KEY_VARIABLE} holds a character that no key has. Copy the key again.")
        self.max_new_tokens = self.max_new_tokens or ENDPOINT_TOKENS
        self.name = Path(self.model).name if Path(self.model).is_absolute() else self.model
        self.identity: list[object] = [self.model, self.url.rstrip("/"), self.max_new_tokens]
        self.notice = f"Your text goes to {self.url}, for {self.model} to read, and nowhere else."

    def answer(self, requests: Sequence[Request], on_reply: OnReply) -> None:
        asyncio.run(self._answer(iter(requests), on_reply))

    async def _answer(self, waiting: Iterator[Request], on_reply: OnReply) -> None:
        failures: list[MindlingError] = []

        async def work(client: "AsyncOpenAI") -> None:
            # After a failure, the requests that are under way are paid for, and so are waited for.
            while not failures and (request := next(waiting, None)):
                try:
                    on_reply(request, await self._ask(client, request))
                except MindlingError as error:
                    failures.append(error)

        async with self._client() as client:
            await asyncio.gather(*(work(client) for _ in range(self.concurrency)))
        if failures:
            raise failures[0]

    def _client(self) -> "AsyncOpenAI":
        """It waits and tries again after a rate limit, a time-out, a lost connection and a server's error."""
        import openai

        # A redirect would take the text to another address, and a proxy could read it if it is not encrypted.
        http = openai.DefaultAsyncHttpxClient(follow_redirects=False, trust_env=urlsplit(self.url).scheme == "https")
        # The client would send whatever these say about the user's OpenAI account, to any address.
        hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("OPENAI_")}
        try:
            settings: dict[str, Any] = {"max_retries": RETRIES, "timeout": self.timeout, "http_client": http}
            return openai.AsyncOpenAI(base_url=self.url, api_key=self.key or "none", **settings)
        finally:
            os.environ.update(hidden)

    async def _ask(self, client: "AsyncOpenAI", request: Request) -> Reply:
        import openai

        settings: dict[str, Any] = {
            "temperature": request.temperature,
            "top_p": TOP_P,
            "max_tokens": self.max_new_tokens,
        }
        try:
            response = await client.chat.completions.create(model=self.model, messages=request.messages, **settings)
            choice = response.choices[0]
            # A thought that was cut off has no end.
            text = (choice.message.content or "").rpartition("</think>")[2].partition("<think>")[0]
        except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
            return Reply(refusal=self._without_key(error.message)[:300])
        except openai.APITimeoutError:
            raise self._failure(f"no reply in {self.timeout:g} s", "Raise --timeout, or lower --concurrency") from None
        except openai.APIConnectionError as error:
            raise self._failure(
                str(error.__cause__ or error), "Check --teacher_url, and that the server runs"
            ) from None
        except openai.APIStatusError as error:
            raise self._failure(error.message, _cure_for(error.status_code)) from None
        except (AttributeError, TypeError, IndexError, ValueError):
            raise self._failure("its reply is no chat completion", _cure_for(404)) from None
        return Reply(self._without_key(text).encode(errors="ignore").decode(), choice.finish_reason == "length")

    def _failure(self, cause: str, cure: str) -> MindlingError:
        return MindlingError(
            f"The teacher at {self.url} has failed: {self._without_key(cause)[:300].rstrip('.')}. {cure}. "
            "The replies so far are kept, and are not asked for again."
        )

    def _without_key(self, text: str) -> str:
        """A server may quote it. A key as short as `x` is only a placeholder, and hiding it would garble the text."""
        return text.replace(self.key, "***") if len(self.key) >= 8 else text


def _check_url(url: str) -> None:
    try:
        parts = urlsplit(url)
        is_sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_sound = False
    if not is_sound:
        raise MindlingError("--teacher_url is no web address. It looks like http://localhost:11434/v1.")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise MindlingError(f"--teacher_url is shown and stored, so it takes no login or query. Set {KEY_VARIABLE}.")


def _cure_for(status: int) -> str:
    if status in (401, 403):
        return f"Put its key in the environment variable {KEY_VARIABLE}"
    if status in (402, 429):
        return "Lower --concurrency, or check the account's credit"
    if status < 400:
        return "It points to another address, to which nothing is sent unless you give that as --teacher_url"
    return "Check --teacher, and --teacher_url, which mostly ends in /v1" if status < 500 else "Try again later"
