"""Errors in the shape that OpenAI's clients parse."""

import json
from collections.abc import Mapping

from starlette.responses import Response

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_LONGEST = 600  # characters: a message may quote the request, which may be megabytes long


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: str | None = None,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param, self.headers = status, code, param, headers

    def as_json(self) -> str:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        param = self.param and _shorten(self.param)
        return json.dumps({"error": {"message": _shorten(str(self)), "type": kind, "param": param, "code": self.code}})

    def response(self) -> Response:
        return Response(self.as_json(), self.status, self.headers, "application/json")


def _shorten(text: str) -> str:
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST // 2]} ... {text[-_LONGEST // 2 :]}"
