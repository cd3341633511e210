"""The key that one of our servers demands on every route, and the middleware that demands it."""

import hmac
import os
import secrets
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

# JOINED: Makes another project's web application demand a secret, on all of its routes.
Application = Callable[[Any, Any, Any], Awaitable[None]]


def is_same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(errors="backslashreplace"), secret.encode())


@dataclass
class Guard:
    """ASGI middleware."""

    app: Application
    admits: Callable[[str, Mapping[str, str]], bool]
    """By the path and the headers, whose names are in small letters."""
    challenge: str
    refusal: str

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope.get("headers", ())}
        if scope["type"] == "lifespan" or self.admits(scope["path"], headers):
            await self.app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            answer = [(b"www-authenticate", self.challenge.encode()), (b"content-type", b"text/plain; charset=utf-8")]
            await send({"type": "http.response.start", "status": 401, "headers": answer})
            await send({"type": "http.response.body", "body": self.refusal.encode()})


# JOINED: The key that a generator's server demands on every route. It is made for that server, and never stored.
# Other users can read a command line, and engines log their settings.
KEY_VARIABLE = "REPRISE_GENERATOR_KEY"
REFUSAL = "This generator answers only the process that started it."


def new_key() -> str:
    return secrets.token_urlsafe(32)


def take_key() -> str:
    """In a process that was given one. Its children do not get it."""
    return os.environ.pop(KEY_VARIABLE)


def key_header(key: str) -> dict[str, str]:
    return {"authorization": f"Bearer {key}"}


def has_key(headers: Mapping[str, str], key: str) -> bool:
    return is_same(headers.get("authorization", ""), f"Bearer {key}")
