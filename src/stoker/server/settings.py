"""The server's settings: the keys under `server.`."""

import re
from typing import Annotated

from pydantic import Field, field_validator

from stoker.config import Count, Seconds, Section, Size


class ServerSettings(Section):
    name: Annotated[str, Field(min_length=1)] | None = None  # with one, requests for any other model are refused
    max_queue: Annotated[Size, Field(ge=0)] = 1024  # sequences that may wait, beyond those that the engine runs
    max_body: Count = 8_000_000  # bytes
    allow_origins: tuple[str, ...] = ()
    patience: Seconds = 60.0  # with a client that has stopped sending or reading
    stall_time: Seconds = 30.0  # without progress, beyond what a step may need, after which /health fails
    grace: Seconds = 5.0  # for running requests, once the server is told to stop

    @field_validator("allow_origins")
    @classmethod
    def _as_browsers_send_them(cls, origins: tuple[str, ...]) -> tuple[str, ...]:
        origins = tuple(origin.lower().removesuffix("/") for origin in origins)
        if not all(re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+", origin) for origin in origins):
            raise ValueError("expected origins such as http://localhost:3000, or *")
        return origins
