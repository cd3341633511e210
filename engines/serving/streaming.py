"""Text as it is written. A generator returns whole completions, so they are asked for in short pieces."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

from reprise.artifacts.data.tokenizer import Tokenizer
from reprise.engines.generators.base import Complete, Completion, Sampling

# Each piece finds the one before in the engine's cache, but still costs a request.
_FIRST_PIECE, _LONGEST_PIECE = 4, 16


@dataclass
class TextStream:
    """Stands in for `generate`, and hands on all text but that of the last piece."""

    generate: Complete
    tokenizer: Tokenizer
    prompt_tokens: int
    stops: Sequence[str]
    on_text: Callable[[str], Awaitable[None]]
    sent: int = 0
    """Characters."""

    async def __call__(self, token_ids: Sequence[int], sampling: Sampling, seed: int) -> Completion:
        earlier, own = token_ids[self.prompt_tokens :], list[int]()
        while True:
            size = min(sampling.max_new_tokens - len(own), max(_FIRST_PIECE, len(earlier) + len(own)), _LONGEST_PIECE)
            piece = await self.generate([*token_ids, *own], replace(sampling, max_new_tokens=size), seed)
            own += piece.token_ids
            text = self.tokenizer.decode([*earlier, *own])
            if not piece.cut_off or any(stop in text for stop in self.stops):
                break
            if (certain := self._certain_length(text)) > self.sent:
                await self.on_text(text[self.sent : certain])
                self.sent = certain
            if len(piece.token_ids) < size or len(own) >= sampling.max_new_tokens:
                break
        return Completion(own, (), (), piece.cut_off)

    def _certain_length(self, text: str) -> int:
        """Without half a character, or what may become a stop string."""
        text = text.rstrip("\ufffd")
        begun = (size for stop in self.stops for size in range(1, len(stop)) if text.endswith(stop[:size]))
        return len(text) - max(begun, default=0)
