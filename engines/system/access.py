"""Access to our own HTTP servers: the key that they demand on every route, and the check of their health.

A generator's key is made for that one server, and is never stored.
"""

import hmac
import os
import secrets
import ssl
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

import httpx

# Not a flag: other users can read a command line, and engines log their settings.
KEY_VARIABLE = "REPRISE_GENERATOR_KEY"
REFUSAL = "This generator replies only to the process that started it."
# A client that loaded certificates at each poll would slow the server's start.
_NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

Application = Callable[[Any, Any, Any], Awaitable[None]]


def is_same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(errors="backslashreplace"), secret.encode())


@dataclass
class Guard:
    """ASGI middleware that makes another project's web application demand a secret on all of its routes."""

    app: Application
    admits: Callable[[str, Mapping[str, str]], bool]
    """Gets the path and the headers, whose names are in lower case."""
    challenge: str
    refusal: str

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope.get("headers", ())}
        if scope["type"] == "lifespan" or self.admits(scope["path"], headers):
            await self.app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            sent = [
                (b"www-authenticate", self.challenge.encode()),
                (b"content-type", b"text/plain; charset=utf-8"),
            ]
            await send({"type": "http.response.start", "status": 401, "headers": sent})
            await send({"type": "http.response.body", "body": self.refusal.encode()})


def new_key() -> str:
    return secrets.token_urlsafe(32)


def take_key() -> str:
    """The key that this process was given. Its children do not inherit it."""
    return os.environ.pop(KEY_VARIABLE)


def key_header(key: str) -> dict[str, str]:
    return {"authorization": f"Bearer {key}"}


def has_key(headers: Mapping[str, str], key: str) -> bool:
    return is_same(headers.get("authorization", ""), f"Bearer {key}")


def is_healthy(url: str, headers: Mapping[str, str] | None = None) -> bool:
    try:
        return httpx.get(url, headers=headers, timeout=5, trust_env=False, verify=_NO_CERTIFICATES).is_success
    except httpx.TransportError:
        return False
