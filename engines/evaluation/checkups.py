"""Held-out evaluation during training. The loop waits for it, so all its answers come from one weight version."""

from statistics import fmean

from reprise.artifacts.data.prompts import read_prompts
from reprise.artifacts.errors import EngineError
from reprise.artifacts.events import EventLog
from reprise.artifacts.jobs import Checkup, TrainJob
from reprise.artifacts.rollouts import EVALUATED, SampleFiles, count_failed
from reprise.engines.evaluation.answering import accuracy, answer_all, greedy
from reprise.engines.rl.sampler import Sampler


async def check_up(job: TrainJob, checkup: Checkup, version: int, sampler: Sampler, events: EventLog) -> None:
    files, sampler = SampleFiles(job.output), greedy(sampler, checkup.max_new_tokens)
    for name, prompts in checkup.sets.items():
        if files.path(f"{EVALUATED}/{name}", version).exists():  # from before a restart
            continue
        samples = await answer_all(
            sampler, read_prompts(prompts), job.pool.timeout_seconds, events, f"{name}: version {version}"
        )
        if others := {each for sample in samples for each in sample.versions} - {version}:
            raise EngineError(f"The evaluation of version {version} got tokens of version {min(others)}.")
        scores = {
            "accuracy": accuracy(samples),
            "cut_off": fmean(sample.cut_off for sample in samples),
            "failed": count_failed(samples),
        }
        events.metrics(version, {f"eval/{name}/{key}": value for key, value in scores.items()})
        events.progress(f"{name}: {scores['accuracy']:.1%} right after step {version}")
        files.write(f"{EVALUATED}/{name}", version, samples)
