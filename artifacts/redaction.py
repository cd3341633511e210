"""Keeps credentials out of what is printed or stored."""

import json
import os
import re
from collections.abc import Iterable
from functools import cache, lru_cache
from urllib.parse import quote

HIDDEN = "[hidden]"
DECLARED_NAMES = "REPRISE_SECRET_VARIABLES"
"""The variables that a recipe passes as secrets. Child processes inherit the list, and jobs are given it."""

_CERTAIN = re.compile(r"SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIAL|API_?KEY|ACCESS_?KEY|AUTH_STRING|WEBHOOK")
_PASSWORD = re.compile(r"(^|_)(PASS|PWD)\d*$")
# By whole words, so that TOKENIZERS_PARALLELISM and KEYBOARD pass.
_LIKELY = re.compile(r"(TOKENS?|(?<!_P)KEY$|(^|_)(KEYS?|PASS|PWD|PAT|AUTH|AUTHORIZATION|BEARER|JWT))\d*(_|$)")
_OF_ANOTHER_KIND = re.compile(
    r"(^|_)(PER|MAX|EOS|BOS|PAD|STOP|THINK)_TOKEN|"
    r"_(PATH|FILE|DIR|SOCK|URL|ENDPOINT|HOST|NAME|IDS?|MODE|TYPE|METHOD|POLICY|BACKEND|PROVIDER|FORMAT|LEVEL)$|"
    r"_(PREFIX|SUFFIX|FIELD|COLUMN|BASE)$"
)
_SWITCH = re.compile(r"true|false|yes|no|on|off|none|null|auto|(en|dis)abled?|", re.IGNORECASE)
_NUMBER = re.compile(r"(-?\d{1,9}(\.\d+)?(e-?\d+|[kmg])?($|[, ]+))+", re.IGNORECASE)
_SHORT_WORD = re.compile(r"[A-Za-z]{1,7}|\d{1,7}")
_IN_A_QUERY = re.compile(
    r"(://[^\s?#]*\?(?:[^\s#]*&)?[\w-]*(?:token|key|secret|password|signature|sig|credential)=)(?!\[hidden)[^\s&#'\"]+",
    re.IGNORECASE,
)
# Anything shorter is in all sorts of text.
_SHORTEST_DECLARED, _SHORTEST_GUESSED, _SHORTEST_LINE = 4, 6, 12

_held_elsewhere: set[str] = set()


def is_secret(name: str, value: str) -> bool:
    """Guesses from its name and value whether an environment variable is a secret."""
    name, value = name.upper(), value.strip()
    if _SWITCH.fullmatch(value) or name in ("PWD", "OLDPWD", DECLARED_NAMES):
        return False
    if _CERTAIN.search(name) or _PASSWORD.search(name):
        return True
    return bool(_LIKELY.search(name)) and not (_OF_ANOTHER_KIND.search(name) or _NUMBER.fullmatch(value))


def declare_secret(name: str) -> str:
    """Hides the variable's value from now on: here, in child processes and in jobs. Gives the name, as a validator."""
    if name not in (names := declared_names()):
        os.environ[DECLARED_NAMES] = " ".join([*names, name])
    return name


def declared_names() -> list[str]:
    return os.environ.get(DECLARED_NAMES, "").split()


def hide_values(values: Iterable[str]) -> None:
    """For secrets that this process knows of, and that are not in its environment."""
    _held_elsewhere.update(values)


def has_token(text: str) -> bool:
    """Whether the text has a URL with a token in its query."""
    return bool(_IN_A_QUERY.search(text))


def without_credentials(text: str) -> str:
    """Removes the user and password from each URL in the text, and hides a token in its query."""
    text, found = re.sub(r"://[^/\s]*@", "://", text), 1
    while found:
        text, found = _IN_A_QUERY.subn(rf"\1{HIDDEN}", text)
    return text


def without_secrets(text: str) -> str:
    """Also hides the value of each variable that is declared a secret, or whose name says that it is one."""
    # The environment can change at any time, so it is the cache's key. Decoding it would take most of a call's time.
    environment = tuple(getattr(os.environ, "_data", os.environ).items())
    secrets = _secrets(environment, frozenset(_held_elsewhere))
    values = (each for each in secrets if not (each.startswith("/") and os.path.lexists(each)))  # not a secret's file
    for spelling in sorted({each for value in values for each in _spellings(value)}, key=len, reverse=True):
        if _SHORT_WORD.fullmatch(spelling):  # a Secret also holds values such as `prod`, which `product` begins with
            text = re.sub(rf"\b{spelling}\b", HIDDEN, text, flags=re.ASCII)
        else:
            text = text.replace(spelling, HIDDEN)
    return without_credentials(text)


@lru_cache(maxsize=1)
def _secrets(environment: tuple[tuple[bytes, bytes], ...], held_elsewhere: frozenset[str]) -> set[str]:
    variables = {os.fsdecode(name): os.fsdecode(value).strip() for name, value in environment}
    declared = {value.strip() for value in held_elsewhere}
    declared |= {variables.get(name, "") for name in variables.get(DECLARED_NAMES, "").split()}
    guessed = {value for name, value in variables.items() if len(value) >= _SHORTEST_GUESSED and is_secret(name, value)}
    return guessed | {value for value in declared if len(value) >= _SHORTEST_DECLARED and not _SWITCH.fullmatch(value)}


@cache
def _spellings(value: str) -> set[str]:
    """As it is, as errors and URLs quote it, and line by line, which is how logs are read."""
    lines = {line.strip() for line in value.splitlines() if len(line.strip()) >= _SHORTEST_LINE}
    in_a_url = quote(value, safe="", errors="surrogateescape")
    return {value, repr(value)[1:-1], json.dumps(value)[1:-1], in_a_url, *lines}
