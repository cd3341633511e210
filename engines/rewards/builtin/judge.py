"""The `judge` reward: a language model behind an OpenAI-compatible server grades by a rubric."""

import json
import random
from collections.abc import Sequence
from functools import partial
from typing import Any

import httpx

from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.sections.reward import Reward
from reprise.engines.rewards.base import ServiceReward, Submission, alternatives
from reprise.engines.rewards.errors import GradingError
from reprise.engines.rewards.services import judge_prompt
from reprise.engines.rewards.services.client import PAUSES, Client
from reprise.engines.rewards.services.judge_prompt import UnreadableError
from reprise.engines.rewards.services.turns import Turn, turns_of

_ROUTE = "/chat/completions"
_READINGS = 3
_Conversation = tuple[Turn, ...]


class JudgeReward(ServiceReward):
    """From 0 to 1, as a language model grades the response by your `rubric`."""

    needs_gold = None

    def connect(self, section: Reward) -> None:
        url = httpx.URL(self.options.url or "")
        url = url.copy_with(path=url.path.rstrip("/").removesuffix(_ROUTE) + _ROUTE)
        self.client = Client(str(url), self.options, section, PAUSES)
        self.client.usage.update(
            requests=0, prompt_tokens=0, completion_tokens=0, cache_hits=0, retries=0, unreadable=0
        )

    async def check_service(self) -> None:
        await self.client.head()
        question = Turn("user", "What is two plus two?")
        conversations = [(question, Turn("assistant", reply)) for reply in ("Four.", "Five.")]
        try:
            await self._judge(conversations[: 2 if self.options.rank_groups else 1], [], {})
        except GradingError as error:
            raise InputError(
                f"The judge cannot grade a test response: {str(error).rstrip('.')}. Check `url` (it mostly ends in "
                "/v1), `model` and `token_variable`. To change or remove a field of the request, set `extra_body`."
            ) from None

    async def __call__(self, submission: Submission) -> float:
        (result,) = await self.rank([submission], seed="")
        if isinstance(result, GradingError):
            raise result
        return result

    async def rank(self, submissions: Sequence[Submission], seed: str) -> list[float | GradingError]:
        conversations = [self._to_judge(each) for each in submissions]
        # Equal responses are shown once, so they cannot get different scores.
        shown = list(dict.fromkeys(filter(None, conversations)))
        random.Random(seed).shuffle(shown)
        scores: dict[_Conversation, float | GradingError] = {(): 0.0}
        if shown:
            answer = submissions[0].answer
            try:
                judged = await self._judge(shown, alternatives(answer) if answer else [], self._notes(submissions[0]))
                scores.update(zip(shown, judged, strict=True))
            except GradingError as error:
                scores.update(dict.fromkeys(shown, error))
        return [scores[each] for each in conversations]

    def _to_judge(self, submission: Submission) -> _Conversation:
        """Empty for a response that earns nothing: it is cut off or blank. Neither escapes a penalty, though."""
        turns = tuple(turns_of(submission))
        is_blank = not any(turn.text for turn in turns if turn.role == "assistant")
        return () if (submission.cut_off or is_blank) and self.options.weight >= 0 else turns

    def _notes(self, submission: Submission) -> dict[str, str]:
        columns = json.loads(submission.columns)
        if missing := [name for name in self.options.show_columns if name not in columns]:
            raise GradingError(
                f"`show_columns` names `{missing[0]}`, and the row's other columns are: {', '.join(columns) or 'none'}"
            )
        shown = {name: columns[name] for name in self.options.show_columns if columns[name] is not None}
        return {
            name: each if isinstance(each, str) else json.dumps(each, ensure_ascii=False)
            for name, each in shown.items()
        }

    async def _judge(self, shown: Sequence[_Conversation], golds: list[str], notes: dict[str, str]) -> list[float]:
        options = self.options
        request = {
            "model": options.model,
            "messages": judge_prompt.messages(options.rubric or "", options.max_score, shown, golds, notes),
            "temperature": 0,
            "response_format": judge_prompt.response_format(len(shown), options.max_score),
            **json.loads(options.extra_body or "{}"),
        }
        request = {key: value for key, value in request.items() if value is not None}
        return await self.client.cached(request, partial(self._ask, len(shown)))

    async def _ask(self, count: int, request: dict[str, Any]) -> list[float]:
        system, user = request["messages"]
        for _ in range(_READINGS):
            text, is_cut_off = self._reply_in(await self.client.post(request | {"messages": [system, user]}))
            try:
                return judge_prompt.scores_in(text, count, self.options.max_score)
            except UnreadableError as error:
                self.client.usage["unreadable"] += 1
                problem = "it ran out of tokens" if is_cut_off else str(error)
                # At temperature 0, the same request would get the same reply.
                user = user | {"content": f"{user['content']}\nAn earlier reply could not be used, since {problem}."}
        raise GradingError(
            f"the judge's reply could not be read {_READINGS} times, since {problem}: {self.client.excerpt(text)}"
        )

    def _reply_in(self, completion: Any) -> tuple[str, bool]:
        try:
            self.client.count_tokens(completion.get("usage"))
            choice = completion["choices"][0]
            return str(choice["message"].get("content") or ""), choice.get("finish_reason") == "length"
        except (AttributeError, LookupError, TypeError):
            shown = self.client.excerpt(json.dumps(completion))
            raise GradingError(f"{self.client.url} answered with no chat completion: {shown}") from None
