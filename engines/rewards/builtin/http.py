"""The `http` reward: a reward model or an LLM judge behind a URL."""

import json
import os
import time
from typing import Any

import httpx

from reprise.artifacts.errors import EngineError, InputError
from reprise.artifacts.redaction import HIDDEN
from reprise.engines.rewards.base import BaseReward, Submission

_PAUSES = (0.2, 1.0, 3.0)
_CONNECT_SECONDS = 10
_SHOWN_CHARACTERS = 200


class HttpReward(BaseReward):
    """The score that a service of yours returns when the response is posted to it as JSON."""

    needs_gold = False
    is_external = True

    def load(self) -> None:
        assert self.options.url
        self._url = self.options.url
        self._token = _token(self.options.token_variable) if self.options.token_variable else None
        headers = {"Content-Type": "application/json"}
        if self._token:
            headers["Authorization"] = f"Bearer {self._token}"
        # The grader's timeout bounds the wait for a reply. Redirects are not followed, so the token goes nowhere else.
        self._client = httpx.Client(headers=headers, timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS))

    def __call__(self, submission: Submission) -> Any:
        reply = self._post(json.dumps(submission.as_values()))
        text = reply.text.replace(self._token, HIDDEN) if self._token else reply.text
        if not reply.is_success:
            raise EngineError(f"{self._url} answered {reply.status_code}: {text[:_SHOWN_CHARACTERS]}")
        try:
            return json.loads(text)
        except ValueError:
            raise EngineError(f"{self._url} answered with no JSON: {text[:_SHOWN_CHARACTERS]}") from None

    def check_reachable(self) -> None:
        try:
            status = self._client.head(self._url, timeout=_CONNECT_SECONDS).status_code
        except httpx.TransportError as error:
            raise InputError(
                f"Cannot reach the reward's service at {self._url}: {error}. Start it, or fix `url`."
            ) from None
        if status == httpx.codes.UNAUTHORIZED:
            raise InputError(f"{self._url} wants another token. Check the variable that `token_variable` names.")

    def _post(self, body: str) -> httpx.Response:
        """Tries again after a lost connection, a 429 or a 5xx."""
        for pause in _PAUSES:
            try:
                reply = self._client.post(self._url, content=body)
                if not reply.is_server_error and reply.status_code != httpx.codes.TOO_MANY_REQUESTS:
                    return reply
            except httpx.TransportError:
                pass
            time.sleep(pause)
        return self._client.post(self._url, content=body)


def _token(variable: str) -> str:
    token = os.environ.get(variable, "").strip()
    if not token:
        raise InputError(f"The reward's `token_variable` is {variable}, which is not set. Set it where the job runs.")
    if not (token.isascii() and token.isprintable()):
        raise InputError(f"{variable} has a character that no HTTP header can hold. Set it to the token alone.")
    return token
