"""The `http` reward: a service of the user's, behind a URL."""

from typing import Any

import httpx

from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.sections.reward import Reward
from reprise.engines.rewards.base import ServiceReward, Submission
from reprise.engines.rewards.services.client import Client

_PAUSES = (0.2, 1.0, 3.0)


class HttpReward(ServiceReward):
    """The score that a service of yours returns when the response is posted to it as JSON."""

    is_checked_by_each_job = False

    def connect(self, section: Reward) -> None:
        self.client = Client(self.options.url or "", self.options, section, _PAUSES)
        self.client.usage.update(requests=0, retries=0)

    async def check_service(self) -> None:
        if await self.client.head() == httpx.codes.UNAUTHORIZED:
            raise InputError(f"{self.client.url} wants another token. Check the variable that `token_variable` names.")

    async def __call__(self, submission: Submission) -> Any:
        return await self.client.post(submission.as_values())
