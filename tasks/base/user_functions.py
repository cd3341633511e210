"""The user's own reward, loss, advantage, episode and agent: identified by source, copied, and tried first."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from reprise.artifacts.files.atomic import write_text
from reprise.artifacts.files.digests import digest_of
from reprise.artifacts.files.user_code import UserFunction
from reprise.artifacts.recipe.schema import Recipe
from reprise.artifacts.recipe.sections.base import Section
from reprise.engines.agents.host import ORIGIN
from reprise.engines.jobs.dry_run_process import run_trial
from reprise.engines.rewards.identity import reward_identity
from reprise.engines.rl.methods import Method

_AGENT = ("rollout", "agent")


class UserFunctions:
    """The functions that the given sections of a recipe name. Their source is read once, when this is made."""

    def __init__(self, recipe: Recipe, sections: tuple[str, ...] = ("algorithm", "reward", "rollout")) -> None:
        references = {
            ("algorithm", key): reference
            for key, reference in Method.of(recipe.algorithm, recipe.rollout).user_functions.items()
        }
        references |= {("reward", key): part.name for key, part in recipe.reward.all_parts.items() if part.is_users}
        if recipe.rollout.episode is not None:
            references["rollout", "episode"] = recipe.rollout.episode
        if recipe.rollout.agent.function:
            references[_AGENT] = recipe.rollout.agent.function
        self._recipe = recipe
        self._sections = sections
        self._functions = {
            place: UserFunction.parse(each) for place, each in references.items() if place[0] in sections
        }

    def identities(self, section: str) -> dict[str, Any]:
        found: dict[str, Any] = {key: each.identity for (own, key), each in self._functions.items() if own == section}
        if section == "rollout" and (agent := self._recipe.rollout.agent).is_set:
            settings = agent.model_dump(mode="json", include={"command", "version", "max_prompt_tokens"})
            found["agent"] = {"function": found.get("agent"), **settings}
        return found

    def reward_identity(self) -> dict[str, Any]:
        parts = self._recipe.reward.all_parts
        read = {parts[key].name: each for (section, key), each in self._functions.items() if section == "reward"}
        return reward_identity(self._recipe.reward, read)

    @property
    def has_unversioned_reward(self) -> bool:
        """Nothing tells when a service or an installed function changes, so its earlier grades cannot be trusted."""
        agent = self._recipe.rollout.agent
        if agent.is_set and agent.version is None:  # its prompts and tools may lie outside its source
            return True
        return any(
            part.version is None and (part.is_a_service or (part.is_users and not self._functions["reward", key].root))
            for key, part in self._recipe.reward.all_parts.items()
        )

    def frozen(self, stage_folder: Path) -> Recipe:
        """Copies them to the folder, and gives a recipe that names the copies. Those of one folder share a copy."""
        recipe, roots = self._recipe, list(dict.fromkeys(function.root for function in self._functions.values()))
        for (section, key), function in self._functions.items():
            folder = stage_folder / "code" / str(roots.index(function.root))
            reference = function.copy_to(folder)
            settings: Section
            if section == "reward":
                settings = recipe.reward.renamed(key, reference)
            elif (section, key) == _AGENT:
                if function.root:
                    write_text(folder / ORIGIN, str(function.root))
                agent = recipe.rollout.agent.model_copy(update={"function": reference})
                settings = recipe.rollout.model_copy(update={key: agent})
            else:
                settings = getattr(recipe, section).model_copy(update={key: reference})
            recipe = recipe.model_copy(update={section: settings})
        return recipe

    def require_working(self, stage_folder: Path, python: Path, code: Path, log: Path) -> None:
        """Only a local pool's environment is on this machine. On other pools, the train job tries them first."""
        has_service = any(part.is_a_service or part.name == "code" for part in self._recipe.reward.all_parts.values())
        if (self._functions or has_service or self._recipe.rollout.agent.is_set) and self._recipe.pool.is_local:
            run_trial(python, self.frozen(stage_folder), self._sections, log, {"PYTHONPATH": str(code)})


def functions_digest(phases: Iterable[UserFunctions]) -> str:
    return digest_of([own.identities(section) for own in phases for section in ("algorithm", "reward", "rollout")])
