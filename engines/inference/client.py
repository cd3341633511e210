"""The HTTP client of a generator's server, as far as it is the same for all engines.

Partial rollout happens here, in `ServerClient.complete`. A weight update aborts every request that is under way, and
the server hands back the tokens that it has written. After the update, the rest of the response is asked for under
the new weights. No token is thrown away, and each keeps its own log-probability and weight version.
"""

import asyncio
from abc import abstractmethod
from array import array
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any, ClassVar

import httpx

from reprise.artifacts.data.tokens.image_processor import image_marks
from reprise.artifacts.errors import EngineError
from reprise.engines.inference.base import Completion, Generator, GeneratorSettings, Sampling
from reprise.engines.models.flops import Work
from reprise.engines.system.access import key_header
from reprise.engines.system.processes import last_error

_SECONDS_BETWEEN_ABORTS = 0.2
_WEIGHTS, _CACHE = "weights", "kv_cache"  # what both engines call the two parts of their memory
_PREFILL_ONLY = Sampling(max_new_tokens=0, temperature=0, stop_ids=())


@dataclass(frozen=True)
class Request:
    token_ids: Sequence[int]
    images: Sequence[str] = ()
    sampling: Sampling = _PREFILL_ONLY
    seed: int = 0
    scores_prompt: bool = False


@dataclass(frozen=True)
class Reply:
    ending: str
    """`stop`, `length` or `abort`."""
    token_ids: Sequence[int]
    logprobs: Sequence[float]
    """Those of the prompt after its first token, if the request has `scores_prompt`."""
    version: int
    prompt_tokens: int | None
    cached_tokens: int
    experts: bytes | None
    reason: str | None = None


class ServerClient(Generator):
    """A back end adds its routes: the abstract methods here, and the rest of `Generator`."""

    title: ClassVar[str]

    def __init__(
        self, url: str, settings: GeneratorSettings, transport: httpx.AsyncBaseTransport | None = None
    ) -> None:
        self._settings = settings
        # No cap on connections: an update must never queue behind the requests that it is to stop.
        # No reuse either: the server closes an idle connection, and a request can be lost in that instant.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._http = httpx.AsyncClient(
            base_url=url,
            headers=key_header(settings.key),
            timeout=settings.timeout_seconds,
            limits=limits,
            transport=transport,
            trust_env=False,
        )
        self._released = False
        self._receiving = False
        self._under_way = 0
        self._prefilling: dict[tuple[object, ...], asyncio.Event] = {}
        self._work = Work()
        self._running, self._quiet = asyncio.Event(), asyncio.Event()
        self._running.set()
        self._quiet.set()

    @abstractmethod
    async def _ask(self, request: Request, seconds: int | None) -> Reply: ...

    @abstractmethod
    async def _abort_all(self) -> None: ...

    @abstractmethod
    def _needs_prefill(self) -> bool: ...

    @abstractmethod
    async def _pause(self) -> None:
        """Stops the server's scheduler, and empties its prefix cache."""

    @abstractmethod
    async def _resume(self) -> None: ...

    @abstractmethod
    async def _sleep(self, tags: list[str]) -> None:
        """Frees these parts of the server's memory."""

    @abstractmethod
    async def _wake(self, tag: str) -> None: ...

    @abstractmethod
    async def _finish_receiving(self) -> None: ...

    async def prefill(self, prompt: Sequence[int], *images: str) -> None:
        if done := self._prefilling.get(key := (*prompt, *images)):
            await done.wait()
        elif self._needs_prefill():
            self._prefilling[key] = asyncio.Event()
            try:
                await self._generate(Request(prompt, images), self._settings.timeout_seconds)
            finally:
                self._prefilling.pop(key).set()

    async def complete(self, prompt: Sequence[int], sampling: Sampling, seed: int, *images: str) -> Completion:
        """One whole response, which takes a further request after each weight update (partial rollout)."""
        tokens, logprobs, versions = array("i"), array("f"), array("i")
        while True:
            if not self._running.is_set():  # the update empties the cache, and the rest of the group waits too
                await self.prefill(prompt, *images)
            rest = replace(sampling, max_new_tokens=sampling.max_new_tokens - len(tokens))
            # A response can take long, so it has no timeout. Pings watch the server, and the batch has a deadline.
            reply = await self._generate(Request([*prompt, *tokens], images, rest, seed), None)
            tokens.extend(reply.token_ids)
            logprobs.extend(reply.logprobs)
            versions.extend([reply.version] * len(reply.token_ids))
            # An abort, or the length, hides a stop token of the same pass.
            stopped = reply.ending == "stop" or (bool(tokens) and tokens[-1] in sampling.stop_ids)
            if stopped or reply.ending == "length" or len(tokens) >= sampling.max_new_tokens:
                experts = await self._experts_of([*prompt, *tokens], images, reply) if sampling.with_experts else None
                return Completion(tokens, logprobs, versions, cut_off=not stopped, experts=experts)

    async def logprobs(self, token_ids: Sequence[int]) -> list[float]:
        while True:
            reply = await self._generate(Request(token_ids, scores_prompt=True), self._settings.timeout_seconds)
            if reply.ending != "abort":
                return list(reply.logprobs)

    async def release_memory(self) -> None:
        if not self._released:
            await self.begin_update()
            await self._sleep([_WEIGHTS, _CACHE])
            self._released = True

    async def begin_update(self) -> None:
        if self._released:
            await self._wake(_WEIGHTS)
        else:
            await self._hold_requests()
            await self._pause()

    async def end_update(self) -> None:
        if self._receiving:
            await self._finish_receiving()
        if self._released:
            await self._wake(_CACHE)
        self._receiving = self._released = False
        await self._resume()
        self._running.set()

    def take_work(self) -> Work:
        work, self._work = self._work, Work()
        return work

    async def _experts_of(self, token_ids: list[int], images: Sequence[str], reply: Reply) -> bytes:
        while reply.ending == "abort":  # a request that was handed back has none
            one_more = replace(_PREFILL_ONLY, max_new_tokens=1, with_experts=True)
            reply = await self._generate(Request(token_ids[:-1], images, one_more), None)
        if not reply.experts:
            raise self._error("did not return the routed experts. Remove `train.replay_experts`.")
        return reply.experts

    async def _generate(self, request: Request, seconds: int | None) -> Reply:
        """Waits for the end of a pause. The next one may abort it."""
        while not self._running.is_set():
            await self._running.wait()
        self._under_way += 1
        self._quiet.clear()
        try:
            reply = await self._ask(request, seconds)
        finally:
            self._under_way -= 1
            if not self._under_way:
                self._quiet.set()
        read, written, is_aborted = len(request.token_ids), len(reply.token_ids), reply.ending == "abort"
        if is_aborted and self._running.is_set():
            raise self._error(f"did not finish a request: {reply.reason or last_error(self._settings.log)}")
        if request.images and not is_aborted and reply.prompt_tokens != read:
            raise self._error(f"made {reply.prompt_tokens} tokens of a prompt with images that has {read}.")
        if written or not is_aborted:  # or else it was still in the queue
            # The last token that it wrote has not been read.
            tokens = read - reply.cached_tokens + max(0, written - 1)
            self._work += Work.of(tokens, after=reply.cached_tokens, logits=written)
        return reply

    def _folded(self, request: Request) -> list[int]:
        """The prompt with one placeholder token for each image, which the server expands again."""
        if not request.images:
            return list(request.token_ids)
        runs = groupby(request.token_ids)
        return [each for token, run in runs for each in ([token] if token == self._image_token else run)]

    @cached_property
    def _image_token(self) -> int:
        return image_marks(self._settings.model)[1]

    async def _hold_requests(self) -> None:
        """Takes back the requests that are under way, and sends none until `_running` is set."""
        self._running.clear()
        seconds = self._settings.timeout_seconds
        try:
            await asyncio.wait_for(self._take_back_requests(), seconds)
        except asyncio.TimeoutError:
            raise self._error(f"did not hand back its requests in {seconds} s (`pool.timeout_seconds`).") from None

    async def _take_back_requests(self) -> None:
        while self._under_way:  # an abort misses one that is still on its way there
            await self._abort_all()
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._quiet.wait(), _SECONDS_BETWEEN_ABORTS)

    async def post(self, route: str, **body: Any) -> Any:
        return (await self._request("POST", route, json=body)).json()

    async def _request(self, method: str, route: str, optional: bool = False, **options: Any) -> httpx.Response:
        try:
            response = await self._http.request(method, route, **options)
        except httpx.TimeoutException:
            seconds = self._settings.timeout_seconds
            raise self._error(f"did not reply to {route} in {seconds} s (`pool.timeout_seconds`).") from None
        except httpx.TransportError:
            raise self._error(f"stopped during {route}: {last_error(self._settings.log)}") from None
        if not response.is_success and not (optional and response.status_code == httpx.codes.NOT_FOUND):
            raise self._error(f"refused {route}: {response.text[:500]}")
        return response

    def _error(self, problem: str) -> EngineError:
        return EngineError(f"{self.title} {problem}", self._settings.log)
