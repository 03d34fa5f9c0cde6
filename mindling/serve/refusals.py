"""Errors, in OpenAI's form."""

import json
from typing import Any

from starlette.responses import Response

from mindling.errors import MindlingError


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
