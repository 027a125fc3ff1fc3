"""Who may call the routes, and how much work they may leave waiting."""

import hashlib
import hmac
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from starlette.exceptions import HTTPException

from pipeline.engine.request import Request


@dataclass(frozen=True)
class Access:
    most_sequences: int  # Running and waiting.
    key_digest: bytes | None = None  # Not the key: Ray stores and shows a replica's arguments.


def digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


class Gate:
    """For use in one event loop."""

    def __init__(self, access: Access) -> None:
        self._access = access
        self._held = 0

    def check_key(self, authorization: str) -> None:
        scheme, _, key = authorization.partition(" ")
        wanted = self._access.key_digest
        if wanted and not (
            scheme.lower() == "bearer" and hmac.compare_digest(digest(key.strip()), wanted)
        ):
            message = "the API key is missing or wrong; send `Authorization: Bearer KEY`"
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})

    @contextmanager
    def holding(self, requests: Sequence[Request]) -> Iterator[None]:
        """A body is taken while there is any room, so that a large one is not refused for ever."""
        if self._held >= self._access.most_sequences:
            raise HTTPException(429, f"the server is busy with {self._held} sequences; try again")
        count = sum(request.options.sequences for request in requests)
        self._held += count
        try:
            yield
        finally:
            self._held -= count
