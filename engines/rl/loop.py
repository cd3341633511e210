"""The training loop. Synchronous training is this loop with `rollout.max_staleness: 0`."""

from reprise.artifacts.checkpoints import Checkpoint, Checkpoints
from reprise.artifacts.data.prompts import Prompt
from reprise.artifacts.documents import write_table
from reprise.artifacts.events import EventLog
from reprise.artifacts.jobs import TrainJob
from reprise.artifacts.outputs import Trained
from reprise.artifacts.recipe.schema import Precision
from reprise.artifacts.rollouts import Sample, to_table
from reprise.engines.models.probes import probe_tokens
from reprise.engines.rl.buffer import Buffer
from reprise.engines.rl.metrics import batch_metrics, timed
from reprise.engines.rl.sampler import Sampler, rows_of_step
from reprise.engines.rl.saving import Saver
from reprise.engines.rl.schedules import horizon_warning
from reprise.engines.rl.weight_sync import WeightSync
from reprise.engines.trainers.base import Ranks


async def train(
    job: TrainJob, precision: Precision, prompts: list[Prompt], ranks: Ranks, sampler: Sampler, events: EventLog
) -> Trained:
    checkpoints = Checkpoints(job.output)
    saver = Saver(ranks, checkpoints, job.model.folder, job.lineage, precision, job.train.keep_checkpoints)
    sync = WeightSync(ranks, sampler.generator, probe_tokens(prompts), precision)

    async def sample(step: int) -> list[Sample]:
        rows = rows_of_step(step, job.rollout.prompts, len(prompts), job.seed)
        return await sampler.sample([prompts[row] for row in rows], seed=f"{job.seed} {step}")

    done = 0
    if job.resume_from:
        checkpoint = Checkpoint.open(job.resume_from)
        progress, done = await saver.resume(checkpoint), checkpoint.state.step
        if warning := horizon_warning(progress.horizon, job.train):
            events.warning(warning)
    steps = range(done + 1, job.train.steps + 1)
    buffer = Buffer(sample, steps, job.rollout.max_staleness)

    await sync.connect()
    await sync.push(version=done)
    await sync.prove()
    buffer.admit(generator_version=done)

    async with saver.rescuing():
        for step in steps:
            metrics: dict[str, float] = {}
            with timed(metrics, "wait"):
                samples = await buffer.take(step)
            with timed(metrics, "save"):
                await saver.finish(wait=False)
            batch = to_table(samples)
            with timed(metrics, "train"):
                metrics |= await ranks.call("step", batch)
            # The trainer needs that batch next anyway, and an update would make the generator prefill it again.
            with timed(metrics, "wait"):
                await buffer.wait_for(step + 1)
            with timed(metrics, "sync"):
                await sync.push(version=step)
            buffer.admit(generator_version=step)

            write_table(batch, job.output / "rollouts" / f"step-{step:06d}.parquet")
            with timed(metrics, "save"):
                await saver.finish(wait=False)
                if step % job.train.save_every == 0 and step < job.train.steps:
                    await saver.begin(step, await sync.prove())
            events.metrics(step, batch_metrics(samples, step) | metrics)

    last = checkpoints.folder(job.train.steps)
    if last != job.resume_from:
        await saver.begin(job.train.steps, await sync.prove())
        await saver.finish(wait=True)
    return Trained(checkpoint=last.relative_to(job.output).as_posix(), step=job.train.steps, precision=precision)
