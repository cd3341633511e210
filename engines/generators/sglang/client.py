"""The Generator protocol over SGLang's HTTP routes. Token ids go in and come out."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import httpx

from reprise.artifacts.errors import EngineError
from reprise.engines.generators.base import Completion, GeneratorSettings, Sampling
from reprise.engines.processes import last_error
from reprise.engines.trainers.base import Bucket, Rendezvous

_WEIGHTS, _CACHES = ["weights"], ["kv_cache", "cuda_graph"]


class SglangGenerator:
    def __init__(self, url: str, settings: GeneratorSettings) -> None:
        self._settings = settings
        # No cap on connections: an update must never queue behind the requests that it has paused.
        # No reuse either: the server closes an idle connection, and a request can be lost in that instant.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._http = httpx.AsyncClient(base_url=url, timeout=settings.timeout_seconds, limits=limits, trust_env=False)
        self._released = False
        self._receiving = False

    async def prefill(self, prompt: Sequence[int]) -> None:
        await self.post("/generate", input_ids=list(prompt), sampling_params={"max_new_tokens": 0})

    async def complete(self, prompt: Sequence[int], sampling: Sampling, seed: int) -> Completion:
        parameters = {
            "max_new_tokens": sampling.max_new_tokens,
            "temperature": sampling.temperature,
            "stop_token_ids": list(sampling.stop_ids),
            "sampling_seed": seed,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or -1,
        }
        body = {"input_ids": list(prompt), "sampling_params": parameters, "return_logprob": True}
        # An answer can span many steps. Pings tell whether the server lives, and the batch has a deadline.
        meta = (await self._request("POST", "/generate", json=body, timeout=None)).json()["meta_info"]
        if meta["finish_reason"]["type"] not in ("stop", "length"):
            raise EngineError(f"SGLang did not finish a request: {meta['finish_reason']}", self._settings.log)
        return Completion(
            token_ids=[token for _, token, _ in meta["output_token_logprobs"]],
            logprobs=[logprob for logprob, _, _ in meta["output_token_logprobs"]],
            versions=[
                int(span["version"]) for span in meta["weight_versions"] for _ in range(span["start"], span["end"])
            ],
            cut_off=meta["finish_reason"]["type"] == "length",
        )

    async def logprobs(self, token_ids: Sequence[int]) -> list[float]:
        reply = await self.post(
            "/generate",
            input_ids=list(token_ids),
            sampling_params={"max_new_tokens": 0, "temperature": 0},
            return_logprob=True,
            logprob_start_len=0,
        )
        return [logprob for logprob, _, _ in reply["meta_info"]["input_token_logprobs"][1:]]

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
            await self.post("/release_memory_occupation", tags=_WEIGHTS + _CACHES)
            self._released = True

    async def begin_update(self) -> None:
        if self._released:
            await self.post("/resume_memory_occupation", tags=_WEIGHTS)
        else:
            await self._pause()

    async def receive(self, bucket: Bucket, version: int) -> None:
        first, self._receiving = not self._receiving, True
        if first:
            await self.post("/begin_weight_update")
        await self.post(
            "/update_weights_from_distributed",
            names=list(bucket.shapes),
            shapes=list(bucket.shapes.values()),
            dtypes=[bucket.precision] * len(bucket.shapes),
            group_name=self._group,
            weight_version=str(version),
            flush_cache=first,
        )

    async def load(self, model: Path, version: int) -> None:
        await self.post(
            "/update_weights_from_disk",
            model_path=str(model),
            load_format="auto",
            weight_version=str(version),
            flush_cache=True,
        )

    async def end_update(self) -> None:
        if self._receiving:
            await self.post("/end_weight_update")
        if self._released:
            await self.post("/resume_memory_occupation", tags=_CACHES)
        self._receiving = self._released = False
        await self.post("/continue_generation")

    async def _pause(self) -> None:
        # `in_place` would keep keys and values of the old weights, and serve them as the new version's.
        await self.post("/pause_generation", mode="retract")

    async def post(self, route: str, **body: Any) -> Any:
        return (await self._request("POST", route, json=body)).json()

    async def _request(self, method: str, route: str, **options: Any) -> httpx.Response:
        log = self._settings.log
        try:
            response = await self._http.request(method, route, **options)
        except httpx.TimeoutException:
            seconds = self._settings.timeout_seconds
            raise EngineError(f"SGLang did not answer {route} in {seconds} s (`pool.timeout_seconds`).", log) from None
        except httpx.TransportError:
            raise EngineError(f"SGLang stopped during {route}: {last_error(log)}", log) from None
        if not response.is_success:
            raise EngineError(f"SGLang refused {route}: {response.text[:500]}", log)
        return response
