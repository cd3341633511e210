"""The server that agents call, on loopback. A request's key says which episode's session it belongs to."""

import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

from aiohttp import web

from reprise.engines.agents.session import Session
from reprise.engines.chat import anthropic
from reprise.engines.chat.openai import END_OF_STREAM, ApiError, ChatRequest, ChatResponse, CompletionWriter, validated
from reprise.engines.rewards.base import print_traceback, readable

MODEL = "policy"
"""The name that agents are given. A request may name any other."""
_MAX_BODY_BYTES = 64 << 20


class Endpoint:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self.url = ""
        self.refusals: dict[Session, str] = {}
        """Why each open session's latest request failed, if one has."""
        self._warn = warn
        self._sessions: dict[str, Session] = {}
        self._ignored: set[str] = set()

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        @web.middleware
        async def guard(request: web.Request, handler: Callable[[web.Request], Awaitable[Any]]) -> Any:
            try:
                self._session_of(request)
                return await handler(request)
            except Exception as error:
                return self._refuse(request, _as_api_error(error, request))

        application = web.Application(middlewares=[guard], client_max_size=_MAX_BODY_BYTES)
        application.router.add_get("/v1/models", self._models)
        application.router.add_post("/v1/chat/completions", self._chat)
        # Anthropic's clients add /v1 themselves, and may have been given OpenAI's base URL.
        for prefix in ("/v1", "/v1/v1"):
            application.router.add_post(f"{prefix}/messages", self._messages)
            application.router.add_post(f"{prefix}/messages/count_tokens", self._count_tokens)
        # With cancellation, the session learns that a client has given up.
        runner = web.AppRunner(application, handler_cancellation=True, access_log=None, shutdown_timeout=1)
        await runner.setup()
        try:
            listener = socket.create_server(("127.0.0.1", 0))
            await web.SockSite(runner, listener, backlog=socket.SOMAXCONN).start()
            self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            yield
        finally:
            await runner.cleanup()

    @contextmanager
    def serving(self, key: str, session: Session) -> Iterator[None]:
        self._sessions[key] = session
        try:
            yield
        finally:
            del self._sessions[key]
            self.refusals.pop(session, None)

    def _session_of(self, request: web.Request) -> Session:
        if session := self._find(request):
            return session
        raise ApiError(
            "This key is not that of an episode under way. Make the client within the agent's function, "
            "with its `api_key` or with OPENAI_API_KEY as it is then.",
            401,
            "invalid_api_key",
        )

    def _find(self, request: web.Request) -> Session | None:
        keys = request.headers.get("x-api-key", ""), request.headers.get("Authorization", "").partition(" ")[2]
        return next(filter(None, map(self._sessions.get, keys)), None)

    def _refuse(self, request: web.Request, error: ApiError) -> web.Response:
        if session := self._find(request):
            self.refusals[session] = str(error)
        body = anthropic.error_body(error) if "/messages" in request.path else error.body
        return web.json_response(body, status=error.status)

    async def _models(self, _: web.Request) -> web.Response:
        card = {"id": MODEL, "object": "model", "created": 0, "owned_by": "reprise"}
        return web.json_response({"object": "list", "data": [card]})

    async def _chat(self, request: web.Request) -> web.Response:
        session, asked = self._session_of(request), validated(ChatRequest, await request.read())
        prompt_tokens, responses = await self._respond(session, asked)
        writer = CompletionWriter(MODEL, prompt_tokens)
        if not asked.stream:
            return web.json_response(writer.whole(responses))
        events = []
        for index, each in enumerate(responses):
            events += [writer.delta(index, role="assistant", content=each.text), *writer.ending(index, each)]
        return _stream([*events, *([writer.usage(responses)] if asked.wants_usage else []), END_OF_STREAM])

    async def _messages(self, request: web.Request) -> web.Response:
        session, asked = self._session_of(request), anthropic.parse(await request.read())
        prompt_tokens, (response,) = await self._respond(session, asked)
        message = anthropic.message(MODEL, prompt_tokens, response)
        return _stream(anthropic.events(message)) if asked.stream else web.json_response(message)

    async def _count_tokens(self, request: web.Request) -> web.Response:
        session, asked = self._session_of(request), anthropic.parse(await request.read())
        return web.json_response({"input_tokens": session.count_tokens(asked)})

    async def _respond(self, session: Session, asked: ChatRequest) -> tuple[int, list[ChatResponse]]:
        for name in set(asked.unsupported) - self._ignored:
            self._ignored.add(name)
            self._warn(f"The agent sets `{name}`, which is ignored: the policy samples freely, as the recipe says.")
        return await session.respond(asked)


def _stream(events: Iterable[bytes]) -> web.Response:
    """All at once: nobody is reading along, and a reply that was half sent could be neither trained nor retried."""
    return web.Response(body=b"".join(events), content_type="text/event-stream")


def _as_api_error(error: Exception, request: web.Request) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, web.HTTPRequestEntityTooLarge):
        return ApiError(f"The body has more than {_MAX_BODY_BYTES >> 20} MiB.", error.status)
    if isinstance(error, web.HTTPException):
        routes = "Have the agent use /v1/chat/completions or /v1/messages"
        hint = ', as with `set_default_openai_api("chat_completions")`' * request.path.endswith("/responses")
        return ApiError(f"There is no {request.method} {request.path}. {routes}{hint}.", error.status)
    print_traceback(error)
    return ApiError(readable(f"The request failed with {type(error).__name__}: {error}"), 500)
