"""OpenAI's chat API over HTTP: where it listens, whom it answers, and its routes."""

import asyncio
import errno
import hmac
import ipaddress
import json
import logging
import socket
import time
import uuid
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from aiohttp import web

from reprise.artifacts.errors import EngineError, InputError
from reprise.engines.serving.chat import Chat, Question, Response
from reprise.engines.serving.protocol import ApiError, ChatRequest
from reprise.engines.serving.switch import Served, Switch
from reprise.engines.system.concurrency import together

# JOINED: Where the server listens, and whom it answers.
KEY_VARIABLE = "REPRISE_SERVE_KEY"
_BACKLOG = 1024


@dataclass(frozen=True)
class Access:
    host: str
    """As the user wrote it."""
    port: int
    family: socket.AddressFamily
    address: str
    key: str = field(repr=False)

    @classmethod
    def of(cls, host: str, port: int, key: str) -> "Access":
        if not 0 <= port < 65536:
            raise InputError(f"--port is {port}. Give one from 1 to 65535, or 0 for any that is free.")
        try:
            family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first
        except (OSError, UnicodeError):
            raise InputError(f"--host is `{host}`, which is no address. Give one of this machine's.") from None
        if not (key.isascii() and key.isprintable()):
            raise InputError(f"{KEY_VARIABLE} has characters that a header cannot carry. Use printable ASCII.")
        if not key and not _is_loopback(str(address[0])):
            raise InputError(
                f"Other machines can reach {host}, so clients must give a key. Set {KEY_VARIABLE} to one, "
                "or leave out --host."
            )
        return cls(host, port, family, str(address[0]), key)

    def listen(self) -> socket.socket:
        """Connections wait in its queue until the server takes it over."""
        try:
            return socket.create_server((self.address, self.port), family=self.family, backlog=_BACKLOG)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise InputError(f"Port {self.port} is in use. Give another with --port.") from None
            raise InputError(f"Cannot listen on {self.host}, port {self.port}: {error.strerror}.") from None

    def url(self, port: int) -> str:
        return f"http://{f'[{self.host}]' if ':' in self.host else self.host}:{port}/v1"

    def require_local_origin(self, headers: Mapping[str, str]) -> None:
        """A web page could otherwise reach loopback through the user's browser."""
        if _is_loopback(self.address):
            for name, url in [("Host", f"//{headers.get('Host', '')}"), ("Origin", headers.get("Origin"))]:
                if url is not None and not self._is_local(url):
                    raise ApiError(f"This server is on loopback, and the {name} header names another machine.", 403)

    def has_key(self, headers: Mapping[str, str]) -> bool:
        scheme, _, given = headers.get("Authorization", "").partition(" ")
        is_right = hmac.compare_digest(given.strip().encode(errors="backslashreplace"), self.key.encode())
        return not self.key or (is_right and scheme.lower() == "bearer")

    def _is_local(self, url: str) -> bool:
        try:
            name = urlsplit(url).hostname or ""
            return name in ("localhost", self.host.lower()) or _is_loopback(name)
        except ValueError:
            return False


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


# JOINED: OpenAI's chat API over HTTP.
MAX_BODY_BYTES = 4 << 20
_SECONDS_TO_FINISH = 10
_HEALTH = "/health"
_log = logging.getLogger("reprise")


class Api:
    def __init__(self, switch: Switch, access: Access) -> None:
        self._switch = switch
        self._access = access

    async def start(self, listener: socket.socket) -> None:
        @web.middleware
        async def guard(request: web.Request, handler: Callable[[web.Request], Awaitable[Any]]) -> Any:
            try:
                self._admit(request)
                return await handler(request)
            except Exception as error:
                refusal = _as_api_error(error, request)
                return web.json_response(refusal.body, status=refusal.status)

        application = web.Application(middlewares=[guard], client_max_size=MAX_BODY_BYTES)
        application.router.add_get(_HEALTH, self._health)
        application.router.add_get("/v1/models", self._models)
        application.router.add_get("/v1/models/{name:.+}", self._model)
        application.router.add_post("/v1/chat/completions", self._chat)
        # With cancellation, the engine stops writing for a client that has gone.
        self._runner = web.AppRunner(
            application, handler_cancellation=True, access_log=None, shutdown_timeout=_SECONDS_TO_FINISH
        )
        await self._runner.setup()
        await web.SockSite(self._runner, listener, backlog=socket.SOMAXCONN).start()

    async def stop(self) -> None:
        await self._runner.cleanup()

    def _admit(self, request: web.Request) -> None:
        self._access.require_local_origin(request.headers)
        if request.path != _HEALTH and not self._access.has_key(request.headers):
            raise ApiError("The key is missing or wrong. Send `Authorization: Bearer KEY`.", 401, "invalid_api_key")

    async def _health(self, request: web.Request) -> web.Response:
        served = self._switch.current
        is_alive = served.engine.is_alive
        health: dict[str, Any] = {"status": "ok" if is_alive else "unavailable"}
        if self._access.has_key(request.headers):
            health |= {"model": served.title, "version": served.version, "problem": self._switch.problem}
        return web.json_response(health, status=200 if is_alive else 503)

    async def _models(self, _: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [_card(self._switch.current)]})

    async def _model(self, request: web.Request) -> web.Response:
        served = self._switch.current
        if request.match_info["name"] not in (served.name, served.title):
            raise ApiError(f"This server has only `{served.name}`.", 404, "model_not_found", "model")
        return web.json_response(_card(served))

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        asked = ChatRequest.parse(await request.read())
        with self._switch.in_use() as served:
            question = await asyncio.to_thread(served.chat.question, asked)
            head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": served.title}
            if asked.stream:
                with_usage = bool(asked.stream_options and asked.stream_options.include_usage)
                return await _Stream(served.chat, question, head).run(request, with_usage)
            responses = await together(served.chat.respond(question, seed) for seed in question.seeds)
        choices = [_choice(index, each.finish_reason, message=_message(each)) for index, each in enumerate(responses)]
        usage = _usage(question, responses)
        return web.json_response(head | {"object": "chat.completion", "choices": choices, "usage": usage})


class _Stream:
    def __init__(self, chat: Chat, question: Question, head: dict[str, Any]) -> None:
        self._chat = chat
        self._question = question
        self._head = head | {"object": "chat.completion.chunk"}
        self._events = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})

    async def run(self, request: web.Request, with_usage: bool) -> web.StreamResponse:
        with suppress(ConnectionError):  # the client has gone
            await self._events.prepare(request)
            try:
                responses = await together(map(self._respond, range(len(self._question.seeds))))
                if with_usage:
                    await self._send(self._head | {"choices": [], "usage": _usage(self._question, responses)})
            except ConnectionError:
                raise
            except Exception as error:  # too late for a status
                await self._send(_as_api_error(error, request).body)
            await self._events.write(b"data: [DONE]\n\n")
        return self._events

    async def _respond(self, index: int) -> Response:
        async def send(finish_reason: str | None = None, **delta: Any) -> None:
            await self._send(self._head | {"choices": [_choice(index, finish_reason, delta=delta)]})

        await send(role="assistant", content="")
        seed = self._question.seeds[index]
        response = await self._chat.respond(self._question, seed, lambda text: send(content=text))
        if response.tool_calls:
            await send(tool_calls=[call | {"index": number} for number, call in enumerate(response.tool_calls)])
        await send(response.finish_reason)
        return response

    async def _send(self, event: dict[str, Any]) -> None:
        await self._events.write(f"data: {json.dumps(event)}\n\n".encode())


def _card(served: Served) -> dict[str, Any]:
    own = {"version": served.version, "max_model_len": served.chat.context_tokens}
    return {"id": served.name, "object": "model", "created": served.since, "owned_by": "reprise", **own}


def _choice(index: int, finish_reason: str | None, **content: dict[str, Any]) -> dict[str, Any]:
    return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}


def _message(response: Response) -> dict[str, Any]:
    if response.tool_calls:
        return {"role": "assistant", "content": response.text or None, "tool_calls": response.tool_calls}
    return {"role": "assistant", "content": response.text}


def _usage(question: Question, responses: Sequence[Response]) -> dict[str, int]:
    read, written = len(question.prompt), sum(each.tokens for each in responses)
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _as_api_error(error: Exception, request: web.Request) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, web.HTTPRequestEntityTooLarge):
        return ApiError(f"The body has more than {MAX_BODY_BYTES >> 20} MiB.", error.status)
    if isinstance(error, web.HTTPException):
        routes = "POST /v1/chat/completions, GET /v1/models and GET /health"
        return ApiError(f"There is no {request.method} {request.path}. This server has {routes}.", error.status)
    # The cause may name this machine's files, so only the server's own output has it.
    if isinstance(error, EngineError):
        _log.warning("%-9s a request failed: %s", "serve", error)
        return ApiError("The engine failed. Try again shortly.", 503, "engine_unavailable")
    _log.error("%-9s a request failed", "serve", exc_info=error)
    return ApiError("The server failed. Its output has the cause.", 500)
