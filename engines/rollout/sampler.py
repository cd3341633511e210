"""How a prompt becomes a group of scored samples, in training and in evaluation."""

from collections.abc import Sequence
from dataclasses import dataclass

from reprise.artifacts.data.tokens.prompts import Prompt
from reprise.artifacts.data.tokens.tokenizer import Tokenizer
from reprise.artifacts.files.user_code import UserFunction
from reprise.artifacts.formats.rollouts import Sample
from reprise.artifacts.recipe.schema import Rollout
from reprise.artifacts.redaction import without_secrets
from reprise.engines.inference.base import Sampling
from reprise.engines.inference.router import RoutedSession, Router
from reprise.engines.rewards.base import Grade, Submission, failed, graded
from reprise.engines.rewards.extraction.thinking import with_opened_thought
from reprise.engines.rewards.grader import Failures, Grader
from reprise.engines.rl.episode_threads import allow_many_loops
from reprise.engines.rl.episodes import Episode, Transcript, play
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

    async def seat(self) -> RoutedSession:
        return await self.router.seat(self.samples_per_prompt)

    async def group(self, seat: RoutedSession, number: int, prompt: Prompt, seed: str) -> list[Sample]:
        answers: Sequence[int] = range(self.samples_per_prompt)
        if len(answers) > 1:
            await seat.prefill(prompt.token_ids, *prompt.images)
        return await together(self._sample(seat, number, prompt, f"{seed} {answer}") for answer in answers)

    async def _sample(self, seat: RoutedSession, number: int, prompt: Prompt, seed: str) -> Sample:
        episode = Episode(prompt, seat.complete, self.tokenizer, self.sampling, seed, self.rollout.stop)
        grade, said = await self._play(episode), episode.transcript
        seat.finish_response()
        if grade is None:
            reply = with_opened_thought(said.before_reply, said.reply)
            submission = Submission(reply, prompt.answer, prompt.text, prompt.source, prompt.columns, said.cut_off)
            grade = await self.grader.grade(submission)
        self.failures.note(grade, prompt.row)
        return Sample(
            group=number,
            row=prompt.row,
            prompt=prompt.text,
            response=self._all_turns(said) if said.inserted else said.reply,
            answer=prompt.answer,
            reward=grade.reward,
            cut_off=said.cut_off,
            prompt_ids=prompt.token_ids,
            response_ids=said.token_ids,
            logprobs=said.logprobs,
            versions=said.versions,
            inserted=said.inserted,
            error=grade.error,
            right=grade.right,
            final_answer=grade.final_answer,
            reward_parts=grade.parts or {},
            images=list(prompt.images),
            experts=said.experts,
        )

    def _all_turns(self, said: Transcript) -> str:
        token_ids = said.token_ids[: -1 if said.token_ids[-1] in self.sampling.stop_ids else None]
        return without_secrets(self.tokenizer.decode(token_ids))  # a tool's reply may quote one

    async def _play(self, episode: Episode) -> Grade | None:
        """None leaves the grade to the reward."""
        if self._function is None:
            await episode.generate()
            return None
        try:
            seconds, shares_loop = self.rollout.tool_timeout_seconds, self.rollout.share_event_loop
            result = await play(self._function, episode, seconds, shares_loop=shares_loop)
        except Exception as error:
            return failed("The episode", error)
        return None if result is None else graded("The episode", result)
