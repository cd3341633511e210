"""The Generator protocol over SGLang's HTTP routes. Token ids go in and come out.

No request spans an update: the server hands back what it has of each answer, and the rest is asked for afterwards.
Before 0.5.21, it can neither empty its cache while requests wait nor say which weights made which token.
"""

import asyncio
import base64
from array import array
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import httpx
import numpy as np

from reprise.artifacts.data.sight import image_marks
from reprise.artifacts.errors import EngineError
from reprise.engines.generators.base import Completion, GeneratorSettings, Sampling
from reprise.engines.generators.sglang.raw import is_on
from reprise.engines.models.work import Work
from reprise.engines.processes import last_error
from reprise.engines.trainers.base import Bucket, Rendezvous

_WEIGHTS, _CACHE = "weights", "kv_cache"
_SECONDS_BETWEEN_ABORTS = 0.2


class SglangGenerator:
    def __init__(
        self, url: str, settings: GeneratorSettings, transport: httpx.AsyncBaseTransport | None = None
    ) -> None:
        self._settings = settings
        # No cap on connections: an update must never queue behind the requests that it is to stop.
        # No reuse either: the server closes an idle connection, and a request can be lost in that instant.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._http = httpx.AsyncClient(
            base_url=url, timeout=settings.timeout_seconds, limits=limits, transport=transport, trust_env=False
        )
        self._shares_prompts = not is_on(settings.raw, "disable-radix-cache")
        self._released = False
        self._receiving = False
        self._under_way = 0
        self._prefilling: dict[tuple[object, ...], asyncio.Event] = {}
        self._work = Work()
        self._running, self._quiet = asyncio.Event(), asyncio.Event()
        self._running.set()
        self._quiet.set()

    async def prefill(self, prompt: Sequence[int], *images: str) -> None:
        if done := self._prefilling.get(key := (*prompt, *images)):
            await done.wait()
        elif self._shares_prompts:
            self._prefilling[key] = asyncio.Event()
            try:
                await self._generate(
                    self._settings.timeout_seconds, prompt, images, sampling_params={"max_new_tokens": 0}
                )
            finally:
                self._prefilling.pop(key).set()

    async def complete(self, prompt: Sequence[int], sampling: Sampling, seed: int, *images: str) -> Completion:
        tokens, logprobs, versions = array("i"), array("f"), array("i")
        wanted = {"return_logprob": True, "return_routed_experts": sampling.with_experts}
        while True:
            if not self._running.is_set():  # the update empties the cache, and the rest of the group waits too
                await self.prefill(prompt, *images)
            parameters = {
                "max_new_tokens": sampling.max_new_tokens - len(tokens),
                "temperature": sampling.temperature,
                "stop_token_ids": list(sampling.stop_ids),
                "sampling_seed": seed,
                "top_p": sampling.top_p,
                "top_k": sampling.top_k or -1,
            }
            # An answer can take long. Pings tell whether the server lives, and the batch has a deadline.
            meta = await self._generate(None, [*prompt, *tokens], images, sampling_params=parameters, **wanted)
            if written := meta.pop("output_token_logprobs", None):
                tokens.extend([token for _, token, _ in written])
                logprobs.extend([logprob for logprob, _, _ in written])
                versions.extend([int(meta["weight_version"])] * len(written))
            del written
            # An abort, or the length, hides a stop token of the same pass.
            ending = meta["finish_reason"]["type"]
            stopped = ending == "stop" or (bool(tokens) and tokens[-1] in sampling.stop_ids)
            if stopped or ending == "length" or len(tokens) >= sampling.max_new_tokens:
                experts = await self._experts_of([*prompt, *tokens], images, meta) if sampling.with_experts else None
                return Completion(tokens, logprobs, versions, cut_off=not stopped, experts=experts)

    async def _experts_of(self, token_ids: list[int], images: Sequence[str], meta: dict[str, Any]) -> bytes:
        while meta["finish_reason"]["type"] == "abort":  # a request that was handed back has none
            one_more = {"max_new_tokens": 1, "temperature": 0}
            meta = await self._generate(
                None, token_ids[:-1], images, sampling_params=one_more, return_routed_experts=True
            )
        if not meta.get("routed_experts"):
            raise EngineError("SGLang did not tell its experts. Remove `train.replay_experts`.", self._settings.log)
        return np.frombuffer(base64.b64decode(meta["routed_experts"]), np.int32).astype(np.int16).tobytes()

    async def logprobs(self, token_ids: Sequence[int]) -> list[float]:
        while True:
            meta = await self._generate(
                self._settings.timeout_seconds,
                token_ids,
                sampling_params={"max_new_tokens": 0, "temperature": 0},
                return_logprob=True,
                logprob_start_len=0,
            )
            if meta["finish_reason"]["type"] != "abort":
                return [logprob for logprob, _, _ in meta["input_token_logprobs"][1:]]

    def take_work(self) -> Work:
        work, self._work = self._work, Work()
        return work

    async def ping(self) -> None:
        # The scheduler answers this between two passes, paused or not. `/health` does not reach it.
        await self._request("GET", "/server_info")

    async def join_sync_group(self, rendezvous: Rendezvous) -> None:
        self._group = rendezvous.group
        await self.post(
            "/init_weights_update_group",
            master_address=rendezvous.host,
            master_port=rendezvous.port,
            rank_offset=1,
            world_size=rendezvous.size,
            group_name=rendezvous.group,
            backend=rendezvous.backend,
        )

    async def release_memory(self) -> None:
        if not self._released:
            await self._pause()
            await self.post("/release_memory_occupation", tags=[_WEIGHTS, _CACHE])
            self._released = True

    async def begin_update(self) -> None:
        if self._released:
            await self.post("/resume_memory_occupation", tags=[_WEIGHTS])
        else:
            await self._pause()

    async def receive(self, bucket: Bucket, version: int) -> None:
        first, self._receiving = not self._receiving, True
        if first:
            await self._post_if_there("/begin_weight_update")
        await self.post(
            "/update_weights_from_distributed",
            names=list(bucket.shapes),
            shapes=list(bucket.shapes.values()),
            dtypes=[bucket.precision] * len(bucket.shapes),
            group_name=self._group,
            weight_version=str(version),
            flush_cache=False,
        )

    async def load(self, model: Path, version: int) -> None:
        await self.post(
            "/update_weights_from_disk",
            model_path=str(model),
            load_format="auto",
            weight_version=str(version),
            flush_cache=self._running.is_set(),  # a pause has done that already
        )

    async def end_update(self) -> None:
        if self._receiving:
            await self._post_if_there("/end_weight_update")
        if self._released:
            await self.post("/resume_memory_occupation", tags=[_CACHE])
        self._receiving = self._released = False
        await self.post("/continue_generation")
        self._running.set()

    async def _generate(
        self, seconds: int | None, token_ids: Sequence[int], images: Sequence[str] = (), **fields: Any
    ) -> dict[str, Any]:
        """Waits for the end of a pause. The next one may abort it."""
        while not self._running.is_set():
            await self._running.wait()
        self._under_way += 1
        self._quiet.clear()
        try:
            body = {**self._inputs(token_ids, images), **fields}
            reply = await self._request("POST", "/generate", json=body, timeout=seconds)
        finally:
            self._under_way -= 1
            if not self._under_way:
                self._quiet.set()
        meta: dict[str, Any] = reply.json()["meta_info"]
        if meta["finish_reason"]["type"] == "abort" and self._running.is_set():
            raise EngineError(f"SGLang did not finish a request: {meta['finish_reason']}", self._settings.log)
        if images and meta["finish_reason"]["type"] != "abort" and meta["prompt_tokens"] != len(token_ids):
            problem = f"SGLang made {meta['prompt_tokens']} tokens of a prompt with images that has {len(token_ids)}."
            raise EngineError(problem, self._settings.log)
        self._work += _work_of(meta, len(token_ids))
        return meta

    def _inputs(self, token_ids: Sequence[int], images: Sequence[str]) -> dict[str, Any]:
        if not images:
            return {"input_ids": list(token_ids)}
        # The server wants one token for each image.
        once = [each for token, run in groupby(token_ids) for each in ([token] if token == self._image_token else run)]
        return {"input_ids": once, "image_data": list(images)}

    @cached_property
    def _image_token(self) -> int:
        return image_marks(self._settings.model)[1]

    async def _pause(self) -> None:
        self._running.clear()
        seconds = self._settings.timeout_seconds
        try:
            await asyncio.wait_for(self._take_back_requests(), seconds)
        except asyncio.TimeoutError:
            problem = f"SGLang did not hand back its requests in {seconds} s (`pool.timeout_seconds`)."
            raise EngineError(problem, self._settings.log) from None
        # This ends those whose caller has gone. It looks for the others only once a second.
        await self.post("/pause_generation", mode="abort")
        await self._flush()

    async def _take_back_requests(self) -> None:
        while self._under_way:  # an abort misses one that is still on its way there
            await self._request("POST", "/abort_request", json={"abort_all": True})
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._quiet.wait(), _SECONDS_BETWEEN_ABORTS)

    async def _flush(self) -> None:
        """Waits for the last pass to end. A flush as part of an update would not, and would kill the server."""
        await self._request("POST", "/flush_cache", params={"timeout": self._settings.timeout_seconds})

    async def _post_if_there(self, route: str) -> None:
        """For the routes that 0.5.21 has added, and requires."""
        await self._request("POST", route, json={}, optional=True)

    async def post(self, route: str, **body: Any) -> Any:
        return (await self._request("POST", route, json=body)).json()

    async def _request(self, method: str, route: str, optional: bool = False, **options: Any) -> httpx.Response:
        log = self._settings.log
        try:
            response = await self._http.request(method, route, **options)
        except httpx.TimeoutException:
            seconds = self._settings.timeout_seconds
            raise EngineError(f"SGLang did not answer {route} in {seconds} s (`pool.timeout_seconds`).", log) from None
        except httpx.TransportError:
            raise EngineError(f"SGLang stopped during {route}: {last_error(log)}", log) from None
        if not response.is_success and not (optional and response.status_code == httpx.codes.NOT_FOUND):
            raise EngineError(f"SGLang refused {route}: {response.text[:500]}", log)
        return response


def _work_of(meta: dict[str, Any], prompt_tokens: int) -> Work:
    written, cached = meta.get("completion_tokens") or 0, meta.get("cached_tokens") or 0
    if not written and meta["finish_reason"]["type"] == "abort":  # it was still in the queue
        return Work()
    # The last token that it wrote has not been read.
    return Work.of(prompt_tokens - cached + max(0, written - 1), after=cached, logits=written)
