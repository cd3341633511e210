"""A sandbox on another machine: the `run_code` call of SandboxFusion. Files, network and processes are its to limit."""

import asyncio

from reprise.artifacts.recipe.sections.reward import Part, Reward
from reprise.engines.rewards.code.protocol import GRACE_SECONDS, Trial, harness_source, has_passed, wall_seconds
from reprise.engines.rewards.errors import GradingError
from reprise.engines.rewards.services.client import Client

_PATH = "/run_code"
_PAUSES = (0.2, 1.0, 3.0)


class SandboxFusion:
    """A worker sends one program at a time: the server queues nothing, so many would slow each other down."""

    def __init__(self, options: Part) -> None:
        url = (options.url or "").rstrip("/").removesuffix(_PATH) + _PATH
        limits = Reward(timeout_seconds=wall_seconds(options.program_seconds) + 2 * GRACE_SECONDS, concurrency=1)
        self._client = Client(url, options, limits, _PAUSES)
        self._loop = asyncio.new_event_loop()
        self._harness = harness_source()

    def passes(self, trial: Trial) -> bool:
        """Raises GradingError if the server fails."""
        request = {
            "language": "python",
            "code": self._harness,
            "stdin": trial.as_input(),
            "run_timeout": trial.settings["wall_seconds"] + GRACE_SECONDS,
        }
        match reply := self._loop.run_until_complete(self._client.post(request)):
            case {"status": "Success" | "Failed", "run_result": dict(run)}:
                return has_passed(run.get("stdout") or "", run.get("return_code"), run.get("stderr") or "")
            case {"status": "SandboxError", "message": str(message)}:
                # The message repeats the code that was sent.
                raise GradingError(f"{self._client.url} failed: {message.replace(self._harness, '')}")
        raise GradingError(f"{self._client.url} does not answer as SandboxFusion does: {str(reply)[:200]}")
