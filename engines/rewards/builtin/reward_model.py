"""The `reward_model` reward: a sequence classifier with one output, behind SGLang's or vLLM's `/classify`."""

import asyncio
import json
import math
import re

import httpx

from reprise.artifacts.data.tokens.tokenizer import Tokenizer
from reprise.artifacts.errors import InputError
from reprise.artifacts.files.model_files import locate_tokenizer
from reprise.artifacts.recipe.sections.reward import Reward
from reprise.engines.rewards.base import ServiceReward, Submission
from reprise.engines.rewards.errors import GradingError
from reprise.engines.rewards.services.client import PAUSES, Client
from reprise.engines.rewards.services.turns import turns_of


class RewardModelReward(ServiceReward):
    """From 0 to 1: the sigmoid of the score that a reward model gives the conversation."""

    def connect(self, section: Reward) -> None:
        # Never SGLang's /v1/classify, whose softmax turns every single score into 1.
        url = httpx.URL(self.options.url or "")
        url = url.copy_with(path=re.sub(r"(/v1)?(/classify)?/?$", "", url.path) + "/classify")
        self.client = Client(str(url), self.options, section, PAUSES)
        self.client.usage.update(requests=0, prompt_tokens=0, cache_hits=0, retries=0)
        # SGLang's route applies no chat template.
        self._tokenizer = Tokenizer(locate_tokenizer(self.options.model or ""))

    async def check_service(self) -> None:
        await self.client.head()
        try:
            await self(Submission("Four.", "", "What is two plus two?"))
        except GradingError as error:
            raise InputError(
                f"The reward model cannot grade a test response: {str(error).rstrip('.')}. Check `url` and "
                "`token_variable`, and start SGLang with --is-embedding, or vLLM with --runner pooling."
            ) from None

    async def __call__(self, submission: Submission) -> float:
        token_ids = await asyncio.to_thread(self._token_ids, submission)
        logit = await self.client.cached(token_ids, self._logit)
        return (1 + math.tanh(logit / self.options.sigmoid_temperature / 2)) / 2  # a sigmoid that cannot overflow

    def _token_ids(self, submission: Submission) -> list[int]:
        messages = [{"role": turn.role, "content": turn.text} for turn in turns_of(submission)]
        return self._tokenizer.encode([self._tokenizer.render(messages, generation_prompt=False)])[0]

    async def _logit(self, token_ids: list[int]) -> float:
        # SGLang reads the first field, and vLLM the other two. Each ignores what it does not know.
        reply = await self.client.post({"input_ids": token_ids, "input": token_ids, "use_activation": False})
        self.client.usage["prompt_tokens"] += len(token_ids)
        match reply:
            case {"embedding": [float() | int() as logit]} | {"data": [{"probs": [float() | int() as logit]}]}:
                if math.isfinite(logit):  # the sigmoid would turn an overflow into a 0 or a 1
                    return logit
        raise GradingError(f"{self.client.url} answered with no single score: {self.client.excerpt(json.dumps(reply))}")
