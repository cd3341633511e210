"""The client of SGLang's routes.

Before 0.5.21, SGLang can neither empty its cache while requests wait nor say which weights wrote which token. That
is why a weight update aborts the requests, and does not just pause them.
"""

import base64
import json
import pickle
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from reprise.engines.inference.client import Reply, Request, ServerClient
from reprise.engines.inference.flags import is_on
from reprise.engines.sync.plan import Link, encode_links

LOADER = "reprise.engines.inference.sglang.worker.load_weights"
# SGLang's route wants pickled tensors. The loader fetches its own.
_NO_TENSORS = base64.b64encode(pickle.dumps([])).decode()


class SglangGenerator(ServerClient):
    title = "SGLang"

    async def ping(self) -> None:
        # The scheduler replies to this between two passes, paused or not. `/health` does not reach it.
        await self._request("GET", "/server_info")

    async def part_checksums(self, parts: Sequence[str]) -> list[int]:
        sums = await self._on_ranks("part_checksums", list(parts))
        # With data-parallel attention, each group of ranks gives the same reply.
        return [int(each) for each in (sums[0] if isinstance(sums[0], list) else sums)]

    async def join_sync(self, links: Sequence[Link]) -> None:
        await self._on_ranks("join_trainer", encode_links(links))

    async def receive(self, version: int, folder: Path | None) -> None:
        if folder:
            await self._on_ranks("read_next_from", str(folder))
        self._receiving = True
        await self._post_if_there("/begin_weight_update")
        await self.post(
            "/update_weights_from_tensor",
            serialized_named_tensors=[_NO_TENSORS] * self._settings.tensor,
            load_format=LOADER,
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

    def _needs_prefill(self) -> bool:
        return not is_on(self._settings.raw, "disable-radix-cache")

    async def _ask(self, request: Request, seconds: int | None) -> Reply:
        response = await self._request("POST", "/generate", json=self._body(request), timeout=seconds)
        meta = response.json()["meta_info"]
        written = meta.get("output_token_logprobs") or ()
        scored = (meta.get("input_token_logprobs") or ())[1:] if request.scores_prompt else written
        experts = meta.get("routed_experts")
        return Reply(
            ending=meta["finish_reason"]["type"],
            token_ids=array("i", [token for _, token, _ in written]),
            logprobs=array("f", [logprob for logprob, _, _ in scored]),
            version=int(meta["weight_version"]) if written else 0,
            prompt_tokens=meta.get("prompt_tokens"),
            cached_tokens=meta.get("cached_tokens") or 0,
            experts=_as_int16(base64.b64decode(experts)) if experts else None,
            reason=meta["finish_reason"].get("message"),
        )

    def _body(self, request: Request) -> dict[str, Any]:
        sampling = request.sampling
        return {
            "input_ids": self._folded(request),
            "sampling_params": {
                "max_new_tokens": sampling.max_new_tokens,
                "temperature": sampling.temperature,
                "stop_token_ids": list(sampling.stop_ids),
                "sampling_seed": request.seed,
                "top_p": sampling.top_p,
                "top_k": sampling.top_k or -1,
            },
            "return_logprob": request.scores_prompt or sampling.max_new_tokens > 0,
            "return_routed_experts": sampling.with_experts,
            **({"image_data": list(request.images)} if request.images else {}),
            **({"logprob_start_len": 0} if request.scores_prompt else {}),
        }

    async def _abort_all(self) -> None:
        await self._request("POST", "/abort_request", json={"abort_all": True})

    async def _pause(self) -> None:
        # This ends the requests whose caller has gone. It looks for the others only once a second.
        await self.post("/pause_generation", mode="abort")
        # Waits for the last pass to end. A flush as part of an update would not, and would kill the server.
        await self._request("POST", "/flush_cache", params={"timeout": self._settings.timeout_seconds})

    async def _resume(self) -> None:
        await self.post("/continue_generation")

    async def _sleep(self, tags: list[str]) -> None:
        await self.post("/release_memory_occupation", tags=tags)

    async def _wake(self, tag: str) -> None:
        await self.post("/resume_memory_occupation", tags=[tag])

    async def _finish_receiving(self) -> None:
        await self._post_if_there("/end_weight_update")

    async def _on_ranks(self, method: str, argument: Any) -> Any:
        """Calls a method of `Rank` in worker.py."""
        return await self.post("/get_weights_by_name", name=json.dumps([method, argument]))

    async def _post_if_there(self, route: str) -> None:
        """For the routes that 0.5.21 has added, and requires."""
        await self._request("POST", route, json={}, optional=True)


def _as_int16(int32: bytes) -> bytes:
    import numpy as np  # `reprise plan` would wait for it

    return np.frombuffer(int32, np.int32).astype(np.int16).tobytes()
