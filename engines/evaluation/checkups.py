"""Held-out evaluation during training. The loop waits for it, so all its answers come from one weight version."""

from dataclasses import replace
from pathlib import Path
from statistics import fmean

from reprise.artifacts.data.prompts import read_prompts
from reprise.artifacts.errors import EngineError
from reprise.artifacts.events import EventLog
from reprise.artifacts.jobs import Checkup, TrainJob
from reprise.artifacts.problems import sample_metric, sample_score
from reprise.artifacts.rollouts import EVALUATED, Sample, SampleFiles, scored, to_table
from reprise.engines.evaluation.answering import ask_all
from reprise.engines.generators.base import Sampling
from reprise.engines.generators.seats import Seat
from reprise.engines.rl.sampler import Sampler


async def check_up(job: TrainJob, checkup: Checkup, version: int, sampler: Sampler, events: EventLog) -> None:
    files = SampleFiles(job.output)
    for name, prompts in checkup.sets.items():
        if files.path(f"{EVALUATED}/{name}", version).exists():  # from before a restart
            continue
        samples = await _answers(job, sampler, prompts, checkup.max_new_tokens, version, events, name)
        graded = scored(samples)
        scores = {"cut_off": fmean(sample.cut_off for sample in samples), "failed": len(samples) - len(graded)}
        if graded:
            scores[metric := sample_metric(graded)] = fmean(map(sample_score, graded))
            events.progress(f"{name}: {metric} {scores[metric]:.1%} after step {version}")
        events.metrics(version, {f"eval/{name}/{key}": value for key, value in scores.items()})
        files.write(f"{EVALUATED}/{name}", version, to_table(samples))


async def validation_score(job: TrainJob, version: int, sampler: Sampler, events: EventLog) -> float:
    """The mean over the rows of all validation sets, with greedy responses. One without a reward counts as wrong."""
    assert job.validation
    samples: list[Sample] = []
    for name, prompts in job.validation.sets.items():
        own = await _answers(job, sampler, prompts, job.rollout.max_new_tokens, version, events, name)
        SampleFiles(job.output).write(f"{EVALUATED}/validation/{name}", version, to_table(own))
        samples += own
    score = fmean(map(sample_score, samples))
    events.metrics(version, {"validation/score": score, "validation/cut_off": fmean(each.cut_off for each in samples)})
    return score


async def _answers(
    job: TrainJob, sampler: Sampler, file: Path, new_tokens: int, version: int, events: EventLog, name: str
) -> list[Sample]:
    prompts, who = read_prompts(file), f"{name}: version {version}"
    sampler = replace(sampler, sampling=Sampling(new_tokens, 0, sampler.sampling.stop_ids), samples_per_prompt=1)

    async def ask(seat: Seat, number: int) -> Sample:
        (sample,) = await sampler.group(seat, number, prompts[number], seed="greedy")
        return sample

    samples = await ask_all(sampler, range(len(prompts)), ask, job.pool.timeout_seconds, events, who)
    if others := {each for sample in samples for each in sample.versions} - {version}:
        raise EngineError(f"The evaluation of version {version} got tokens of version {min(others)}.")
    return samples
