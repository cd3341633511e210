"""How a prompt becomes a group of scored samples, in training and in evaluation: generate, then grade."""

from dataclasses import dataclass

from reprise.artifacts.data.tokens.prompts import Prompt
from reprise.artifacts.data.tokens.tokenizer import Tokenizer
from reprise.artifacts.files.user_code import UserFunction
from reprise.artifacts.formats.rollouts import Sample
from reprise.artifacts.recipe.sections.rollout import Rollout
from reprise.artifacts.redaction import without_secrets
from reprise.engines.inference.base import Sampling
from reprise.engines.inference.router import RoutedSession, Router
from reprise.engines.rewards.base import Grade, Submission, failed, graded
from reprise.engines.rewards.extraction.thinking import with_opened_thought
from reprise.engines.rewards.grader import Failures, Grader
from reprise.engines.rl.episode_threads import allow_many_loops
from reprise.engines.rl.episodes import Episode, Transcript, run_episode
from reprise.engines.system.concurrency import together


@dataclass
class Sampler:
    router: Router
    tokenizer: Tokenizer
    grader: Grader
    failures: Failures
    rollout: Rollout
    sampling: Sampling
    samples_per_prompt: int

    def __post_init__(self) -> None:
        self._function = UserFunction.parse(self.rollout.episode).load() if self.rollout.episode else None
        if self._function:
            allow_many_loops()

    async def open_session(self) -> RoutedSession:
        return await self.router.open_session(self.samples_per_prompt)

    async def group(self, session: RoutedSession, prompt_index: int, prompt: Prompt, seed: str) -> list[Sample]:
        """`samples_per_prompt` responses, which are generated and graded side by side."""
        if (count := self.samples_per_prompt) > 1:
            await session.prefill(prompt.token_ids, *prompt.images)
        return await together(self._sample(session, prompt_index, prompt, f"{seed} {n}") for n in range(count))

    async def _sample(self, session: RoutedSession, prompt_index: int, prompt: Prompt, seed: str) -> Sample:
        episode = Episode(prompt, session.complete, self.tokenizer, self.sampling, seed, self.rollout.stop)
        grade, transcript = await self._generate(episode), episode.transcript
        session.finish_response()
        if grade is None:
            response = with_opened_thought(transcript.before_reply, transcript.reply)
            submission = Submission(
                response, prompt.answer, prompt.text, prompt.source, prompt.columns, transcript.cut_off
            )
            grade = await self.grader.grade(submission)
        self.failures.note(grade, prompt.row)
        return Sample(
            group=prompt_index,
            row=prompt.row,
            prompt=prompt.text,
            response=self._all_turns(transcript) if transcript.masked_positions else transcript.reply,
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
            final_answer=grade.final_answer,
            reward_parts=grade.parts or {},
            images=list(prompt.images),
            experts=transcript.experts,
        )

    def _all_turns(self, transcript: Transcript) -> str:
        token_ids = transcript.token_ids[: -1 if transcript.token_ids[-1] in self.sampling.stop_ids else None]
        return without_secrets(self.tokenizer.decode(token_ids))  # a tool's reply may quote one

    async def _generate(self, episode: Episode) -> Grade | None:
        """One turn, or the user's episode. Gives the episode's own grade, or None to leave that to the reward."""
        if self._function is None:
            await episode.generate()
            return None
        try:
            seconds, shares_loop = self.rollout.tool_timeout_seconds, self.rollout.share_event_loop
            result = await run_episode(self._function, episode, seconds, shares_loop=shares_loop)
        except Exception as error:
            return failed("The episode", error)
        return None if result is None else graded("The episode", result)
