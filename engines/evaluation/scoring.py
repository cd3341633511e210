"""Scores the export and the starting model on the same prompts."""

import shutil
from collections.abc import Awaitable, Callable
from statistics import fmean

from reprise.artifacts.data.prompts import read_prompts
from reprise.artifacts.documents import read_table, write_table
from reprise.artifacts.events import EventLog
from reprise.artifacts.jobs import EvaluateJob, SetToScore
from reprise.artifacts.outputs import Scores, SetScore
from reprise.artifacts.rollouts import Sample, count_failed, from_table, is_right, to_table
from reprise.engines.evaluation.answering import accuracy, answer_all
from reprise.engines.evaluation.statistics import paired_gain
from reprise.engines.rl.sampler import Sampler


async def evaluate(
    job: EvaluateJob, sampler: Sampler, load_starting_model: Callable[[], Awaitable[None]], events: EventLog
) -> Scores:
    """The generators start with the export's weights."""

    async def answer(held_out: SetToScore, model: str) -> list[Sample]:
        prompts, who = read_prompts(held_out.prompts), f"{held_out.name}: the {model}"
        events.progress(f"{who} answers {len(prompts)} rows")
        samples = await answer_all(sampler, prompts, job.pool.timeout_seconds, events, who)
        sampler.failures.require_few(count_failed(samples), len(samples))
        return samples

    answers = [await answer(held_out, "trained model") for held_out in job.sets]
    if unscored := [held_out for held_out in job.sets if not _is_known(held_out)]:
        await load_starting_model()
        for held_out in unscored:
            write_table(to_table(await answer(held_out, "starting model")), held_out.baseline)
    return Scores(sets=tuple(_compare(job, each, after) for each, after in zip(job.sets, answers, strict=True)))


def _is_known(held_out: SetToScore) -> bool:
    """A reward that failed may work this time."""
    return held_out.baseline.exists() and not read_table(held_out.baseline)["reward"].null_count


def _compare(job: EvaluateJob, held_out: SetToScore, after: list[Sample]) -> SetScore:
    before = from_table(read_table(held_out.baseline))
    samples = f"{held_out.name}.parquet"
    write_table(to_table(after), job.output / samples)
    shutil.copyfile(held_out.baseline, job.output / f"{held_out.name}.baseline.parquet")
    gain = paired_gain([is_right(each.reward) for each in before], [is_right(each.reward) for each in after])
    return SetScore(
        name=held_out.name,
        rows=len(after),
        baseline=accuracy(before),
        accuracy=accuracy(after),
        low=gain.low,
        high=gain.high,
        baseline_cut_off=fmean(sample.cut_off for sample in before),
        cut_off=fmean(sample.cut_off for sample in after),
        baseline_failed=count_failed(before),
        failed=count_failed(after),
        samples=samples,
        conditions=held_out.conditions,
    )
