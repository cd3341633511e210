"""The HTTP routes of `reprise serve`: OpenAI's chat completions and models, and a health check."""

import asyncio
import json
import logging
import socket
import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

from aiohttp import web

from reprise.artifacts.errors import EngineError
from reprise.engines.serving.access import Access
from reprise.engines.serving.chat import Chat, ChatResponse, TokenizedRequest
from reprise.engines.serving.protocol import ApiError, ChatRequest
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
            head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": served.title}
            if asked.stream:
                with_usage = bool(asked.stream_options and asked.stream_options.include_usage)
                return await _Stream(served.chat, tokenized, head).run(request, with_usage)
            responses = await together(served.chat.respond(tokenized, seed) for seed in tokenized.seeds)
        choices = [_choice(index, each.finish_reason, message=_message(each)) for index, each in enumerate(responses)]
        usage = _usage(tokenized, responses)
        return web.json_response(head | {"object": "chat.completion", "choices": choices, "usage": usage})


class _Stream:
    """A completion that is sent as server-sent events."""

    def __init__(self, chat: Chat, tokenized: TokenizedRequest, head: dict[str, Any]) -> None:
        self._chat = chat
        self._tokenized = tokenized
        self._head = head | {"object": "chat.completion.chunk"}
        self._events = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})

    async def run(self, request: web.Request, with_usage: bool) -> web.StreamResponse:
        with suppress(ConnectionError):  # the client has gone
            await self._events.prepare(request)
            try:
                responses = await together(map(self._respond, range(len(self._tokenized.seeds))))
                if with_usage:
                    await self._send(self._head | {"choices": [], "usage": _usage(self._tokenized, responses)})
            except ConnectionError:
                raise
            except Exception as error:  # too late for a status
                await self._send(_as_api_error(error, request).body)
            await self._events.write(b"data: [DONE]\n\n")
        return self._events

    async def _respond(self, index: int) -> ChatResponse:
        async def send(finish_reason: str | None = None, **delta: Any) -> None:
            await self._send(self._head | {"choices": [_choice(index, finish_reason, delta=delta)]})

        await send(role="assistant", content="")
        seed = self._tokenized.seeds[index]
        response = await self._chat.respond(self._tokenized, seed, lambda text: send(content=text))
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


def _message(response: ChatResponse) -> dict[str, Any]:
    if response.tool_calls:
        return {"role": "assistant", "content": response.text or None, "tool_calls": response.tool_calls}
    return {"role": "assistant", "content": response.text}


def _usage(tokenized: TokenizedRequest, responses: Sequence[ChatResponse]) -> dict[str, int]:
    read, written = len(tokenized.prompt), sum(each.tokens for each in responses)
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
