"""Requests to a reward's server: its token, the limits on their number and rate, retries, a cache, and the counts."""

import asyncio
import hashlib
import json
import os
import random
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

import httpx

from reprise.artifacts.errors import InputError
from reprise.artifacts.faults import is_transient, service_error
from reprise.artifacts.recipe.sections.reward import Part, Reward
from reprise.artifacts.redaction import HIDDEN
from reprise.engines.rewards.errors import GradingError
from reprise.engines.system.concurrency import Changes

PAUSES = (1.0, 2.0, 4.0, 8.0, 16.0, 32.0)
"""They add up to a minute, the window of most rate limits."""
_OUTAGE_SECONDS, _OUTAGE_PAUSE = 120, 3.0
_CONNECT_SECONDS = 10
_LONGEST_RETRY_AFTER = 120
_SHOWN_CHARACTERS = 300
_CACHED = 100_000


class Client:
    """A grader has one for each part that asks a server."""

    def __init__(self, url: str, options: Part, section: Reward, pauses: Sequence[float]) -> None:
        """`pauses` are the seconds before each retry."""
        self.url = url
        self.usage = Counter[str]()
        self._pauses = pauses
        self._seconds = section.timeout_seconds
        self._token = _token(options.token_variable) if options.token_variable else None
        self.sharers = 1
        """How many clients of the job share the limits. Each may have at least one request under way."""
        self._interval = 60 / options.requests_per_minute if options.requests_per_minute else 0.0
        self._not_before = 0.0
        self.has_worked = False
        """A service that has worked is given the time to come back from an outage."""
        self._turn = asyncio.Lock()
        self._cache: OrderedDict[bytes, asyncio.Task[Any]] = OrderedDict()
        headers = {"Content-Type": "application/json"}
        if self._token:
            headers["Authorization"] = f"Bearer {self._token}"
        # One for each connection, since the time that httpx's pool takes grows with the square of its size.
        # They follow no redirects, so the token goes nowhere else.
        timeout, tls = httpx.Timeout(None, connect=_CONNECT_SECONDS), httpx.create_ssl_context()
        self._all = [httpx.AsyncClient(headers=headers, timeout=timeout, verify=tls) for _ in range(section.at_a_time)]
        self._idle = list(self._all)
        self._waiting, self._changes = asyncio.Lock(), Changes()

    async def close(self) -> None:
        for task in self._cache.values():
            task.cancel()
        for each in self._all:
            await each.aclose()

    async def head(self) -> int:
        """The status of a request that costs nothing. It raises `InputError` if the server is down."""
        pauses, since = iter(self._pauses[:2]), time.monotonic()
        while True:
            try:
                return (await self._all[-1].head(self.url, timeout=_CONNECT_SECONDS)).status_code
            except httpx.TransportError as error:
                if not is_transient(error) or (pause := next(pauses, self._outage_pause(since))) is None:
                    problem = f"Cannot reach the reward's service at {self.url}: {str(error) or 'no reply'}."
                    raise InputError(f"{service_error(problem, error)} Start it, or fix `url`.") from None
            await asyncio.sleep(pause)

    async def cached(self, request: Any, ask: Callable[[Any], Coroutine[Any, Any, Any]]) -> Any:
        """`ask(request)`, unless that has succeeded before, or is under way."""
        key = hashlib.sha256(json.dumps(request).encode()).digest()
        task = self._cache.pop(key, None)
        if task is None or (task.done() and (task.cancelled() or task.exception())):
            task = asyncio.create_task(ask(request))
        else:
            self.usage["cache_hits"] += 1
        self._cache[key] = task
        if len(self._cache) > _CACHED:
            self._cache.popitem(last=False)
        return await asyncio.shield(task)

    async def post(self, request: Any) -> Any:
        """The reply's JSON. It tries again after a lost connection, a 429 or a 5xx."""
        body = json.dumps(request)
        pauses, since = iter(self._pauses), time.monotonic()
        while True:
            is_down = True
            try:
                reply = await self._send(body)
            except httpx.TransportError as error:
                problem = f"{self.url} did not answer: {type(error).__name__}: {error}"
            else:
                if reply.is_success:
                    self.has_worked = True
                    return self._parsed(reply.text)
                problem = f"{self.url} answered {reply.status_code}: {self.excerpt(reply.text)}"
                if not is_transient(reply.status_code):
                    break
                is_down = reply.status_code != httpx.codes.INTERNAL_SERVER_ERROR  # which may be about this request
                # All requests wait, or the others would use up their retries meanwhile.
                self._not_before = max(self._not_before, time.monotonic() + _retry_after(reply))
            if (pause := next(pauses, self._outage_pause(since) if is_down else None)) is None:
                break
            self.usage["retries"] += 1
            await asyncio.sleep(pause * random.uniform(1, 1.25))
        raise GradingError(problem)

    def _outage_pause(self, since: float) -> float | None:
        return _OUTAGE_PAUSE if self.has_worked and time.monotonic() - since < _OUTAGE_SECONDS else None

    def excerpt(self, text: str) -> str:
        """The start of a reply, for an error. The token goes first, since half of it would not be recognised."""
        text = text.replace("\\/", "/")  # as some servers write a slash in JSON
        return (text.replace(self._token, HIDDEN) if self._token else text)[:_SHOWN_CHARACTERS]

    def count_tokens(self, usage: Any) -> None:
        """`usage` is that object of OpenAI's replies. Some servers leave it out."""
        for name in ("prompt_tokens", "completion_tokens"):
            if isinstance(usage, dict) and isinstance(usage.get(name), int):
                self.usage[name] += usage[name]

    async def _send(self, body: str) -> httpx.Response:
        async with self._waiting:
            await self._changes.until(lambda: len(self._all) - len(self._idle) < max(1, len(self._all) // self.sharers))
            connection = self._idle.pop()
        try:
            async with self._turn:
                # A Retry-After may put the time off meanwhile.
                while (seconds := self._not_before - time.monotonic()) > 0:  # noqa: ASYNC110
                    await asyncio.sleep(seconds)
                self._not_before = time.monotonic() + self._interval * self.sharers
            self.usage["requests"] += 1
            return await asyncio.wait_for(connection.post(self.url, content=body), self._seconds)
        except asyncio.TimeoutError:
            raise GradingError(f"{self.url} took more than {self._seconds:g} s (`reward.timeout_seconds`)") from None
        finally:
            self._idle.append(connection)
            self._changes.notify()

    def _parsed(self, text: str) -> Any:
        try:
            return json.loads(text)
        except ValueError:
            raise GradingError(f"{self.url} answered with no JSON: {self.excerpt(text)}") from None


def _retry_after(reply: httpx.Response) -> float:
    """The header holds seconds or a date."""
    header, seconds = reply.headers.get("Retry-After", ""), 0.0
    try:
        seconds = float(header)
    except ValueError:
        with suppress(ValueError):
            seconds = parsedate_to_datetime(header).timestamp() - time.time()
    return min(seconds, _LONGEST_RETRY_AFTER) if seconds > 0 else 0.0


def _token(variable: str) -> str:
    token = os.environ.get(variable, "").strip()
    if not token:
        raise InputError(f"The reward's `token_variable` is {variable}, which is not set. Set it where the job runs.")
    if not (token.isascii() and token.isprintable()):
        raise InputError(f"{variable} has a character that no HTTP header can hold. Set it to the token alone.")
    return token
