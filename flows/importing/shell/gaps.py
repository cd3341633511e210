"""What cannot be known without running a script, what must not be shown of it, and how much work it may take."""

import re
from collections.abc import Mapping, Sequence
from itertools import takewhile

from reprise.artifacts.errors import InputError
from reprise.artifacts.redaction import HIDDEN, is_secret, without_credentials

# JOINED: How much work following a script may take. A few lines of bash can ask for any amount.
MOST_FILE_BYTES = 1_000_000
_MOST_STATEMENTS = 100_000
_MOST_CHARACTERS = 2_000_000


class OverBudget(InputError):
    """It ends the import even from inside a file or a command whose other errors are passed over."""


class Budget:
    def __init__(self) -> None:
        self._statements = self._characters = 0
        self._place = ""

    def begin_statement(self, place: str) -> None:
        self._statements, self._place = self._statements + 1, place
        if self._statements > _MOST_STATEMENTS:
            raise OverBudget(f"{place}: the script repeats too much to follow. Import a copy without that loop.")

    def spend(self, characters: int) -> None:
        """Called before they are read or made."""
        self._characters += characters
        if self._characters > _MOST_CHARACTERS:
            raise OverBudget(
                f"{self._place}: the script expands to more than {_MOST_CHARACTERS:,} characters. "
                "Import a copy without the loop or the variable that grows."
            )


# JOINED: What only running a script would tell. A gap travels inside text, as a mark that says where it came from.
# Private-use characters. A mark has no space in it, so splitting words leaves it whole.
_UNKNOWN, _UNSET, _END, _SPACE = "\ue000", "\ue001", "\ue002", "\ue003"
_GAP = re.compile(f"[{_UNKNOWN}{_UNSET}]([^{_END}]*){_END}")
_UNSET_GAP = re.compile(f"{_UNSET}[^{_END}]*{_END}")


def unknown(origin: str) -> str:
    return _UNKNOWN + re.sub(r"\s", _SPACE, origin) + _END


def unset(name: str) -> str:
    """Empty to the script's own tests. In a flag's value, it is something that the caller was to give."""
    return _UNSET + f"${name}, which is not set".replace(" ", _SPACE) + _END


def as_tested(text: str) -> str:
    return _UNSET_GAP.sub("", text)


def origins(*texts: str) -> list[str]:
    return list(dict.fromkeys(each.replace(_SPACE, " ") for text in texts for each in _GAP.findall(text)))


def first_gap(*texts: str) -> str:
    """Stands for anything that is computed from the texts. Empty if they are known."""
    return next((found[0] for found in map(_GAP.search, texts) if found), "")


def without_gaps(text: str, filler: str = "") -> str:
    return _GAP.sub(filler, text)


def either(outcomes: Sequence[Sequence[str]], gap: str) -> list[str]:
    """The words of an array after branches that cannot be told apart. Those that some branch lacks get the gap."""
    start = _shared_start(outcomes)
    rests = [list(each[start:]) for each in outcomes]
    end = _shared_start([each[::-1] for each in rests])
    doubtful = [word + gap for each in rests for word in each[: len(each) - end]]
    return [*outcomes[0][:start], *doubtful, *rests[0][len(rests[0]) - end :]]


def _shared_start(arrays: Sequence[Sequence[str]]) -> int:
    return len(list(takewhile(lambda words: len(set(words)) == 1, zip(*arrays, strict=False))))


# JOINED: Which of a script's values are secrets, by the names of its variables and flags.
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
