"""Scores the export and the starting model on the same prompts."""

import shutil
from statistics import fmean

from reprise.artifacts.data.prompts import read_prompts
from reprise.artifacts.documents import read_table, write_table
from reprise.artifacts.events import EventLog
from reprise.artifacts.jobs import EvaluateJob, SetToScore
from reprise.artifacts.outputs import Scores, SetScore
from reprise.artifacts.rollouts import Sample, from_table, to_table
from reprise.engines.evaluation.statistics import paired_gain
from reprise.engines.rl.sampler import Sampler

_ROWS_PER_REPORT = 512


async def evaluate(job: EvaluateJob, sampler: Sampler, events: EventLog) -> Scores:
    """The generator starts with the export's weights."""

    async def answer(held_out: SetToScore, model: str) -> list[Sample]:
        prompts, samples = read_prompts(held_out.prompts), []
        for start in range(0, len(prompts), _ROWS_PER_REPORT):
            events.progress(f"{held_out.name}: the {model} has answered {start} of {len(prompts)} rows")
            samples += await sampler.sample(prompts[start : start + _ROWS_PER_REPORT], seed="greedy")
        return samples

    answers = [await answer(held_out, "trained model") for held_out in job.sets]
    if unscored := [held_out for held_out in job.sets if not held_out.baseline.exists()]:
        await sampler.generator.load(job.model.folder)
        for held_out in unscored:
            write_table(to_table(await answer(held_out, "starting model")), held_out.baseline)
    return Scores(sets=tuple(_compare(job, each, after) for each, after in zip(job.sets, answers, strict=True)))


def _compare(job: EvaluateJob, held_out: SetToScore, after: list[Sample]) -> SetScore:
    before = from_table(read_table(held_out.baseline))
    samples = f"{held_out.name}.parquet"
    write_table(to_table(after), job.output / samples)
    shutil.copyfile(held_out.baseline, job.output / f"{held_out.name}.baseline.parquet")
    gain = paired_gain([sample.reward for sample in before], [sample.reward for sample in after])
    return SetScore(
        name=held_out.name,
        rows=len(after),
        baseline=fmean(sample.reward for sample in before),
        accuracy=fmean(sample.reward for sample in after),
        low=gain.low,
        high=gain.high,
        baseline_cut_off=fmean(sample.cut_off for sample in before),
        cut_off=fmean(sample.cut_off for sample in after),
        samples=samples,
        conditions=held_out.conditions,
    )
