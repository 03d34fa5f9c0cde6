"""Who is let in, and how a request is refused.

Every request is first checked for the name that it calls the server by, the site that sent it, and the key. Listening
on loopback keeps other machines out, but not the sites that are open in this machine's browser.
"""

import ipaddress
import json
import re
import secrets
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from mindling.errors import MindlingError

ORIGIN = re.compile(r"([a-z][a-z\d+.-]*)://([a-z\d_.-]+|\[[a-f\d:]+\])(:\d{1,5})?(?:[/?#].*)?")
USUAL_PORTS = {"http": ":80", "https": ":443"}


class RefusedError(MindlingError):
    """A request that has a status of its own. Any other `MindlingError` is a 400."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    def response(self) -> Response:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status)
        # Escaped to ASCII, since a message may quote half a character.
        body = json.dumps(error_body(self.status, str(self), self.code, self.param))
        return Response(body, self.status, headers, "application/json")


def error_body(status: int, message: str, code: str | None = None, param: str | None = None) -> dict[str, Any]:
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def origin_of(url: str) -> str:
    """As a browser writes it in the Origin header."""
    if not (match := ORIGIN.fullmatch(url.lower())):
        raise MindlingError(f"--allow_origin {url} is not the address of one site. Write it as http://localhost:3000.")
    scheme, name, port = match.groups("")
    return f"{scheme}://{name}{'' if port == USUAL_PORTS.get(scheme) else port}"


@dataclass(frozen=True)
class Access:
    key: str
    """Empty if none is needed."""
    host: str
    origins: tuple[str, ...]

    def check(self, method: str, headers: Headers, needs_key: bool) -> None:
        host, origin = headers.get("host", ""), headers.get("origin")
        # A site can point its own name at this machine (DNS rebinding). That gains it nothing if there is a key.
        if not self.key and not self._is_own_name(_name_in(f"//{host}")):
            cure = "Behind a proxy, start it with a key, or with --allow_origin and the proxy's address."
            raise RefusedError(403, f"This server does not answer to the name {host!r}. {cure}", "foreign_host")
        if method not in ("GET", "HEAD") and origin not in self.origins and _is_cross_site(headers):
            cure = f"If you trust it, start the server with --allow_origin {origin}."
            raise RefusedError(403, f"This request comes from another site. {cure}", "foreign_origin")
        if self.key and needs_key and not secrets.compare_digest(_key_in(headers), self.key.encode(errors="replace")):
            raise RefusedError(401, "The API key is missing or wrong.", "invalid_api_key")

    def _is_own_name(self, name: str) -> bool:
        with suppress(ValueError):
            ipaddress.ip_address(name)
            return True  # An address is not looked up, so nobody can point it elsewhere.
        known = {"localhost", self.host.lower(), *map(_name_in, self.origins)}
        return name in known or name.endswith(".localhost")


@dataclass(frozen=True)
class Gate:
    app: ASGIApp
    access: Access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self.app
        if scope["type"] == "http":
            # The page's files are the same for everyone, and it is the page that asks for the key.
            is_api = scope["path"].startswith("/v1")
            try:
                self.access.check(scope["method"], Headers(scope=scope), needs_key=is_api)
            except RefusedError as error:
                answer = error.response() if is_api else PlainTextResponse(str(error), error.status)
        await answer(scope, receive, send)


def _name_in(url: str) -> str:
    with suppress(ValueError):
        return urlsplit(url).hostname or ""
    return ""


def _is_cross_site(headers: Headers) -> bool:
    """Whether a post comes from another site's page."""
    # A browser puts an Origin on every post that a page makes, if only "null". A desktop app that is built on a
    # browser, such as Cherry Studio, sends none, although it may call itself cross-site.
    if "origin" not in headers:
        return False
    # A browser says where the page stands, except over plain HTTP to another machine.
    if site := headers.get("sec-fetch-site"):
        return site != "same-origin"
    return headers["origin"].partition("://")[2] != headers.get("host", "").lower()


def _key_in(headers: Headers) -> bytes:
    scheme, _, value = headers.get("authorization", "").partition(" ")
    return value.encode("latin-1") if scheme.lower() == "bearer" else b""
