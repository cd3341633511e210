"""Which prompts a step gets, and how prompts become scored samples."""

import asyncio
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from reprise.artifacts.data.prompts import Prompt
from reprise.artifacts.data.tokenizer import Tokenizer
from reprise.artifacts.rollouts import Sample
from reprise.engines.generators.base import Generator, Sampling
from reprise.engines.rewards import RewardFunction, grade

# Bounds the open connections, and how long a request waits in the generator's queue.
_REQUESTS_IN_FLIGHT = 256


def rows_of_step(step: int, per_step: int, rows: int, seed: int) -> list[int]:
    """Each epoch is a new shuffle of all rows. The step alone fixes the position, so a resume needs no more."""
    positions = range((step - 1) * per_step, step * per_step)
    return [_shuffled(rows, seed, position // rows)[position % rows] for position in positions]


@lru_cache(maxsize=2)
def _shuffled(rows: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"order {seed} {epoch}").sample(range(rows), rows)


@dataclass
class Sampler:
    generator: Generator
    tokenizer: Tokenizer
    reward: RewardFunction
    sampling: Sampling
    samples_per_prompt: int

    def __post_init__(self) -> None:
        self._room = asyncio.Semaphore(max(1, _REQUESTS_IN_FLIGHT // self.samples_per_prompt))

    async def sample(self, prompts: Sequence[Prompt], seed: str) -> list[Sample]:
        """A group of samples for each prompt, in the prompts' order."""
        groups = await asyncio.gather(*(self._group(group, prompt, seed) for group, prompt in enumerate(prompts)))
        return [sample for group in groups for sample in group]

    async def _group(self, group: int, prompt: Prompt, seed: str) -> list[Sample]:
        source = random.Random(f"sampling {seed} {group}")
        seeds = [source.getrandbits(62) for _ in range(self.samples_per_prompt)]
        async with self._room:
            completions = await self.generator.generate(prompt.token_ids, self.sampling, seeds)
        samples = []
        for completion in completions:
            response = self.tokenizer.decode(completion.token_ids[: None if completion.cut_off else -1])
            samples.append(
                Sample(
                    group=group,
                    row=prompt.row,
                    prompt=prompt.text,
                    response=response,
                    answer=prompt.answer,
                    reward=grade(self.reward, prompt.text, response, prompt.answer),
                    cut_off=completion.cut_off,
                    prompt_ids=prompt.token_ids,
                    response_ids=completion.token_ids,
                    logprobs=completion.logprobs,
                    versions=completion.versions,
                )
            )
        return samples
