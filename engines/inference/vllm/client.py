"""The client of our server around vLLM's engine (routes.py)."""

import base64
import zlib
from array import array
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from reprise.engines.inference.client import Reply, Request, ServerClient
from reprise.engines.sync.plan import Link, encode_links


class VllmGenerator(ServerClient):
    title = "vLLM"
    _version = 0

    async def ping(self) -> None:
        await self.post("/ping")

    async def part_checksums(self, parts: Sequence[str]) -> list[int]:
        by_rank = await self.post("/ranks", method="part_checksums", arguments={"parts": list(parts)})
        return [sum(each) for each in zip(*by_rank, strict=True)]

    async def join_sync(self, links: Sequence[Link]) -> None:
        await self._on_ranks("join_trainer", links=encode_links(links))

    async def receive(self, version: int, folder: Path | None) -> None:
        self._receiving, self._version = True, version
        await self._on_ranks("receive_weights", folder=folder and str(folder))

    async def load(self, model: Path, version: int) -> None:
        if was_running := self._running.is_set():
            await self.begin_update()
        self._receiving, self._version = True, version
        await self._on_ranks("read_folder", folder=str(model))
        if was_running:
            await self.end_update()

    def _needs_prefill(self) -> bool:
        return False  # requests share the blocks of a prompt even within one pass

    async def _ask(self, request: Request, seconds: int | None) -> Reply:
        body = {
            **asdict(request.sampling),
            "token_ids": self._folded(request),
            "images": request.images,
            "scores_prompt": request.scores_prompt,
            # vLLM starts a request's noise from its seed. The rest of a response must not get that of its start again.
            "seed": zlib.crc32(f"{request.seed} {len(request.token_ids)}".encode()),
        }
        reply = (await self._request("POST", "/generate", json=body, timeout=seconds)).json()
        return Reply(
            ending=reply["ending"],
            token_ids=array("i", reply["token_ids"]),
            logprobs=array("f", reply["logprobs"]),
            version=self._version,
            prompt_tokens=reply["prompt_tokens"],
            cached_tokens=reply["cached_tokens"],
            experts=base64.b64decode(reply["experts"]),
        )

    async def _abort_all(self) -> None:
        await self.post("/abort")

    async def _pause(self) -> None:
        await self.post("/pause")

    async def _resume(self) -> None:
        await self.post("/resume")

    async def _sleep(self, tags: list[str]) -> None:
        await self.post("/sleep")  # it frees both

    async def _wake(self, tag: str) -> None:
        await self.post("/wake", tag=tag)

    async def _finish_receiving(self) -> None:
        await self._on_ranks("finish_receiving")

    async def _on_ranks(self, method: str, **arguments: Any) -> None:
        await self.post("/ranks", method=method, arguments=arguments)
