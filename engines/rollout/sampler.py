"""How a prompt becomes a group of scored samples, in training and in evaluation: generate, then grade."""

import json
from dataclasses import dataclass, replace
from typing import Any

from reprise.artifacts.data.tokens.prompts import Prompt
from reprise.artifacts.data.tokens.tokenizer import Tokenizer
from reprise.artifacts.files.user_code import UserFunction
from reprise.artifacts.formats.rollouts import Sample
from reprise.artifacts.recipe.sections.rollout import Rollout
from reprise.artifacts.redaction import without_secrets
from reprise.engines.agents.runner import AgentRunner
from reprise.engines.agents.session import AgentTranscript, Session
from reprise.engines.inference.base import Sampling
from reprise.engines.inference.sessions import LocalSession
from reprise.engines.rewards.base import Grade, Submission, failed, graded
from reprise.engines.rewards.extraction.thinking import with_opened_thought
from reprise.engines.rewards.grader import Grader
from reprise.engines.rl.episode_threads import allow_many_loops
from reprise.engines.rl.episodes import Episode, Transcript, run_episode
from reprise.engines.system.concurrency import together


@dataclass
class Sampler:
    tokenizer: Tokenizer
    grader: Grader
    rollout: Rollout
    agent: AgentRunner | None = None

    def __post_init__(self) -> None:
        self._function = UserFunction.parse(self.rollout.episode).load() if self.rollout.episode else None
        if self._function:
            allow_many_loops()

    async def group(
        self,
        session: LocalSession,
        prompt_index: int,
        prompt: Prompt,
        seed: str,
        sampling: Sampling,
        samples: int,
        *,
        for_training: bool = False,
        expects_right: bool | None = None,
    ) -> list[Sample]:
        """That many responses, which are generated and graded side by side.

        Only training lets a judge rank them: a rank within a group says nothing of how good a model is.
        With `expects_right`, a quarter come first. If their rewards are equal and as expected, the rest are not made.
        """
        is_ranked = for_training and self.grader.ranks_groups

        async def respond(number: int) -> tuple[Transcript, Grade | None]:
            transcript, grade = await self._generate(session, prompt, f"{seed} {number}", sampling)
            session.finish_response()
            if not (grade or is_ranked):
                grade = await self.grader.grade(_submission(prompt, transcript))
            return transcript, grade

        if samples > 1 and not self.agent:
            await session.prefill(prompt.token_ids, *prompt.images)
        first = samples if expects_right is None or is_ranked else min(samples, max(2, samples // 4))
        responses = await together(map(respond, range(first)))
        if first < samples and not _are_flat([grade for _, grade in responses], expects_right):
            responses += await together(map(respond, range(first, samples)))
        ungraded = [_submission(prompt, transcript) for transcript, grade in responses if not grade]
        ranks = iter(await self.grader.grade_group(ungraded, seed) if ungraded else ())
        return [self._sample(prompt_index, prompt, each, grade or next(ranks), sampling) for each, grade in responses]

    def _sample(
        self, prompt_index: int, prompt: Prompt, transcript: Transcript, grade: Grade, sampling: Sampling
    ) -> Sample:
        sample = Sample(
            group=prompt_index,
            row=prompt.row,
            prompt=prompt.text,
            response=transcript.reply,
            answer=prompt.answer,
            reward=grade.reward,
            cut_off=transcript.cut_off,
            prompt_ids=prompt.token_ids,
            response_ids=transcript.token_ids,
            logprobs=transcript.logprobs,
            versions=transcript.versions,
            masked_positions=transcript.masked_positions,
            error=grade.error,
            right=grade.right,
            credit=grade.credit,
            final_answer=grade.final_answer,
            reward_parts=grade.parts or {},
            images=list(prompt.images),
            experts=transcript.experts,
        )
        if isinstance(transcript, AgentTranscript):
            return replace(
                sample,
                response=without_secrets(transcript.reply),
                prompt_ids=transcript.prompt_ids,
                sequence_starts=transcript.sequence_starts,
                conversations=json.dumps(_without_secrets(transcript.conversations), ensure_ascii=False),
            )
        return (
            replace(sample, response=self._all_turns(transcript, sampling)) if transcript.masked_positions else sample
        )

    def _all_turns(self, transcript: Transcript, sampling: Sampling) -> str:
        token_ids = transcript.token_ids[: -1 if transcript.token_ids[-1] in sampling.stop_ids else None]
        return without_secrets(self.tokenizer.decode(token_ids))  # a tool's reply may quote one

    async def _generate(
        self, session: LocalSession, prompt: Prompt, seed: str, sampling: Sampling
    ) -> tuple[Transcript, Grade | None]:
        """One turn, or the user's episode or agent. Either may grade itself, or give None for the reward to."""
        rollout = self.rollout
        if self.agent:
            longest = rollout.agent.max_prompt_tokens
            return await self.agent.run(Session(session, self.tokenizer, sampling, seed, rollout.stop, longest), prompt)
        episode = Episode(prompt, session.complete, self.tokenizer, sampling, seed, rollout.stop)
        if self._function is None:
            await episode.generate()
            return episode.transcript, None
        try:
            seconds = rollout.tool_timeout_seconds
            result = await run_episode(self._function, episode, seconds, shares_loop=rollout.share_event_loop)
        except Exception as error:
            return episode.transcript, failed("The episode", error)
        return episode.transcript, None if result is None else graded("The episode", result)


def _are_flat(grades: list[Grade | None], right: bool | None) -> bool:
    """Whether all have the same reward, and are all right or all wrong as `right` says."""
    rewards = {grade.reward if grade and grade.right == right else None for grade in grades}
    return len(rewards) == 1 and None not in rewards


def _submission(prompt: Prompt, transcript: Transcript) -> Submission:
    response = with_opened_thought(transcript.before_reply, transcript.reply)
    *earlier, last = transcript.messages
    conversation = json.dumps(
        [*earlier, last | {"content": with_opened_thought(transcript.before_reply, last["content"])}]
    )
    return Submission(
        response, prompt.answer, prompt.text, prompt.source, prompt.columns, transcript.cut_off, conversation
    )


def _without_secrets(value: Any) -> Any:
    """A tool's reply may quote one. Each text is cleaned before JSON escapes it."""
    if isinstance(value, dict):
        return {name: _without_secrets(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(_without_secrets, value))
    return without_secrets(value) if isinstance(value, str) else value
