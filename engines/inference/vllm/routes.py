"""HTTP routes over vLLM's engine.

We serve it ourselves: vLLM's server moves its routes for tokens, images and updates from release to release,
while the engine's methods stay.
"""

import asyncio
import base64
import logging
from collections.abc import Awaitable, Callable
from itertools import count
from typing import Any

import numpy as np
from aiohttp import web
from PIL import Image
from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind

from reprise.engines.system.access import REFUSAL, has_key

_DISCARDING_WEIGHTS = 2
_RANKS_METHODS = ("join_trainer", "receive_weights", "read_folder", "finish_receiving", "part_checksums")


class Routes:
    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._numbers = count()
        self._under_way: set[str] = set()

    def application(self, key: str) -> web.Application:
        @web.middleware
        async def demand_key(request: web.Request, handler: Callable[[web.Request], Awaitable[Any]]) -> Any:
            if not has_key(request.headers, key):
                raise web.HTTPUnauthorized(text=REFUSAL, headers={"WWW-Authenticate": "Bearer"})
            return await handler(request)

        application = web.Application(client_max_size=1 << 28, middlewares=[demand_key])
        application.router.add_get("/health", _healthy)
        for route in (self.generate, self.abort, self.ping, self.pause, self.resume, self.sleep, self.wake, self.ranks):
            application.router.add_post(f"/{route.__name__}", _handler(route))
        return application

    async def generate(
        self, token_ids: list[int], images: list[str], scores_prompt: bool, with_experts: bool, **sampling: Any
    ) -> dict[str, Any]:
        prompt: dict[str, Any] = {"prompt_token_ids": token_ids}
        if images:
            prompt["multi_modal_data"] = {"image": [await asyncio.to_thread(_read_image, file) for file in images]}
        self._under_way.add(name := str(next(self._numbers)))
        try:
            *_, last = [each async for each in self._engine.generate(prompt, _params(scores_prompt, **sampling), name)]
        finally:
            self._under_way.remove(name)
        (output,) = last.outputs
        if output.finish_reason not in ("stop", "length", "abort"):
            raise RuntimeError(f"a request ended with `{output.finish_reason}`")
        scored = zip(output.token_ids, output.logprobs or (), strict=True)
        if scores_prompt:
            is_whole = output.finish_reason != "abort"
            scored = zip(token_ids[1:] * is_whole, last.prompt_logprobs[1:] * is_whole, strict=True)
        experts = output.routed_experts if with_experts else None
        return {
            "ending": output.finish_reason,
            "token_ids": [] if scores_prompt else list(output.token_ids),
            "logprobs": [logprobs[token].logprob for token, logprobs in scored],
            "prompt_tokens": len(last.prompt_token_ids),
            "cached_tokens": last.num_cached_tokens or 0,
            "experts": "" if experts is None else base64.b64encode(experts.astype(np.int16).tobytes()).decode(),
        }

    async def abort(self) -> None:
        await self._engine.abort(list(self._under_way))

    async def ping(self) -> None:
        await self._engine.is_paused()  # the scheduler's process replies to this between two passes

    async def pause(self) -> None:
        await self._engine.pause_generation(mode="abort", clear_cache=True)

    async def resume(self) -> None:
        await self._engine.resume_generation()

    async def sleep(self) -> None:
        await self._engine.collective_rpc("note_parameters")
        await self._engine.sleep(_DISCARDING_WEIGHTS)

    async def wake(self, tag: str) -> None:
        await self._engine.wake_up([tag])
        await self._engine.collective_rpc("restore_parameters")

    async def ranks(self, method: str, arguments: dict[str, Any]) -> list[Any]:
        if method not in _RANKS_METHODS:
            raise web.HTTPForbidden(text=f"The ranks take only {', '.join(_RANKS_METHODS)}.")
        return list(await self._engine.collective_rpc(method, kwargs=arguments))


def _params(
    scores_prompt: bool, max_new_tokens: int, stop_ids: list[int], top_k: int | None, **others: Any
) -> SamplingParams:
    return SamplingParams(
        max_tokens=max(1, max_new_tokens),
        stop_token_ids=stop_ids,
        ignore_eos=True,
        top_k=top_k or 0,
        logprobs=0,
        prompt_logprobs=0 if scores_prompt else None,
        detokenize=False,
        output_kind=RequestOutputKind.FINAL_ONLY,
        **others,
    )


def _read_image(file: str) -> Image.Image:
    with Image.open(file) as image:
        return image.convert("RGB")


async def _healthy(_: web.Request) -> web.Response:
    return web.Response()


def _handler(route: Callable[..., Awaitable[Any]]) -> Callable[[web.Request], Awaitable[web.Response]]:
    async def handle(request: web.Request) -> web.Response:
        try:
            return web.json_response(await route(**await request.json()))
        except web.HTTPException:
            raise
        except Exception as error:
            logging.exception("%s failed", request.path)
            return web.Response(status=500, text=f"{type(error).__name__}: {error.__cause__ or error}")

    return handle
