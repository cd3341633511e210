"""The train job: starts the trainer's ranks and the generator side by side, and runs the loop."""

import asyncio

from reprise.artifacts.checkpoints import Checkpoint
from reprise.artifacts.data.prompts import read_prompts
from reprise.artifacts.data.tokenizer import Tokenizer
from reprise.artifacts.jobs import Attempt, TrainJob
from reprise.artifacts.outputs import Trained
from reprise.engines.accelerators import find_accelerator
from reprise.engines.generators.base import GeneratorSettings, Sampling
from reprise.engines.jobs.actors import RayRanks, running_generator
from reprise.engines.jobs.entry import run_job
from reprise.engines.rewards import find_reward
from reprise.engines.rl.loop import train
from reprise.engines.rl.methods import Method
from reprise.engines.rl.sampler import Sampler
from reprise.engines.trainers.base import TrainerSettings


async def _train(job: TrainJob, attempt: Attempt) -> Trained:
    rollout, ranks_needed = job.rollout, job.train.parallel.ranks
    resumed_precision = Checkpoint.open(job.resume_from).state.precision if job.resume_from else None
    precision = job.precision or resumed_precision or find_accelerator(job.pool.accelerator).fastest_precision()
    overlapping = rollout.max_staleness > 0
    trainer_settings = TrainerSettings(
        model=job.model.folder,
        accelerator=job.pool.accelerator,
        precision=precision,
        train=job.train,
        method=Method.of(job.algorithm, rollout),
        temperature=rollout.temperature,
        seed=job.seed,
        timeout_seconds=job.pool.timeout_seconds,
    )
    generator_settings = GeneratorSettings(
        model=job.model.folder,
        accelerator=job.pool.accelerator,
        precision=precision,
        context_tokens=job.longest_prompt + rollout.max_new_tokens,
        cache_tokens=rollout.cache_tokens,
        busy_processes=ranks_needed + 1 if overlapping else 1,
        timeout_seconds=job.pool.timeout_seconds,
        log=attempt.folder / "generator.log",
    )

    attempt.events.progress(f"starting Megatron-core and SGLang, in {precision}")
    ranks = RayRanks(trainer_settings, busy_processes=ranks_needed + overlapping)
    ranks_starting = asyncio.create_task(ranks.start())
    async with running_generator(generator_settings) as generator:
        await ranks_starting
        sampling = Sampling(rollout.max_new_tokens, rollout.temperature, job.model.stop_ids)
        sampler = Sampler(generator, Tokenizer(job.model.folder), find_reward(job.reward), sampling, rollout.samples)
        return await train(job, precision, read_prompts(job.prompts), ranks, sampler, attempt.events)


if __name__ == "__main__":
    run_job(TrainJob, lambda job, attempt: asyncio.run(_train(job, attempt)))
