"""The evaluate job: serves the export with the generator, and scores it."""

import asyncio

from reprise.artifacts.data.tokenizer import Tokenizer
from reprise.artifacts.jobs import Attempt, EvaluateJob
from reprise.artifacts.outputs import Scores
from reprise.engines.evaluation.scoring import evaluate
from reprise.engines.generators.base import GeneratorSettings, Sampling
from reprise.engines.jobs.actors import running_generator
from reprise.engines.jobs.entry import run_job
from reprise.engines.rewards import find_reward
from reprise.engines.rl.sampler import Sampler


async def _evaluate(job: EvaluateJob, attempt: Attempt) -> Scores:
    settings = GeneratorSettings(
        model=job.export,
        accelerator=job.pool.accelerator,
        precision=job.precision,
        context_tokens=job.longest_prompt + job.max_new_tokens,
        cache_tokens=job.cache_tokens,
        busy_processes=1,
        timeout_seconds=job.pool.timeout_seconds,
        log=attempt.folder / "generator.log",
    )
    attempt.events.progress("starting SGLang")
    async with running_generator(settings) as generator:
        greedy = Sampling(job.max_new_tokens, temperature=0, stop_ids=job.model.stop_ids)
        sampler = Sampler(generator, Tokenizer(job.export), find_reward(job.reward), greedy, samples_per_prompt=1)
        return await evaluate(job, sampler, attempt.events)


if __name__ == "__main__":
    run_job(EvaluateJob, lambda job, attempt: asyncio.run(_evaluate(job, attempt)))
