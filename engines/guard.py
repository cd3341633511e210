"""Makes another project's web application demand a secret, on all of its routes."""

import hmac
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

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
