"""Evaluation during RL: the held-out sets (`eval.every`), the validation sets, and the starting model's baseline.

The loop waits for each, so all responses of one evaluation come from one weight version.
"""

from collections.abc import Callable, Coroutine
from pathlib import Path
from statistics import fmean
from typing import Any

from reprise.artifacts.data.tokens.prompts import read_prompts
from reprise.artifacts.errors import EngineError
from reprise.artifacts.formats.events import EventLog
from reprise.artifacts.formats.jobs import EvaluateJob, PeriodicEval, TrainJob
from reprise.artifacts.formats.problems import metric_of, scored_response
from reprise.artifacts.formats.rollouts import EVALUATED, Sample, SampleFiles, from_table, scored, to_table
from reprise.engines.evaluation.evaluator import Evaluator, generate_all
from reprise.engines.inference.base import Sampling
from reprise.engines.inference.router import RoutedSession
from reprise.engines.rollout.dispatcher import Dispatcher
from reprise.engines.rollout.worker import GroupRequest
from reprise.engines.system.concurrency import Background, first_of


async def evaluate_held_out(
    job: TrainJob, periodic: PeriodicEval, version: int, dispatcher: Dispatcher, events: EventLog
) -> None:
    files = SampleFiles(job.output)
    for name, prompts in periodic.sets.items():
        if files.path(f"{EVALUATED}/{name}", version).exists():  # from before a restart
            continue
        samples = await _greedy_samples(job, dispatcher, prompts, periodic.max_new_tokens, version, events, name)
        responses = [scored_response(vars(sample)) for sample in samples]
        scores = {"cut_off": fmean(each.cut_off for each in samples), "failed": len(samples) - len(scored(samples))}
        if known := [each.score for each in responses if each.score is not None]:
            # Early responses may all score 0 or 1 by chance, so `score` is the curve that has no gaps.
            scores["score"] = scores[metric := metric_of([responses])] = fmean(known)
            events.progress(f"{name}: {metric} {scores[metric]:.1%} after step {version}")
        events.metrics(version, {f"eval/{name}/{key}": value for key, value in scores.items()})
        files.write(f"{EVALUATED}/{name}", version, to_table(samples))


async def validation_score(job: TrainJob, version: int, dispatcher: Dispatcher, events: EventLog) -> float:
    """The mean over the rows of all validation sets, with greedy responses. One without a reward counts as 0."""
    assert job.validation
    samples: list[Sample] = []
    for name, prompts in job.validation.sets.items():
        own = await _greedy_samples(job, dispatcher, prompts, job.rollout.max_new_tokens, version, events, name)
        SampleFiles(job.output).write(f"{EVALUATED}/validation/{name}", version, to_table(own))
        samples += own
    score = fmean(scored_response(vars(sample)).score or 0 for sample in samples)
    events.metrics(version, {"validation/score": score, "validation/cut_off": fmean(each.cut_off for each in samples)})
    return score


async def _greedy_samples(
    job: TrainJob, dispatcher: Dispatcher, file: Path, new_tokens: int, version: int, events: EventLog, name: str
) -> list[Sample]:
    prompts, who = read_prompts(file), f"{name}: version {version}"
    greedy = Sampling(new_tokens, 0, job.model.stop_ids)

    async def ask(session: RoutedSession, number: int) -> Sample:
        (sample,) = from_table(
            await dispatcher.samples(session, GroupRequest(file, number, number, "greedy", greedy, 1))
        )
        return sample

    samples = await generate_all(dispatcher.router, 1, range(len(prompts)), ask, job.pool.timeout_seconds, events, who)
    if others := {each for sample in samples for each in sample.versions} - {version}:
        raise EngineError(f"The evaluation of version {version} got tokens of version {min(others)}.")
    return samples


async def score_starting_model(
    job: EvaluateJob, dispatcher: Dispatcher, events: EventLog, stopped: Callable[[], Coroutine[Any, Any, None]]
) -> None:
    """Runs during the first step, when the generators still have the starting weights, and time to spare.

    It only saves the evaluate stage some work, so nothing that goes wrong here ends the training.
    The weights must not change before this returns.
    """

    async def unless_interrupted() -> None:
        scoring = background.start(Evaluator(job, own, events).run_starting_model())
        # A replacement gets the trainer's newest weights, and only once this is over.
        lost = [replica.failure for replica in dispatcher.router.open]
        await first_of(scoring, background.start(stopped()), *lost)
        if not scoring.done():
            events.progress("the starting model's responses are left to the evaluate stage")

    background, own = Background(), dispatcher.with_own_failures()
    try:
        if dispatcher.router.open:
            await background.run(unless_interrupted())
    except Exception as error:
        events.warning(f"The starting model could not be scored, and the evaluate stage will try again. {error}")
