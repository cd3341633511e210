"""Messages for the site's webhook. They wait on disk until it has taken them."""

import html
import os
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal

import httpx
from pydantic import Field

from reprise.artifacts.errors import InputError, TransientError
from reprise.artifacts.faults import is_transient, retried
from reprise.artifacts.files.documents import DamagedError, Document
from reprise.artifacts.files.locks import locked
from reprise.artifacts.redaction import without_secrets

# Not in the recipe, which is stored: such a URL is a secret as a whole.
WEBHOOK_VARIABLE = "REPRISE_WEBHOOK_URL"


class WebhookMessage(Document):
    id: str = Field(default_factory=lambda: uuid.uuid4().hex)
    time: float = Field(default_factory=time.time)
    event: Literal["failure", "alarm", "verdict"]
    run: str
    text: str
    details: dict[str, Any]


def webhook_url() -> str | None:
    url = os.environ.get(WEBHOOK_VARIABLE, "").strip()
    with suppress(httpx.InvalidURL):
        if not url or (httpx.URL(url).scheme in ("http", "https") and httpx.URL(url).host):
            return url or None
    raise InputError(f"{WEBHOOK_VARIABLE} is not a URL. Give one that starts with https://, or unset it.")


class WebhookOutbox:
    def __init__(self, folder: Path, run: str) -> None:
        self._folder = folder
        self._run = run
        self._url = webhook_url()

    def add(self, event: Literal["failure", "alarm", "verdict"], text: str, **details: Any) -> None:
        if self._url:
            # Chat services show `text`, and would read <...> in it as a link or a call to everyone.
            shown = html.escape(without_secrets(f"Reprise run {self._run}: {text}"), quote=False)
            details = {name: without_secrets(each) if isinstance(each, str) else each for name, each in details.items()}
            message = WebhookMessage(event=event, run=self._run, text=shown, details=details)
            message.write(self._folder / f"{self._run}-{time.time_ns()}.json")

    def send(self, log_warning: Callable[[str], None]) -> None:
        """Sends the waiting messages in order. Raises if the webhook is down."""
        if not self._url or not self._waiting():
            return
        with locked(self._folder / "lock"):
            for file in self._waiting():
                with suppress(DamagedError):
                    if not (reply := retried(partial(_post, self._url, WebhookMessage.read(file)))).is_success:
                        log_warning(f"the webhook refused a message, with HTTP {reply.status_code}")
                file.unlink()

    def _waiting(self) -> list[Path]:
        return sorted(self._folder.glob(f"{self._run}-*.json"))


def _post(url: str, message: WebhookMessage) -> httpx.Response:
    try:
        reply = httpx.post(url, json=message.model_dump(mode="json"), timeout=10)
    except httpx.HTTPError as error:
        raise TransientError(type(error).__name__) from None  # its text may have the URL
    if is_transient(reply.status_code):
        raise TransientError(f"HTTP {reply.status_code}")
    return reply
