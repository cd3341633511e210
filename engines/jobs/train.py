"""The train job: starts the trainer and the generators, builds the loop, and runs it.

If a rank dies, or a node that holds the step's rollouts, all processes are started again from the newest checkpoint.
The loops are in orchestrator/.
"""

import asyncio
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import NamedTuple

from reprise.artifacts.data.tokens.prompts import read_prompts
from reprise.artifacts.errors import EngineError
from reprise.artifacts.files.documents import DamagedError
from reprise.artifacts.formats import success_rates
from reprise.artifacts.formats.checkpoints import Checkpoint, Checkpoints, DataPosition, History, newest_checkpoint
from reprise.artifacts.formats.jobs import Attempt, Scale, TrainJob
from reprise.artifacts.formats.outputs import Trained
from reprise.artifacts.formats.rollouts import SampleFiles
from reprise.artifacts.formats.success_rates import SuccessRates
from reprise.engines.accelerators import find_accelerator
from reprise.engines.inference.backends import GENERATORS
from reprise.engines.inference.replica_manager import Replacements, ReplicaManager
from reprise.engines.inference.router import Replica
from reprise.engines.jobs.dry_run_process import run_trial
from reprise.engines.jobs.entry import run_job
from reprise.engines.jobs.roles import Roles
from reprise.engines.jobs.sample_writer import SampleWriter
from reprise.engines.models.probes import probe_tokens
from reprise.engines.orchestrator.alerts import CollapseError
from reprise.engines.orchestrator.batches import with_reference
from reprise.engines.orchestrator.checkpoints import CheckpointManager
from reprise.engines.orchestrator.metrics import ThroughputMeter
from reprise.engines.orchestrator.ranks import RefReceiver
from reprise.engines.orchestrator.rl_loop import RlLoop
from reprise.engines.orchestrator.sft_loop import SftLoop
from reprise.engines.orchestrator.stopping import Stopping
from reprise.engines.orchestrator.weight_sync import WeightSync
from reprise.engines.rl.schedules import horizon_warning
from reprise.engines.rollout.buffer import Buffer
from reprise.engines.rollout.dispatcher import Dispatcher
from reprise.engines.rollout.groups import Group
from reprise.engines.rollout.producer import Producer
from reprise.engines.rollout.prompt_order import PromptOrder
from reprise.engines.rollout.reward_signal import NoSignalError
from reprise.engines.rollout.selection import PromptSelector, problem_keys
from reprise.engines.system.concurrency import Background
from reprise.engines.system.stored import LostValueError
from reprise.engines.trainers.backends import TRAINERS
from reprise.engines.trainers.base import Trainer

_POLL_SECONDS = 0.5


class Components(NamedTuple):
    """The classes that the job builds. Another entry point may give subclasses of them."""

    producer: type[Producer] = Producer
    rl_loop: type[RlLoop] = RlLoop
    sft_loop: type[SftLoop] = SftLoop


async def train(job: TrainJob, attempt: Attempt, components: Components) -> Trained:
    if not job.pool.is_local:  # the flow had no engine environment to try the user's code in
        run_trial(Path(sys.executable), job, ["algorithm", "rollout"], attempt.folder / "trial.log", {})
    checkpoint, limit = Checkpoint.open(job.resume_from) if job.resume_from else None, job.recovery.trainer_restarts
    resumed_precision = checkpoint.state.precision if checkpoint else None
    precision = job.precision or resumed_precision or find_accelerator(job.pool.accelerator).fastest_precision()
    replacements = Replacements(
        job.recovery.generator_seconds(job.pool.timeout_seconds), job.recovery.generator_restarts
    )
    for restarts in count():
        generator = "" if job.algorithm.is_supervised else f" and {GENERATORS[job.rollout.backend].server.title}"
        attempt.events.progress(f"starting {TRAINERS[job.train.backend].title}{generator}, in {precision}")
        with Roles.placed(job, precision, attempt.folder) as roles:
            checkpoints = CheckpointManager(
                roles.trainer, Checkpoints(job.output), job.model.folder, job.lineage, precision, job.train
            )
            try:
                stopping = await _Start(job, attempt, components, roles, checkpoints, checkpoint, replacements).run()
                break
            except CollapseError as error:
                good = await checkpoints.fall_back(error.good_step)
                raise error.with_checkpoint(good, job.algorithm.is_supervised) from None
            except NoSignalError as error:
                if not (job.may_keep_the_start and error.all_are_right):
                    raise
                return Trained(checkpoint="", step=0, precision=precision, ending="every response is right already")
            except EngineError as error:
                if not (deaths := await roles.deaths()) and not isinstance(error, LostValueError):
                    raise
                problem = f"The process of {' and '.join(deaths)} died" if deaths else "A node with rollouts was lost"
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


@dataclass
class _Start:
    """One start of the job's processes, until training ends or a rank dies."""

    job: TrainJob
    attempt: Attempt
    components: Components
    roles: Roles
    checkpoints: CheckpointManager
    resume_from: Checkpoint | None
    replacements: Replacements

    async def run(self) -> Stopping:
        background = Background()
        async with self.checkpoints.rescuing():
            if self.job.algorithm.is_supervised:
                return await background.run(self._run_sft(background))
            with SampleWriter.running(self.job.output, self.job.pool.timeout_seconds) as writer:
                return await background.run(self._run_rl(background, writer))

    async def _run_sft(self, background: Background) -> Stopping:
        job = self.job
        step, history = await self._start_ranks()
        self.attempt.events.progress("the trainer is ready")
        stopping = Stopping(job.train, job.validation, step, history, job.may_keep_the_start)
        loop = self.components.sft_loop(job, self.attempt, self.roles.trainer, self.checkpoints, stopping, background)
        await loop.run()
        return stopping

    async def _run_rl(self, background: Background, writer: SampleWriter) -> Stopping:
        job, rollout, roles, events = self.job, self.job.rollout, self.roles, self.attempt.events
        prompts = read_prompts(job.prompts)
        folder, probe_ids = job.output / "sync" if rollout.sync == "disk" else None, probe_tokens([prompts.longest()])
        sync = WeightSync(roles.trainer, roles.lanes, folder, probe_ids, roles.precision, events.progress)

        # The generators start beside the ranks, and get their first weights once `sync` is open.
        replicas = ReplicaManager(roles.launch, sync, rollout, self.replacements, background, events)
        replicas.scale(self._wanted_replicas())
        background.start(self._follow_scale(replicas))
        order = PromptOrder(len(prompts), job.seed, job.parts)
        selecting = background.start(asyncio.to_thread(self._selector, order)) if rollout.select_prompts else None
        step, history = await self._start_ranks()
        position = self._resume_rollouts()
        await sync.open(version=step)
        if roles.old_policy:
            old_policy = Replica("The old policy", roles.old_policy.size, RefReceiver(roles.old_policy))
            background.start(old_policy.raise_on_failure())
            await sync.admit(old_policy)
        await replicas.wait_for_all()

        dispatcher = Dispatcher(replicas.router, job, events)
        steps = range(step + 1, job.train.last_step + 1)
        buffer = Buffer[Group](position, steps, rollout.prompts, rollout.staleness_under(job.train))
        score = partial(with_reference, roles.reference) if roles.reference else None
        selector = await selecting if selecting else None
        producer = self.components.producer(job, order, dispatcher, score, buffer, history.has_signal, selector)
        background.start(self._follow_stop(producer))
        meter = ThroughputMeter(job, replicas, await roles.trainer.call(Trainer.peak_rate))
        stopping = Stopping(job.train, job.validation, step, history, job.may_keep_the_start)
        events.progress("the engines are ready")
        loop = self.components.rl_loop(
            job,
            self.attempt,
            roles.trainer,
            self.checkpoints,
            stopping,
            background,
            dispatcher=dispatcher,
            producer=producer,
            sync=sync,
            meter=meter,
            write_samples=writer.write,
            old_policy=roles.old_policy,
            baseline=job.baselines.get(roles.precision),
        )
        with dispatcher.logging_usage():
            await loop.run()
        if selector:  # checkpoints may be removed before the next run
            selector.rates.write(job.output / success_rates.FILE)
        return stopping

    async def _start_ranks(self) -> tuple[int, History]:
        """Starts them, and loads the checkpoint if there is one. Gives the steps that are done, and their history."""
        checkpoint, events = self.resume_from, self.attempt.events
        await self.roles.start_ranks()
        events.started(checkpoint.state.step if checkpoint else 0)
        if not checkpoint:
            return 0, History(has_signal=False)
        progress = await self.checkpoints.resume(checkpoint)
        if warning := horizon_warning(progress.horizon, self.job.train):
            events.warning(warning)
        return checkpoint.state.step, await asyncio.to_thread(self.checkpoints.resumed_history, checkpoint)

    def _resume_rollouts(self) -> DataPosition:
        job, checkpoint, files = self.job, self.resume_from, SampleFiles(self.job.output)
        if not checkpoint:
            files.go_on_from(0, job.output)
            return DataPosition()
        state = checkpoint.state
        files.go_on_from(state.step, checkpoint.folder.parents[1])
        return state.position or DataPosition(drawn=state.step * job.rollout.prompts)

    def _selector(self, order: PromptOrder) -> PromptSelector:
        job, checkpoint = self.job, self.resume_from
        keys = problem_keys(read_prompts(job.prompts))
        if checkpoint:
            rates = SuccessRates.read(checkpoint.folder / success_rates.FILE, keys)
        elif earlier := job.earlier_rates:
            rates = SuccessRates.read(earlier.file, keys).for_next_run(starts_over=earlier.starts_over)
            self.attempt.events.progress(f"run {earlier.run} gives the success rates of {rates.describe()}")
        else:
            rates = SuccessRates.unknown(keys)
        begun = checkpoint.state.position.choices if checkpoint and checkpoint.state.position else {}
        return PromptSelector(order, job.seed, keys, rates, begun)

    def _wanted_replicas(self) -> int:
        """What `reprise scale` has asked for, or else the recipe."""
        with suppress(FileNotFoundError, DamagedError):
            return Scale.read(self.attempt.scale).replicas
        return self.job.rollout.replicas

    async def _follow_scale(self, replicas: ReplicaManager) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            replicas.scale(self._wanted_replicas())

    async def _follow_stop(self, producer: Producer) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            if self.attempt.is_told_to_stop():
                return producer.stop()


if __name__ == "__main__":
    run_job(TrainJob, partial(train, components=Components()))
