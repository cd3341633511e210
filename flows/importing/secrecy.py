"""Which of a script's values are secrets, by the names of its variables and flags."""

import re
from collections.abc import Mapping

from reprise.artifacts.redaction import HIDDEN, SECRET_NAME, without_credentials
from reprise.flows.importing.shell.gaps import without_gaps

_NO_SECRET = re.compile(
    r"^(OLD)?PWD$|(INPUT|LABEL|PROMPT|REWARD|REWARD_FN|IMAGE|VIDEO|AUDIO|TOOL|METADATA|ANSWER)_KEY$", re.IGNORECASE
)
_SHORTEST_SECRET = 6


def secrets_in(named: Mapping[str, list[str]]) -> set[str]:
    """A number is none, as under MAX_TOKEN."""
    spelt = {re.sub(r"\W", "_", name): values for name, values in named.items()}
    names = [name for name in spelt if SECRET_NAME.search(name) and not _NO_SECRET.search(name)]
    texts = {without_gaps(value) for name in names for value in spelt[name]}
    return {text for text in texts if len(text) >= _SHORTEST_SECRET and not text.isdecimal()}


def hidden(text: str, secrets: set[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return without_credentials(text)
