"""Everything that decides a grade, for fingerprints."""

from collections.abc import Mapping
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from reprise.artifacts.files.digests import digest_of
from reprise.artifacts.files.user_code import UserFunction
from reprise.artifacts.recipe.reward import Reward

_MODULES_THAT_GRADE_NOTHING = ("golds", "grader", "identity", "worker")


def reward_identity(reward: Reward, functions: Mapping[str, UserFunction] | None = None) -> dict[str, Any]:
    """JSON. Only `code` changes with an upgrade of Reprise, since settings at their defaults are left out.

    `functions` are the user's, by reference, if their source has been read already.
    """
    parts = []
    for part in reward.all_parts.values():
        settings = part.model_dump(mode="json", exclude={"label", "token_variable"}, exclude_defaults=True)
        if part.is_users:
            settings["name"] = ((functions or {}).get(part.name) or UserFunction.parse(part.name)).identity
        parts.append(settings)
    return {"parts": parts, "code": _code_digest()}


@cache
def _code_digest() -> str:
    files = [
        file for file in sorted(Path(__file__).parent.rglob("*.py")) if file.stem not in _MODULES_THAT_GRADE_NOTHING
    ]
    return digest_of([version("math-verify"), *(file.read_text(encoding="utf-8") for file in files)])[:12]
