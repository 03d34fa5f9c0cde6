"""The web app: OpenAI's three routes, the form of their answers, and the chat page's files."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from importlib.resources import files
from pathlib import PurePath
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp

from mindling.errors import MindlingError
from mindling.model.completion import Completion, PromptTooLongError
from mindling.model.generator import Logprobs
from mindling.model.replies import Reply
from mindling.model.sampling import Sampling
from mindling.serve.engine import BusyError, Engine, GenerationError, Job
from mindling.serve.gate import Access, Gate, RefusedError, error_body
from mindling.serve.logprobs import LogprobsWriter
from mindling.serve.schema import Body, ChatBody, TextBody
from mindling.train.data.rows.examples import BadRowError

# Not from `mimetypes`, which on some Windows machines calls a script plain text.
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
# The browser itself then keeps the page from loading anything from elsewhere, and from running any text as a script.
POLICY = "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'self'"
STATUSES: dict[type[Exception], tuple[int, str | None]] = {
    PromptTooLongError: (400, "context_length_exceeded"),
    BusyError: (429, "queue_full"),
    GenerationError: (500, None),
}
Json = dict[str, Any]
MOST_BODY_BYTES = 1 << 20
# The second keeps nginx from holding a reply back until it is whole.
STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def build_app(description: Json, engine: Engine, defaults: Sampling, access: Access) -> ASGIApp:
    app = Starlette(
        routes=[*_api_routes(engine, description, defaults), *_page_routes(access)],
        exception_handlers=dict.fromkeys([MindlingError, BadRowError, HTTPException, ClientDisconnect], _refusal),
    )
    gate = Gate(app, access)
    if not access.origins:
        return gate
    # Outside the gate, since a browser's preflight carries no key, and an app should be able to read a refusal.
    return CORSMiddleware(gate, access.origins, ["GET", "POST"], allow_headers=["*"], allow_private_network=True)


def _page_routes(access: Access) -> list[Route]:
    policy = " ".join([POLICY, *access.origins])
    headers = {"Content-Security-Policy": policy, "X-Content-Type-Options": "nosniff", "Cache-Control": "no-cache"}
    return [
        Route(
            "/" + file.name.removesuffix("index.html"), Response(file.read_bytes(), 200, headers, kind), methods=["GET"]
        )
        for file in (files("mindling.serve") / "page").iterdir()
        if (kind := MEDIA_TYPES.get(PurePath(file.name).suffix))
    ]


async def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = RefusedError(error.status_code, f"{error.detail}: {request.method} {request.url.path}.")
    elif not isinstance(error, RefusedError):
        status, code = STATUSES.get(type(error), (400, None))
        error = RefusedError(status, str(error), code)
    return error.response()


def _api_routes(engine: Engine, description: Json, defaults: Sampling) -> list[Route]:
    name = description["id"]
    watchers: set[asyncio.Task[None]] = set()  # The event loop does not keep its tasks alive.

    async def models(request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [description]})

    async def model(request: Request) -> Response:
        if request.path_params["name"] != name:
            raise RefusedError(404, f"The model here is {name}.", "model_not_found")
        return JSONResponse(description)

    async def chat(request: Request) -> Response:
        if not engine.can_chat:
            raise MindlingError("This model is a base model, or its template is not ChatML. Use /v1/completions.")
        return await respond(ChatBody, request)

    async def text(request: Request) -> Response:
        return await respond(TextBody, request)

    async def respond(kind: type[Body], request: Request) -> Response:
        sent = await _json_bytes(request)

        def prepare() -> tuple[list[Completion], bool, bool]:
            body = kind.parse(sent)
            with_usage = bool((body.stream_options or {}).get("include_usage"))
            return body.prepare(engine.prompter, defaults), bool(body.stream), with_usage

        completions, streams, with_usage = await engine.prepare(prepare)
        job = engine.submit(completions)
        watchers.add(watcher := asyncio.create_task(_cancel_on_leaving(request, job)))
        watcher.add_done_callback(watchers.discard)
        writer = Writer(job, description, is_chat=kind is ChatBody)
        if streams:
            return StreamingResponse(writer.chunks(with_usage), headers=STREAM_HEADERS, media_type="text/event-stream")
        async for _ in job.events():
            pass
        return JSONResponse(writer.whole())

    return [
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/v1/chat/completions", chat, methods=["POST"]),
        Route("/v1/completions", text, methods=["POST"]),
    ]


async def _json_bytes(request: Request) -> bytearray:
    # Any site's form can post the other types, without the browser asking this server first.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise MindlingError("The body must be sent with the header Content-Type: application/json.")
    sent = bytearray()
    async for part in request.stream():
        sent += part
        if len(sent) > MOST_BODY_BYTES:
            limit = f"{MOST_BODY_BYTES >> 20} MiB"
            raise RefusedError(413, f"The request is over the limit of {limit}. Shorten it.", "request_too_large")
    return sent


async def _cancel_on_leaving(request: Request, job: Job) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    job.cancel()


class Writer:
    """A job's replies in OpenAI's form."""

    def __init__(self, job: Job, description: Json, is_chat: bool) -> None:
        self.job, self.is_chat = job, is_chat
        self.logprobs_writers = [LogprobsWriter(each.reader.tokenizer, is_chat) for each in job.completions]
        self.head = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": description["id"],
            "system_fingerprint": description["mindling"]["fingerprint"],
        }
        if dropped := max(each.dropped for each in job.completions):
            self.head["dropped_messages" if is_chat else "dropped_characters"] = dropped

    def whole(self) -> Json:
        choices = []
        for index, each in enumerate(self.job.completions):
            message = {"role": "assistant", **_message(each.reply, None)}
            logprobs = None if each.request.top_logprobs is None else each.request.logprobs
            choices.append(self._choice(index, "message", message, each.finish_reason, logprobs))
        kind = "chat.completion" if self.is_chat else "text_completion"
        return self.head | {"object": kind, "choices": choices, "usage": _usage(self.job.completions)}

    async def chunks(self, with_usage: bool) -> AsyncIterator[str]:
        head = self.head | {"object": "chat.completion.chunk" if self.is_chat else "text_completion"}
        calls_sent = [0] * len(self.job.completions)

        def chunk(index: int, delta: Json, reason: str | None = None, logprobs: list[Logprobs] | None = None) -> str:
            return _event(head | {"choices": [self._choice(index, "delta", delta, reason, logprobs)]})

        for index in range(len(calls_sent) * self.is_chat):
            yield chunk(index, {"role": "assistant", "content": ""})
        try:
            async for index, added, reason, logprobs in self.job.events():
                delta = {key: value for key, value in _message(added, calls_sent[index]).items() if value}
                if delta or logprobs:
                    yield chunk(index, delta, logprobs=logprobs or None)
                calls_sent[index] += len(added.calls)
                if reason:
                    yield chunk(index, {}, reason)
        except GenerationError as error:
            yield _event(error_body(500, str(error)))
            return
        if with_usage:
            yield _event(head | {"choices": [], "usage": _usage(self.job.completions)})
        yield "data: [DONE]\n\n"

    def _choice(self, index: int, key: str, message: Json, reason: str | None, logprobs: list[Logprobs] | None) -> Json:
        said = {key: message} if self.is_chat else {"text": message.get("content", "")}
        likelihoods = None if logprobs is None else self.logprobs_writers[index].write(logprobs)
        return {"index": index, **said, "logprobs": likelihoods, "finish_reason": reason}


def _message(reply: Reply, calls_before: int | None) -> Json:
    """In a stream, each call has its number among the reply's calls."""
    calls = [
        {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": call._asdict()}
        | ({} if calls_before is None else {"index": calls_before + number})
        for number, call in enumerate(reply.calls)
    ]
    more = {"reasoning_content": reply.reasoning, "tool_calls": calls}
    return {"content": reply.content or (None if calls else ""), **{key: value for key, value in more.items() if value}}


def _usage(completions: Sequence[Completion]) -> Json:
    """A prompt counts once, however many samples it has."""
    prompts = sum({id(each.request.prompt): len(each.request.prompt) for each in completions}.values())
    written = sum(len(each.request.tokens) for each in completions)
    return {"prompt_tokens": prompts, "completion_tokens": written, "total_tokens": prompts + written}


def _event(value: Json) -> str:
    return f"data: {json.dumps(value)}\n\n"
