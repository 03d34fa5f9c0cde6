"""A teacher behind an OpenAI-style endpoint."""

import asyncio
import os
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from mindling.console import warn
from mindling.errors import MindlingError
from mindling.synthesize.request_fields import RequestFields
from mindling.synthesize.teachers import EMPTY, Failure, OnReply, Reply, Request, cut_off

if TYPE_CHECKING:
    from openai import AsyncOpenAI

KEY_VARIABLE = "MINDLING_TEACHER_KEY"
RETRIES = 5
# Before a request that the service has failed is made again, times the number of its attempts so far.
PAUSE_SECONDS = 2.0
# A reply takes about 200 tokens. A teacher that cannot be kept from thinking gets the higher limit.
USUAL_TOKENS, THINKING_TOKENS = 2048, 8192
# How services say that a reply is whole. Some say nothing.
WHOLE = ("stop", "eos", "eos_token", "end_turn", "stop_sequence", "none", "")
NO_CREDIT = re.compile(r"(?i)arrearage|insufficient.(balance|quota|credit)|credit balance|good standing|欠费|余额不足")


class RejectedError(Exception):
    """The service will not take this request. The message is its own."""


@dataclass
class EndpointTeacher:
    model: str
    url: str
    max_new_tokens: int | None
    concurrency: int
    timeout: float
    extra_body: str | None = None

    def __post_init__(self) -> None:
        _check_url(self.url)
        try:
            import openai  # noqa: F401
        except ImportError:
            raise MindlingError("--teacher_url needs the `synthesize` extra. Run `pip install openai`.") from None
        self.key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self.key.isascii() and self.key.isprintable()):
            raise MindlingError(f"{KEY_VARIABLE} holds a character that no key has. Copy the key again.")
        self.fields, self.thinks, self.last_reply_at = RequestFields(self.extra_body), False, 0.0
        self.name = Path(self.model).name if Path(self.model).is_absolute() else self.model
        self.identity: list[object] = [self.model, self.url.rstrip("/"), self.max_new_tokens or USUAL_TOKENS]
        self.identity += [self.fields.given] if self.fields.given else []
        self.notice = f"Your text goes to {self.url}, for {self.model} to read, and nowhere else."
        self.most_tokens_if_it_thinks: int | None = self.max_new_tokens or THINKING_TOKENS

    def answer(self, requests: Sequence[Request], on_reply: OnReply) -> None:
        time.sleep(PAUSE_SECONDS * max(request.attempt for request in requests))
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
        """It waits and tries again after a rate limit, a lost connection and a server's error."""
        import openai

        # A redirect would take the text to another address, and a proxy could read it if it is not encrypted.
        http = openai.DefaultAsyncHttpxClient(follow_redirects=False, trust_env=urlsplit(self.url).scheme == "https")
        # The client would send whatever these say about the user's OpenAI account, to any address.
        hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("OPENAI_")}
        try:
            # The wait for a reply is limited by `_unless_silent`.
            limits = openai.Timeout(None, connect=10)
            settings: dict[str, Any] = {"max_retries": RETRIES, "timeout": limits, "http_client": http}
            return openai.AsyncOpenAI(base_url=self.url, api_key=self.key or "none", **settings)
        finally:
            os.environ.update(hidden)

    async def _ask(self, client: "AsyncOpenAI", request: Request) -> Reply:
        """A request whose fields the service rejects costs nothing, and is made again with others."""
        most_tokens = self.max_new_tokens or (THINKING_TOKENS if self.thinks else USUAL_TOKENS)
        with_switches = True
        while True:
            body = self.fields.body(request.temperature, most_tokens, with_switches)
            try:
                reply = self._reply_in(await self._post(client, request, body), most_tokens)
            except RejectedError as refusal:
                # Another request may have changed the fields in the meantime, and then this refusal is old news.
                if body == self.fields.body(request.temperature, most_tokens, with_switches):
                    self.fields.learn_from(str(refusal))
                if body != self.fields.body(request.temperature, most_tokens, with_switches):
                    continue
                # Some services do not say which field it is.
                if with_switches and self.fields.switches and not self.fields.are_accepted:
                    with_switches = False
                    continue
                cure = "If that is about your text, change it. If it is about a field, --extra_body sets or drops one"
                return Reply(
                    failure=Failure("refused requests", self._quoted(str(refusal)), cure, is_the_services=True)
                )
            if not reply.failure and not self.fields.are_accepted:
                self.fields.switches = self.fields.switches if with_switches else {}
                self.fields.are_accepted = body == self.fields.body(request.temperature, most_tokens)
            return reply

    async def _post(self, client: "AsyncOpenAI", request: Request, body: dict[str, Any]) -> Any:
        import openai

        for _ in range(1 + RETRIES):
            call = client.chat.completions.create(model=self.model, messages=request.messages, extra_body=body)
            try:
                return await self._unless_silent(asyncio.ensure_future(call))
            except TimeoutError:
                continue
            except openai.APIConnectionError as error:
                cause = str(error.__cause__ or "") or str(error)
                raise self._failure(cause, "Check --teacher_url, and that the server runs") from None
            except openai.APIStatusError as error:
                self._stop_if_lasting(error.status_code, error.message)
                raise RejectedError(error.message) from None
            except ValueError:
                raise self._failure("its reply is no chat completion", _cure_for(404)) from None
        raise self._failure(f"no reply in {self.timeout:g} s", "Raise --timeout, or take a smaller --teacher")

    async def _unless_silent(self, call: "asyncio.Future[Any]") -> Any:
        """Ollama answers one request at a time. So the time limit starts again whenever any request is answered."""
        started = time.monotonic()
        while not call.done():
            if (left := max(started, self.last_reply_at) + self.timeout - time.monotonic()) <= 0:
                call.cancel()
                raise TimeoutError
            await asyncio.wait([call], timeout=left)
        self.last_reply_at = time.monotonic()
        return call.result()

    def _stop_if_lasting(self, status: int, words: str) -> None:
        """400, 413 and 422 are about one request. But DashScope says with 400 that the account is empty."""
        if NO_CREDIT.search(words):
            raise self._failure(words, _cure_for(402))
        if status not in (400, 413, 422):
            raise self._failure(words, _cure_for(status))

    def _reply_in(self, response: Any, most_tokens: int) -> Reply:
        choices = getattr(response, "choices", None)
        choice = choices[0] if isinstance(choices, list) and choices else None
        # OpenRouter has sent its 200 before the model fails, and so puts the error in the body.
        if error := getattr(response, "error", None) or getattr(choice, "error", None):
            status = error.get("code") if isinstance(error, dict) else None
            if status in (401, 402) or NO_CREDIT.search(str(error)):
                self._stop_if_lasting(status or 402, str(error))
            return Reply(failure=Failure("errors", self._quoted(str(error)), "Try again later", is_the_services=True))
        if choice is None or getattr(choice, "message", None) is None:
            said = response.to_dict(warnings=False) if hasattr(response, "to_dict") else response
            words = self._quoted(f"its reply is no chat completion, but {said}")
            if choices is None:
                raise self._failure(words, _cure_for(404))
            return Reply(failure=Failure("errors", words, "Try again later", is_the_services=True))
        text = _text_of(choice.message.content)
        self._note_thinking(response, choice.message, text)
        ending = str(choice.finish_reason).lower()
        if ending in ("length", "max_tokens"):
            return Reply(failure=cut_off(most_tokens))
        if (refusal := getattr(choice.message, "refusal", None)) or ending not in WHOLE:
            words = self._quoted(refusal or f"the reply ended with {choice.finish_reason!r}")
            cure = "Try again later, or if the service objects to your text, take another --teacher"
            return Reply(failure=Failure("stopped replies", words, cure, is_the_services=True))
        text = text.rpartition("</think>")[2].partition("<think>")[0]
        if not text.strip():
            return Reply(failure=EMPTY._replace(cure="Try again later", is_the_services=True))
        return Reply(self._without_key(text).encode(errors="ignore").decode())

    def _note_thinking(self, response: Any, message: Any, text: str) -> None:
        details = getattr(getattr(response, "usage", None), "completion_tokens_details", None)
        signs = [getattr(message, name, None) for name in ("reasoning_content", "reasoning")]
        signs += [getattr(details, "reasoning_tokens", None), re.search(r"<think>\s*[^\s<]", text)]
        if any(signs) and not self.thinks:
            self.thinks = True
            warn(f"{self.name} thinks before it answers, which can cost many times the tokens that were estimated.")

    def _failure(self, cause: str, cure: str) -> MindlingError:
        return MindlingError(
            f"The teacher at {self.url} has failed: {self._quoted(cause)}. {cure}. "
            "The replies so far are kept, and are not asked for again."
        )

    def _quoted(self, words: object) -> str:
        return " ".join(self._without_key(str(words)).split())[:400].rstrip(".")

    def _without_key(self, text: str) -> str:
        """A server may quote it. A key as short as `x` is only a placeholder, and hiding it would garble the text."""
        return text.replace(self.key, "***") if len(self.key) >= 8 else text


def _text_of(content: Any) -> str:
    """Some services give a list of parts, with the thought as one of them."""
    if isinstance(content, list):
        return "".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
    return content if isinstance(content, str) else ""


def _check_url(url: str) -> None:
    try:
        parts = urlsplit(url)
        is_sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_sound = False
    if not is_sound:
        raise MindlingError("--teacher_url is not a web address. Give one such as http://localhost:11434/v1.")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise MindlingError(
            "--teacher_url is shown and stored, so it must not hold a login or a query. Put the key in "
            f"{KEY_VARIABLE} instead."
        )


def _cure_for(status: int) -> str:
    if status in (401, 403):
        return f"Put its key in the environment variable {KEY_VARIABLE}"
    if status == 402:
        return "Add credit to the account"
    if status == 429:
        return "Lower --concurrency, or check the account's credit"
    if status < 400:
        return "It points to another address, to which nothing is sent unless you give that as --teacher_url"
    return "Check --teacher, and --teacher_url, which usually ends in /v1" if status < 500 else "Try again later"
