"""The HTTP routes of `reprise serve`: OpenAI's chat completions and models, and a health check."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from aiohttp import web

from reprise.artifacts.errors import EngineError
from reprise.engines.chat.openai import END_OF_STREAM, ApiError, ChatRequest, ChatResponse, CompletionWriter, event
from reprise.engines.serving.access import Access
from reprise.engines.serving.chat import Chat, TokenizedRequest
from reprise.engines.serving.switch import Served, Switch
from reprise.engines.system.concurrency import together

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
            tokenized = await asyncio.to_thread(served.chat.tokenize, asked)
            writer = CompletionWriter(served.title, len(tokenized.prompt))
            if asked.stream:
                return await _Stream(served.chat, tokenized, writer).run(request, asked.wants_usage)
            responses = await together(served.chat.respond(tokenized, seed) for seed in tokenized.seeds)
        return web.json_response(writer.whole(responses))


class _Stream:
    """A completion that is sent as server-sent events."""

    def __init__(self, chat: Chat, tokenized: TokenizedRequest, writer: CompletionWriter) -> None:
        self._chat = chat
        self._tokenized = tokenized
        self._writer = writer
        self._events = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})

    async def run(self, request: web.Request, with_usage: bool) -> web.StreamResponse:
        with suppress(ConnectionError):  # the client has gone
            await self._events.prepare(request)
            try:
                responses = await together(map(self._respond, range(len(self._tokenized.seeds))))
                if with_usage:
                    await self._events.write(self._writer.usage(responses))
            except ConnectionError:
                raise
            except Exception as error:  # too late for a status
                await self._events.write(event(_as_api_error(error, request).body))
            await self._events.write(END_OF_STREAM)
        return self._events

    async def _respond(self, index: int) -> ChatResponse:
        send, writer, seed = self._events.write, self._writer, self._tokenized.seeds[index]
        await send(writer.delta(index, role="assistant", content=""))
        response = await self._chat.respond(self._tokenized, seed, lambda text: send(writer.delta(index, content=text)))
        await send(b"".join(writer.ending(index, response)))
        return response


def _card(served: Served) -> dict[str, Any]:
    own = {"version": served.version, "max_model_len": served.chat.context_tokens}
    return {"id": served.name, "object": "model", "created": served.since, "owned_by": "reprise", **own}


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
