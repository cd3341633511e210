"""Everything that decides a grade, for fingerprints: when it changes, stored grades are not reused."""

from collections.abc import Mapping
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from reprise.artifacts.files.digests import digest_of
from reprise.artifacts.files.user_code import UserFunction
from reprise.artifacts.recipe.sections.reward import Reward

_PACKAGE = Path(__file__).parents[2]
_GRADING_CODE = (
    "engines/rewards/**/*.py",
    "artifacts/data/parsing/boxes.py",
    "artifacts/data/parsing/code_tests.py",
    "artifacts/data/parsing/unit_tests.py",
    "artifacts/recipe/sections/reward.py",  # the options' defaults, and which part grades which data source
)
_GRADES_NOTHING = [f"engines/rewards/{name}.py" for name in ("grader", "identity", "worker", "workers")]
_DECIDES_NOTHING = {"label", "token_variable", "requests_per_minute"}


def reward_identity(reward: Reward, functions: Mapping[str, UserFunction] | None = None) -> dict[str, Any]:
    """JSON. Only `code` changes with an upgrade of Reprise, since settings at their defaults are left out.

    `functions` are the user's, by reference, if their source has been read already.
    """
    parts = []
    for part in reward.all_parts.values():
        settings = part.model_dump(mode="json", exclude=_DECIDES_NOTHING, exclude_defaults=True)
        if part.is_users:
            settings["name"] = ((functions or {}).get(part.name) or UserFunction.parse(part.name)).identity
        parts.append(settings)
    return {"parts": parts, "code": _code_digest()}


def grading_files() -> list[str]:
    """The source files that decide a grade, by their paths within the package."""
    found = {file.relative_to(_PACKAGE).as_posix() for pattern in _GRADING_CODE for file in _PACKAGE.glob(pattern)}
    return sorted(found.difference(_GRADES_NOTHING))


@cache
def _code_digest() -> str:
    sources = [(_PACKAGE / name).read_text(encoding="utf-8") for name in grading_files()]
    return digest_of([version("math-verify"), *sources])[:12]
