"""Which of a script's values are secrets, by the names of its variables and flags."""

import re
from collections.abc import Mapping

from reprise.artifacts.redaction import HIDDEN, is_secret, without_credentials
from reprise.flows.importing.shell.gaps import without_gaps

_NO_SECRET = re.compile(
    r"(INPUT|LABEL|PROMPT|RESPONSE|MESSAGES|THINKING|REWARD|REWARD_FN|IMAGE|VIDEO|AUDIO|TOOLS?|METADATA|ANSWER|"
    r"DICT|MULTIMODAL)_KEYS?$",
    re.IGNORECASE,
)
_SHORTEST_SECRET = 6


def secrets_in(named: Mapping[str, list[str]]) -> set[str]:
    spelt = {re.sub(r"\W", "_", name): values for name, values in named.items()}
    texts = {(name, without_gaps(value)) for name in spelt if not _NO_SECRET.search(name) for value in spelt[name]}
    return {text for name, text in texts if len(text) >= _SHORTEST_SECRET and is_secret(name, text)}


def hidden(text: str, secrets: set[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return without_credentials(text)
