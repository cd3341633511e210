"""The key that a generator's server demands on every route. It is made for that server, and never stored."""

import os
import secrets
from collections.abc import Mapping

from reprise.engines.guard import is_same

# Other users can read a command line, and engines log their settings.
KEY_VARIABLE = "REPRISE_GENERATOR_KEY"
REFUSAL = "This generator answers only the process that started it."


def new_key() -> str:
    return secrets.token_urlsafe(32)


def take_key() -> str:
    """In a process that was given one. Its children do not get it."""
    return os.environ.pop(KEY_VARIABLE)


def key_header(key: str) -> dict[str, str]:
    return {"authorization": f"Bearer {key}"}


def has_key(headers: Mapping[str, str], key: str) -> bool:
    return is_same(headers.get("authorization", ""), f"Bearer {key}")
