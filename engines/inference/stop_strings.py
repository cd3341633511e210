"""Stop strings (`rollout.stop`). The servers have no tokenizer, so a response is asked for in pieces and read here."""

from array import array
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace

from reprise.artifacts.data.tokens.tokenizer import Tokenizer
from reprise.engines.inference.base import Complete, Completion, Sampling

# Each later piece adds half the length so far, which bounds both the requests and the tokens that are thrown away.
_SHORTEST_PIECE = 16


@dataclass(frozen=True)
class StopStrings:
    strings: Sequence[str]
    tokenizer: Tokenizer

    async def complete(
        self, generate: Complete, prompt: Sequence[int], sampling: Sampling, seed: int, *images: str
    ) -> tuple[Completion, str]:
        """The tokens up to the one that completes a stop string, and the text before that string."""
        if not self.strings:
            whole = await generate(prompt, sampling, seed, *images)
            return whole, self.tokenizer.decode(_without_stop_token(whole))
        sampling = replace(sampling, stop_ids=(*sampling.stop_ids, *self._special_ids()))
        tokens, logprobs, versions = array("i"), array("f"), array("i")
        while True:
            size = min(sampling.max_new_tokens - len(tokens), max(_SHORTEST_PIECE, len(tokens) // 2))
            piece = await generate([*prompt, *tokens], replace(sampling, max_new_tokens=size), seed, *images)
            tokens.extend(piece.token_ids)
            logprobs.extend(piece.logprobs)
            versions.extend(piece.versions)
            so_far = Completion(tokens, logprobs, versions, piece.cut_off, piece.experts)
            if self._has_one(text := self.tokenizer.decode(_without_stop_token(so_far))):
                return self._up_to_the_first(so_far, len(prompt))
            if not piece.cut_off or len(piece.token_ids) < size or len(tokens) >= sampling.max_new_tokens:
                return so_far, text

    def _special_ids(self) -> list[int]:
        """Decoding drops special tokens, so the server must look for those."""
        special = [each for each in self.strings if each in self.tokenizer.markers]
        return [token for ids in self.tokenizer.encode(special) for token in ids]

    def _has_one(self, text: str) -> bool:
        return any(each in text for each in self.strings)

    def _up_to_the_first(self, whole: Completion, prompt_tokens: int) -> tuple[Completion, str]:
        tokens, decode = whole.token_ids, self.tokenizer.decode
        kept = bisect_left(range(len(tokens)), True, key=lambda count: self._has_one(decode(tokens[:count])))
        text, experts = decode(tokens[:kept]), whole.experts
        if experts:  # they are of every token but the last
            experts = experts[: len(experts) // (prompt_tokens + len(tokens) - 1) * (prompt_tokens + kept - 1)]
        completion = Completion(tokens[:kept], whole.logprobs[:kept], whole.versions[:kept], False, experts)
        return completion, text[: min(text.index(each) for each in self.strings if each in text)]


def _without_stop_token(completion: Completion) -> Sequence[int]:
    return completion.token_ids[: None if completion.cut_off else -1]
