"""The train job: starts all roles side by side, runs the loop, and starts again from a checkpoint if a rank dies."""

import asyncio
import sys
from contextlib import suppress
from itertools import count
from pathlib import Path

from reprise.artifacts.data.tokens.prompts import read_prompts
from reprise.artifacts.data.tokens.tokenizer import Tokenizer
from reprise.artifacts.errors import EngineError
from reprise.artifacts.files.documents import DamagedError
from reprise.artifacts.formats.checkpoints import Checkpoint, Checkpoints, DataPosition, History, newest_checkpoint
from reprise.artifacts.formats.jobs import Attempt, Scale, TrainJob
from reprise.artifacts.formats.outputs import Trained
from reprise.artifacts.formats.rollouts import SampleFiles
from reprise.artifacts.recipe.schema import Precision
from reprise.engines.accelerators import find_accelerator
from reprise.engines.inference.backends import GENERATORS
from reprise.engines.inference.base import Sampling
from reprise.engines.inference.replica_manager import Replacements, ReplicaManager
from reprise.engines.inference.router import Replica
from reprise.engines.jobs.dry_run_process import run_trial
from reprise.engines.jobs.entry import run_job
from reprise.engines.jobs.roles import Roles
from reprise.engines.models.probes import probe_tokens
from reprise.engines.orchestrator.alerts import AlertMonitor, CollapseError
from reprise.engines.orchestrator.checkpoints import CheckpointManager
from reprise.engines.orchestrator.metrics import ThroughputMeter
from reprise.engines.orchestrator.rl_loop import RlLoop
from reprise.engines.orchestrator.sft_loop import SftLoop
from reprise.engines.orchestrator.stopping import Stopping
from reprise.engines.orchestrator.weight_sync import WeightSync
from reprise.engines.rewards.grader import Failures, Grader
from reprise.engines.rl.schedules import horizon_warning
from reprise.engines.rollout.buffer import Buffer
from reprise.engines.rollout.producer import Producer
from reprise.engines.rollout.reward_signal import NoSignalError
from reprise.engines.rollout.sampler import Sampler
from reprise.engines.system.concurrency import Background
from reprise.engines.trainers.backends import TITLES
from reprise.engines.trainers.ref_receiver import RefReceiver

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
            checkpoint_manager = CheckpointManager(
                roles.trainer, Checkpoints(job.output), job.model.folder, job.lineage, precision, job.train
            )
            try:
                if job.algorithm.is_supervised:
                    stopping = await _fine_tune(job, attempt, roles, checkpoint_manager, checkpoint)
                else:
                    stopping = await _Start(job, attempt, precision, roles, checkpoint_manager, replacements).run(
                        checkpoint
                    )
                break
            except CollapseError as error:
                raise error.naming(
                    await checkpoint_manager.fall_back(error.good_step), job.algorithm.is_supervised
                ) from None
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


async def _resume(
    job: TrainJob, attempt: Attempt, checkpoint_manager: CheckpointManager, checkpoint: Checkpoint | None
) -> tuple[int, History]:
    """Gives the steps that are done."""
    attempt.events.started(checkpoint.state.step if checkpoint else 0)
    if not checkpoint:
        return 0, History(has_signal=False)
    progress = await checkpoint_manager.resume(checkpoint)
    if warning := horizon_warning(progress.horizon, job.train):
        attempt.events.warning(warning)
    return checkpoint.state.step, await asyncio.to_thread(checkpoint_manager.resumed_history, checkpoint)


async def _fine_tune(
    job: TrainJob, attempt: Attempt, roles: Roles, checkpoint_manager: CheckpointManager, checkpoint: Checkpoint | None
) -> Stopping:
    async with checkpoint_manager.rescuing():
        await roles.start_ranks()
        done, history = await _resume(job, attempt, checkpoint_manager, checkpoint)
        attempt.events.progress("the trainer is ready")
        stopping, background = Stopping(job.train, job.validation, done, history, job.may_keep_the_start), Background()
        watch = AlertMonitor(job.alarms, attempt.events, background, history.health)
        await background.run(SftLoop(job, attempt, roles.trainer, checkpoint_manager, stopping, watch).run(checkpoint))
    return stopping


class _Start:
    """The life of one set of processes, in RL."""

    def __init__(
        self,
        job: TrainJob,
        attempt: Attempt,
        precision: Precision,
        roles: Roles,
        checkpoint_manager: CheckpointManager,
        replacements: Replacements,
    ) -> None:
        self._job = job
        self._attempt = attempt
        self._roles = roles
        self._prompts = read_prompts(job.prompts)
        self._baseline = job.baselines.get(precision)
        self._background = Background()
        self._checkpoint_manager = checkpoint_manager
        folder = job.output / "sync" if job.rollout.sync == "disk" else None
        self._sync = WeightSync(
            roles.trainer,
            job.placement.colocate,
            folder,
            probe_tokens([self._prompts.longest()]),
            precision,
            attempt.events.progress,
        )
        self._replica_manager = ReplicaManager(
            roles.launch, self._sync, job.rollout, replacements, self._background, attempt.events
        )

    async def run(self, checkpoint: Checkpoint | None) -> Stopping:
        async with (
            self._checkpoint_manager.rescuing(),
            Grader(self._job.reward, self._job.pool.timeout_seconds) as grader,
        ):
            return await self._background.run(self._run(checkpoint, grader))

    async def _run(self, checkpoint: Checkpoint | None, grader: Grader) -> Stopping:
        job, rollout, roles, events = self._job, self._job.rollout, self._roles, self._attempt.events
        self._replica_manager.scale(self._wanted_replicas())
        self._background.start(self._follow_scale())
        await roles.start_ranks()
        done, history = await _resume(job, self._attempt, self._checkpoint_manager, checkpoint)
        position = self._resume_rollouts(checkpoint)
        await self._sync.open(version=done)
        if roles.old_policy:
            replica = Replica("The old policy", roles.old_policy.size, RefReceiver(roles.old_policy))
            self._background.start(replica.watch())
            await self._sync.admit(replica)
        await self._replica_manager.wait_for_all()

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
        sampler = Sampler(self._replica_manager.router, tokenizer, grader, failures, rollout, sampling, rollout.samples)
        producer = Producer(
            job,
            self._prompts,
            sampler,
            roles.reference,
            Buffer(position, steps, rollout.prompts, rollout.max_staleness),
            history.has_signal,
        )
        meter = ThroughputMeter(job, self._replica_manager, await roles.trainer.call("peak_rate"))
        stopping = Stopping(job.train, job.validation, done, history, job.may_keep_the_start)
        loop = RlLoop(
            job,
            roles.trainer,
            roles.old_policy,
            sampler,
            producer,
            self._sync,
            self._checkpoint_manager,
            stopping,
            meter,
            events,
            self._baseline,
            self._background,
            AlertMonitor(job.alarms, events, self._background, history.health),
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
            self._replica_manager.scale(self._wanted_replicas())

    async def _follow_stop(self, producer: Producer) -> None:
        while True:
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
            if self._attempt.is_told_to_stop():
                return producer.stop()


if __name__ == "__main__":
    run_job(TrainJob, _train)
