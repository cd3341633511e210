"""Where a build downloads from, and its log, which shows none of the credentials for that."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from reprise.artifacts.errors import EngineError, TransientError
from reprise.artifacts.recipe.image import Mirror
from reprise.artifacts.redaction import without_secrets
from reprise.engines.system.processes import last_error

# JOINED: Where a build downloads from: the recipe's mirrors, and the user's own settings of pip and uv.
OWN_SOURCES = ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_INDEX", "UV_FIND_LINKS", "UV_TORCH_BACKEND")


def uv_environment(environment: Mapping[str, str]) -> dict[str, str]:
    """uv does not read pip's variables. Its own win where both are set."""
    translated = {}
    if environment.get("PIP_INDEX_URL") and "UV_INDEX_URL" not in environment:
        translated["UV_DEFAULT_INDEX"] = environment["PIP_INDEX_URL"]
    if environment.get("PIP_EXTRA_INDEX_URL") and "UV_EXTRA_INDEX_URL" not in environment:
        translated["UV_INDEX"] = environment["PIP_EXTRA_INDEX_URL"]
    if environment.get("PIP_FIND_LINKS"):
        translated["UV_FIND_LINKS"] = ",".join(environment["PIP_FIND_LINKS"].split())
    return {**translated, **environment}


def index_variables(indexes: Sequence[str]) -> dict[str, str]:
    """uv tries the default index last."""
    if not indexes:
        return {}
    return {"UV_DEFAULT_INDEX": indexes[-1], **({"UV_INDEX": " ".join(indexes[:-1])} if indexes[:-1] else {})}


def mirror_for(address: str, mirrors: Sequence[Mirror]) -> Mirror | None:
    """The one with the longest match, as git chooses."""
    return max((each for each in mirrors if address.startswith(each.of)), key=lambda each: len(each.of), default=None)


def mirrored(address: str, mirrors: Sequence[Mirror]) -> str:
    mirror = mirror_for(address, mirrors)
    return mirror.at + address.removeprefix(mirror.of) if mirror else address


def git_variables(mirrors: Sequence[Mirror]) -> dict[str, str]:
    """git itself rewrites the addresses, so that submodules and git+https requirements follow."""
    rules = [mirror for mirror in mirrors if "://" in mirror.of]
    variables = {"GIT_CONFIG_COUNT": str(len(rules))} if rules else {}
    for index, mirror in enumerate(rules):
        variables |= {f"GIT_CONFIG_KEY_{index}": f"url.{mirror.at}.insteadOf", f"GIT_CONFIG_VALUE_{index}": mirror.of}
    return variables


# JOINED: The log of a build.
BUILD_SECONDS = 6 * 3600
"""Kernels take hours to compile on a small machine."""
# BuildKit puts the step and the time before each line.
_STEP_PREFIX = re.compile(r"^#\d+ \d+\.\d+ ", re.MULTILINE)
# What a command says, as opposed to the tool's own last word, which only repeats the command.
_CAUSE = re.compile(
    r"^(?:(?:error|ERROR|fatal|E|curl): (?!failed to (?:solve|build): .*process )|\s*\u00d7 |[\w.]+Error: )"
    r".*(?:\n +\S.*)*",
    re.MULTILINE,
)
_NETWORK_FAULT = re.compile(
    r"timed out|(?:i/o|handshake) timeout|connection reset|temporary failure|too many requests|bad gateway"
    r"|service unavailable|gateway time-?out|returned error: (?:429|50[234])",
    re.IGNORECASE,
)


@contextmanager
def scrubbed(log: Path) -> Iterator[None]:
    """Installers hide passwords themselves, but a package's own build script may print an index's URL."""
    log.parent.mkdir(parents=True, exist_ok=True)
    log.write_bytes(b"")
    try:
        yield
    finally:
        log.write_text(without_secrets(log.read_text("utf-8", "replace")), "utf-8")


def build_error(problem: str, log: Path) -> EngineError:
    cause = _cause(log)
    return (TransientError if _NETWORK_FAULT.search(cause) else EngineError)(f"{problem}: {cause}", log)


def _cause(log: Path) -> str:
    text = _STEP_PREFIX.sub("", "\n".join(log.read_text("utf-8", "replace").splitlines()[-150:]))
    causes = _CAUSE.findall(text)
    return " ".join((causes[-1] if causes else last_error(log)).split())[:1000]
