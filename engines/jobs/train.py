"""The train job: starts all roles side by side, runs the loop, and starts again from a checkpoint if a rank dies."""

import asyncio
import sys
from contextlib import suppress
from itertools import count
from pathlib import Path

from reprise.artifacts.checkpoints import Checkpoint, Checkpoints, DataPosition, History, newest_checkpoint
from reprise.artifacts.data.prompts import read_prompts
from reprise.artifacts.data.tokenizer import Tokenizer
from reprise.artifacts.documents import DamagedError
from reprise.artifacts.errors import EngineError
from reprise.artifacts.jobs import Attempt, Scale, TrainJob
from reprise.artifacts.outputs import Trained
from reprise.artifacts.recipe.schema import Precision
from reprise.artifacts.rollouts import SampleFiles
from reprise.engines.accelerators import find_accelerator
from reprise.engines.concurrency import Background
from reprise.engines.generators.backends import GENERATORS
from reprise.engines.generators.base import Sampling
from reprise.engines.generators.fleet import Fleet, Replacements
from reprise.engines.generators.replica import Replica
from reprise.engines.jobs.entry import run_job
from reprise.engines.jobs.roles import Roles
from reprise.engines.models.probes import probe_tokens
from reprise.engines.rewards.failures import Failures
from reprise.engines.rewards.grader import Grader
from reprise.engines.rl.alarms import CollapseError, Watch
from reprise.engines.rl.buffer import Buffer
from reprise.engines.rl.loop import Loop
from reprise.engines.rl.metrics import Meter
from reprise.engines.rl.producer import Producer
from reprise.engines.rl.reward_signal import NoSignalError
from reprise.engines.rl.sampler import Sampler
from reprise.engines.rl.saving import Saver
from reprise.engines.rl.schedules import horizon_warning
from reprise.engines.rl.stopping import Stopping
from reprise.engines.rl.trial_process import run_trial
from reprise.engines.rl.weight_sync import WeightSync
from reprise.engines.sft.loop import SupervisedLoop
from reprise.engines.trainers.backends import TITLES
from reprise.engines.trainers.scorer_receiver import ScorerReceiver

_SECONDS_BETWEEN_LOOKS = 0.5


async def _train(job: TrainJob, attempt: Attempt) -> Trained:
    if job.pool.kind != "local":  # the flow could not, having no engine environment
        run_trial(Path(sys.executable), job, ["algorithm"], attempt.folder / "trial.log", {})
    checkpoint, limit = Checkpoint.open(job.resume_from) if job.resume_from else None, job.recovery.trainer_restarts
    resumed_precision = checkpoint.state.precision if checkpoint else None
    precision = job.precision or resumed_precision or find_accelerator(job.pool.accelerator).fastest_precision()
    replacements = Replacements(
        job.recovery.generator_seconds(job.pool.timeout_seconds), job.recovery.generator_restarts
    )
    for restarts in count():
        generator = "" if job.algorithm.is_supervised else f" and {GENERATORS[job.rollout.backend].server.title}"
        attempt.events.progress(f"starting {TITLES[job.train.backend]}{generator}, in {precision}")
        with Roles.placed(job, precision, attempt.folder) as roles:
            saver = Saver(roles.trainer, Checkpoints(job.output), job.model.folder, job.lineage, precision, job.train)
            try:
                if job.algorithm.is_supervised:
                    stopping = await _fine_tune(job, attempt, roles, saver, checkpoint)
                else:
                    stopping = await _Start(job, attempt, precision, roles, saver, replacements).run(checkpoint)
                break
            except CollapseError as error:
                raise error.naming(await saver.fall_back(error.good_step), job.algorithm.is_supervised) from None
            except NoSignalError as error:
                if not (job.may_keep_the_start and error.all_are_right):
                    raise
                return Trained(checkpoint="", step=0, precision=precision, ending="every response is right already")
            except EngineError as error:
                if not (deaths := await roles.deaths()):
                    raise
                problem = f"The process of {' and '.join(deaths)} died"
                if restarts == limit:
                    raise EngineError(
                        f"{problem}, and all {limit} restarts are used (`recovery.trainer_restarts`). {error}"
                    ) from None
        saved, _ = newest_checkpoint([job.output], job.lineage, job.train.last_step)
        checkpoint = max(filter(None, [saved, checkpoint]), key=lambda each: each.state.step, default=None)
        step = checkpoint.state.step if checkpoint else 0
        attempt.events.warning(f"{problem}. Training starts again from step {step} ({restarts + 1} of {limit} times).")
    step = stopping.kept_step
    kept = Checkpoints(job.output).folder(step).relative_to(job.output).as_posix() if step else ""
    return Trained(checkpoint=kept, step=step, precision=precision, last_step=stopping.step, ending=stopping.ending)


async def _resume(job: TrainJob, attempt: Attempt, saver: Saver, checkpoint: Checkpoint | None) -> tuple[int, History]:
    """Gives the steps that are done."""
    attempt.events.started(checkpoint.state.step if checkpoint else 0)
    if not checkpoint:
        return 0, History(has_signal=False)
    progress = await saver.resume(checkpoint)
    if warning := horizon_warning(progress.horizon, job.train):
        attempt.events.warning(warning)
    return checkpoint.state.step, await asyncio.to_thread(saver.resumed_history, checkpoint)


async def _fine_tune(
    job: TrainJob, attempt: Attempt, roles: Roles, saver: Saver, checkpoint: Checkpoint | None
) -> Stopping:
    async with saver.rescuing():
        await roles.start_ranks()
        done, history = await _resume(job, attempt, saver, checkpoint)
        attempt.events.progress("the trainer is ready")
        stopping, background = Stopping(job.train, job.validation, done, history, job.may_keep_the_start), Background()
        watch = Watch(job.alarms, attempt.events, background, history.health)
        await background.run(SupervisedLoop(job, attempt, roles.trainer, saver, stopping, watch).run(checkpoint))
    return stopping


class _Start:
    """The life of one set of processes, in RL."""

    def __init__(
        self,
        job: TrainJob,
        attempt: Attempt,
        precision: Precision,
        roles: Roles,
        saver: Saver,
        replacements: Replacements,
    ) -> None:
        self._job = job
        self._attempt = attempt
        self._roles = roles
        self._prompts = read_prompts(job.prompts)
        self._baseline = job.baselines.get(precision)
        self._background = Background()
        self._saver = saver
        folder = job.output / "sync" if job.rollout.sync == "disk" else None
        self._sync = WeightSync(
            roles.trainer,
            job.placement.colocate,
            folder,
            probe_tokens([self._prompts.longest()]),
            precision,
            attempt.events.progress,
        )
        self._fleet = Fleet(roles.launch, self._sync, job.rollout, replacements, self._background, attempt.events)

    async def run(self, checkpoint: Checkpoint | None) -> Stopping:
        async with self._saver.rescuing(), Grader(self._job.reward, self._job.pool.timeout_seconds) as grader:
            return await self._background.run(self._run(checkpoint, grader))

    async def _run(self, checkpoint: Checkpoint | None, grader: Grader) -> Stopping:
        job, rollout, roles, events = self._job, self._job.rollout, self._roles, self._attempt.events
        self._fleet.scale(self._wanted_replicas())
        self._background.start(self._follow_scale())
        await roles.start_ranks()
        done, history = await _resume(job, self._attempt, self._saver, checkpoint)
        position = self._resume_rollouts(checkpoint)
        await self._sync.open(version=done)
        if roles.old_policy:
            replica = Replica("The old policy", roles.old_policy.size, ScorerReceiver(roles.old_policy))
            self._background.start(replica.watch())
            await self._sync.welcome(replica)
        await self._fleet.wait_for_all()

        steps = range(done + 1, job.train.last_step + 1)
        sampling = Sampling(
            rollout.max_new_tokens,
            rollout.temperature,
            job.model.stop_ids,
            rollout.top_p,
            rollout.top_k,
            job.train.replay_experts,
        )
        failures = Failures(job.reward.max_failure_share, events)
        tokenizer = Tokenizer(job.model.folder, job.model.template_options)
        sampler = Sampler(self._fleet.seating, tokenizer, grader, failures, rollout, sampling, rollout.samples)
        producer = Producer(
            job,
            self._prompts,
            sampler,
            roles.reference,
            Buffer(position, steps, rollout.prompts, rollout.max_staleness),
            history.has_signal,
        )
        meter = Meter(job, self._fleet, await roles.trainer.call("peak_rate"))
        stopping = Stopping(job.train, job.validation, done, history, job.may_keep_the_start)
        loop = Loop(
            job,
            roles.trainer,
            roles.old_policy,
            sampler,
            producer,
            self._sync,
            self._saver,
            stopping,
            meter,
            events,
            self._baseline,
            self._background,
            Watch(job.alarms, events, self._background, history.health),
        )
        self._background.start(self._follow_stop(producer))
        events.progress("the engines are ready")
        await loop.run()
        return stopping

    def _resume_rollouts(self, checkpoint: Checkpoint | None) -> DataPosition:
        job, files = self._job, SampleFiles(self._job.output)
        if not checkpoint:
            files.go_on_from(0, job.output)
            return DataPosition()
        state = checkpoint.state
        files.go_on_from(state.step, checkpoint.folder.parents[1])
        return state.position or DataPosition(drawn=state.step * job.rollout.prompts)

    def _wanted_replicas(self) -> int:
        with suppress(FileNotFoundError, DamagedError):
            return Scale.read(self._attempt.scale).replicas
        return self._job.rollout.replicas

    async def _follow_scale(self) -> None:
        while True:
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
            self._fleet.scale(self._wanted_replicas())

    async def _follow_stop(self, producer: Producer) -> None:
        while True:
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
            if self._attempt.is_told_to_stop():
                return producer.stop()


if __name__ == "__main__":
    run_job(TrainJob, _train)
