"""Evaluation during training: the validation set, and the starting model's baseline during the first step."""

from collections.abc import Callable, Coroutine
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from reprise.artifacts.data.tokens.prompts import read_prompts
from reprise.artifacts.errors import EngineError
from reprise.artifacts.formats.events import EventLog
from reprise.artifacts.formats.jobs import Checkup, EvaluateJob, TrainJob
from reprise.artifacts.formats.problems import sample_metric, sample_score
from reprise.artifacts.formats.rollouts import EVALUATED, Sample, SampleFiles, scored, to_table
from reprise.engines.evaluation.evaluator import Evaluator, ask_all
from reprise.engines.inference.base import Sampling
from reprise.engines.inference.router import RoutedSession
from reprise.engines.rewards.grader import Failures
from reprise.engines.rollout.sampler import Sampler
from reprise.engines.system.concurrency import Background, first_of


# JOINED: Held-out evaluation during training. The loop waits for it, so all its answers come from one weight version.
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

    async def ask(seat: RoutedSession, number: int) -> Sample:
        (sample,) = await sampler.group(seat, number, prompts[number], seed="greedy")
        return sample

    samples = await ask_all(sampler, range(len(prompts)), ask, job.pool.timeout_seconds, events, who)
    if others := {each for sample in samples for each in sample.versions} - {version}:
        raise EngineError(f"The evaluation of version {version} got tokens of version {min(others)}.")
    return samples


# JOINED: Scores the starting model during the first step of training, when the generators have its weights and time to spare.
# JOINED: It only saves the evaluate stage some work, so nothing that goes wrong here ends the training.
async def score_starting_model(
    job: EvaluateJob, sampler: Sampler, events: EventLog, stopped: Callable[[], Coroutine[Any, Any, None]]
) -> None:
    """The weights must not change before this returns."""

    async def has_them_already(_: Path) -> None:
        return None

    async def unless_interrupted() -> None:
        answering = background.start(Evaluator(job, own, has_them_already, events).examine_starting_model())
        # A replacement gets the trainer's newest weights, and only once this is over.
        lost = [replica.failure for replica in sampler.router.open]
        await first_of(answering, background.start(stopped()), *lost)
        if not answering.done():
            events.progress("the starting model's answers are left to the evaluate stage")

    background, own = Background(), replace(sampler, failures=Failures(job.reward.max_failure_share, events))
    try:
        if sampler.router.open:
            await background.run(unless_interrupted())
    except Exception as error:
        events.warning(f"The starting model could not be scored, and the evaluate stage will try again. {error}")
