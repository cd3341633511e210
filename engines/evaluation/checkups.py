"""Held-out evaluation during training. The loop waits for it, so all its answers come from one weight version."""

from dataclasses import replace
from pathlib import Path
from statistics import fmean

from reprise.artifacts.data.prompts import read_prompts
from reprise.artifacts.errors import EngineError
from reprise.artifacts.events import EventLog
from reprise.artifacts.jobs import Checkup, TrainJob
from reprise.artifacts.rollouts import EVALUATED, Sample, SampleFiles, scored, to_table
from reprise.engines.evaluation.answering import ask_all
from reprise.engines.generators.base import Sampling
from reprise.engines.generators.seats import Seat
from reprise.engines.rl.sampler import Sampler


async def check_up(job: TrainJob, checkup: Checkup, version: int, sampler: Sampler, events: EventLog) -> None:
    files, greedy = SampleFiles(job.output), Sampling(checkup.max_new_tokens, 0, sampler.sampling.stop_ids)
    sampler = replace(sampler, sampling=greedy, samples_per_prompt=1)
    for name, prompts in checkup.sets.items():
        if files.path(f"{EVALUATED}/{name}", version).exists():  # from before a restart
            continue
        samples = await _answers(sampler, prompts, job.pool.timeout_seconds, events, f"{name}: version {version}")
        if others := {each for sample in samples for each in sample.versions} - {version}:
            raise EngineError(f"The evaluation of version {version} got tokens of version {min(others)}.")
        graded = scored(samples)
        scores = {"cut_off": fmean(sample.cut_off for sample in samples), "failed": len(samples) - len(graded)}
        if graded:
            scores["accuracy"] = fmean(sample.right for sample in graded)
            events.progress(f"{name}: {scores['accuracy']:.1%} right after step {version}")
        events.metrics(version, {f"eval/{name}/{key}": value for key, value in scores.items()})
        files.write(f"{EVALUATED}/{name}", version, to_table(samples))


async def _answers(sampler: Sampler, file: Path, seconds: int, events: EventLog, who: str) -> list[Sample]:
    prompts = read_prompts(file)

    async def ask(seat: Seat, number: int) -> Sample:
        (sample,) = await sampler.group(seat, number, prompts[number], seed="greedy")
        return sample

    return await ask_all(sampler, range(len(prompts)), ask, seconds, events, who)
