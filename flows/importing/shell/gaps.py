"""What only running a script would tell. A gap travels inside text, as a mark that says where it came from."""

import re
from collections.abc import Sequence
from itertools import takewhile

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
