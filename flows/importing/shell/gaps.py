"""The values of a script that cannot go into a recipe: gaps and secrets.

A gap is a value that only running the script would tell, such as `$(nvidia-smi ...)`. It is kept inside ordinary
strings as a mark that says where it came from, so that whatever is made from it has the gap too. Secrets are found by
the names of variables and flags.
"""

import re
from collections.abc import Mapping, Sequence
from itertools import takewhile

from reprise.artifacts.redaction import HIDDEN, is_secret, without_credentials

# Private-use characters. A mark has no space in it, so splitting words leaves it whole.
_UNKNOWN, _UNSET, _END, _SPACE = "\ue000", "\ue001", "\ue002", "\ue003"
_GAP = re.compile(f"[{_UNKNOWN}{_UNSET}]([^{_END}]*){_END}")
_UNSET_GAP = re.compile(f"{_UNSET}[^{_END}]*{_END}")
_NO_SECRET = re.compile(
    r"(INPUT|LABEL|PROMPT|RESPONSE|MESSAGES|THINKING|REWARD|REWARD_FN|IMAGE|VIDEO|AUDIO|TOOLS?|METADATA|ANSWER|"
    r"DICT|MULTIMODAL)_KEYS?$",
    re.IGNORECASE,
)
_SHORTEST_SECRET = 6


def unknown(origin: str) -> str:
    return _UNKNOWN + re.sub(r"\s", _SPACE, origin) + _END


def unset(name: str) -> str:
    """An unset variable. The script's own tests see it as empty, but in a flag's value it is a gap."""
    return _UNSET + f"${name}, which is not set".replace(" ", _SPACE) + _END


def as_tested(text: str) -> str:
    """The text as a condition in the script sees it, with unset variables empty."""
    return _UNSET_GAP.sub("", text)


def origins(*texts: str) -> list[str]:
    return list(dict.fromkeys(each.replace(_SPACE, " ") for text in texts for each in _GAP.findall(text)))


def first_gap(*texts: str) -> str:
    """The gap that stands for anything computed from these texts. It is empty if they are known."""
    return next((found[0] for found in map(_GAP.search, texts) if found), "")


def without_gaps(text: str, filler: str = "") -> str:
    return _GAP.sub(filler, text)


def either(outcomes: Sequence[Sequence[str]], gap: str) -> list[str]:
    """An array's words after a condition that cannot be decided. Those that some branch lacks get the gap."""
    start = _shared_start(outcomes)
    rests = [list(each[start:]) for each in outcomes]
    end = _shared_start([each[::-1] for each in rests])
    doubtful = [word + gap for each in rests for word in each[: len(each) - end]]
    return [*outcomes[0][:start], *doubtful, *rests[0][len(rests[0]) - end :]]


def _shared_start(arrays: Sequence[Sequence[str]]) -> int:
    return len(list(takewhile(lambda words: len(set(words)) == 1, zip(*arrays, strict=False))))


def secrets_in(named: Mapping[str, list[str]]) -> set[str]:
    spelt = {re.sub(r"\W", "_", name): values for name, values in named.items()}
    texts = {(name, without_gaps(value)) for name in spelt if not _NO_SECRET.search(name) for value in spelt[name]}
    return {text for name, text in texts if len(text) >= _SHORTEST_SECRET and is_secret(name, text)}


def redacted(text: str, secrets: set[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return without_credentials(text)
