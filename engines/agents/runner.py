"""Runs the episodes of `rollout.agent`, and reads each one's outcome."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from reprise.artifacts.data.tokens.prompts import Prompt
from reprise.artifacts.formats.jobs import EvaluateJob, TrainJob
from reprise.artifacts.formats.problems import AGENT
from reprise.engines.agents.endpoint import MODEL, Endpoint
from reprise.engines.agents.processes import AgentProcesses, Worker
from reprise.engines.agents.session import AgentTranscript, Session
from reprise.engines.rewards.base import Grade, graded, readable
from reprise.engines.rewards.registry import needs_gold
from reprise.engines.system.concurrency import first_of


@dataclass
class AgentRunner:
    job: TrainJob | EvaluateJob
    endpoint: Endpoint
    processes: AgentProcesses

    async def run(self, session: Session, prompt: Prompt) -> tuple[AgentTranscript, Grade | None]:
        """The grade is None if the agent leaves that to the recipe's reward."""
        try:
            async with self.processes.worker() as worker:
                with self.endpoint.serving(worker.key, session):
                    outcome = await self._outcome(worker, session, prompt)
                    refusal = self.endpoint.refusals.get(session)
        finally:
            transcript = session.close()
        if not transcript.token_ids and "error" not in outcome:
            reason = f"Its request was refused: {refusal}" if refusal else "Have it call the base URL that it is given"
            outcome = {"error": f"ended without a reply from the policy. {reason}"}
        if "error" not in outcome:
            grade = _grade_in(outcome["result"], transcript)
        elif session.reached_limit:  # if it got no reward, the model would never learn to finish in time
            grade = Grade(0.0)
        else:
            grade = Grade(None, readable(f"{AGENT} {outcome['error']}"))
        if not (grade or prompt.answer) and needs_gold(self.job.reward, prompt.source):
            grade = Grade(None, f"{AGENT} returned no reward, and `reward` needs an answer, which the row lacks")
        return transcript, grade

    async def _outcome(self, worker: Worker, session: Session, prompt: Prompt) -> dict[str, Any]:
        task = {
            "row": json.loads(prompt.columns),
            "messages": json.loads(prompt.messages),
            "base_url": f"{self.endpoint.url}/v1",
            "api_key": worker.key,
            "model": MODEL,
        }
        seconds = self.job.rollout.tool_timeout_seconds
        running = asyncio.create_task(worker.run(task))
        idle = asyncio.create_task(session.activity.until_idle_for(seconds))
        try:
            await first_of(running, idle)
            if running.done():
                return running.result()
            return {"error": f"had no turn for {seconds:g} s (`rollout.tool_timeout_seconds`)"}
        finally:
            running.cancel()
            idle.cancel()


def _grade_in(result: Any, transcript: AgentTranscript) -> Grade | None:
    """Text that the agent returns takes the place of the model's last reply."""
    fields = result if isinstance(result, Mapping) else {"response": result}
    if isinstance(response := fields.get("response"), str):
        text = response.encode(errors="replace").decode()
        if text.strip() != transcript.messages[-1]["content"].strip():
            transcript.before_reply, transcript.reply = "", text
            transcript.messages = [*transcript.messages, {"role": "assistant", "content": text}]
        if not fields.keys() & {"reward", "score"}:
            return None
    return None if result is None else graded(AGENT, result)


@asynccontextmanager
async def running_agent(job: TrainJob | EvaluateJob, warn: Callable[[str], None]) -> AsyncIterator[AgentRunner | None]:
    """None if the recipe has no agent."""
    if not (agent := job.rollout.agent).is_set:
        yield None
        return
    endpoint = Endpoint(warn)
    async with endpoint.listening(), AgentProcesses(agent, endpoint.url, job.pool.timeout_seconds) as processes:
        yield AgentRunner(job, endpoint, processes)
