"""The server's parts, put together."""

from importlib.resources import files
from pathlib import PurePath

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from mindling.errors import MindlingError
from mindling.model.completion import PromptTooLongError
from mindling.model.sampling import Sampling
from mindling.serve.api import Json, routes
from mindling.serve.engine import BusyError, Engine, GenerationError
from mindling.serve.gate import Access, Gate, RefusedError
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


def build_app(engine: Engine, description: Json, defaults: Sampling, access: Access) -> ASGIApp:
    app = Starlette(
        routes=[*routes(engine, description, defaults), *_page_routes(access)],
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
