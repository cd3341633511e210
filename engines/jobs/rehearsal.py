"""The train job of a rehearsal: the real one, with rehearsal/fault_injection.py added through subclasses."""

from dataclasses import replace
from functools import partial

from reprise.artifacts.data.tokens.prompts import Prompt
from reprise.artifacts.formats.jobs import TrainJob
from reprise.engines.jobs.entry import run_job
from reprise.engines.jobs.train import Components, train
from reprise.engines.orchestrator.rl_loop import RlLoop
from reprise.engines.orchestrator.sft_loop import SftLoop
from reprise.engines.rehearsal.fault_injection import die_once, with_made_up_points
from reprise.engines.rollout.producer import Batch, Producer
from reprise.engines.rollout.worker import GroupRequest


class _Producer(Producer):
    def _request(self, prompt_index: int) -> GroupRequest:
        return replace(super()._request(prompt_index), adjust=with_made_up_points)


class _RlLoop(RlLoop):
    async def _train(self, step: int, batch: Batch) -> dict[str, float]:
        metrics = await super()._train(step, batch)
        await die_once(self, step)
        return metrics


class _SftLoop(SftLoop):
    async def _step(self, batch: list[Prompt]) -> list[Prompt]:
        following = await super()._step(batch)
        await die_once(self, self.stopping.step)
        return following


if __name__ == "__main__":
    run_job(TrainJob, partial(train, components=Components(_Producer, _RlLoop, _SftLoop)))
