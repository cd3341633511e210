"""Plans for all phases of a recipe, which share one pool."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from typing import Any

from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.schema import Recipe
from reprise.engines.planning.job import Change, Job, as_overrides, is_shared


@contextmanager
def in_phase(name: str) -> Iterator[None]:
    """An InputError then says which phase it is about."""
    try:
        yield
    except InputError as error:
        if not name:
            raise
        raise InputError(f"In the phase `{name}`: {error}", error.log) from None


def jobs_of(recipe: Recipe) -> dict[str, Job]:
    """By the name of each phase."""
    jobs = {}
    for number, (name, phase) in enumerate(recipe.each_phase().items()):
        with in_phase(name):
            jobs[name] = Job.of(phase, phase=number if name else None)
    return jobs


def changes_for(jobs: Mapping[str, Job], search: Callable[[Job], Change | None]) -> dict[str, Change | None]:
    """Each that is found has the same keys of the pool, with the most that any phase needs."""
    found: dict[str, Change | None] = {}
    for name, job in jobs.items():
        with in_phase(name):
            found[name] = search(job)
    recipes = [jobs[name].changed(change).recipe for name, change in found.items() if change is not None]
    shared: dict[str, Any] = {}
    for key in dict.fromkeys(key for change in found.values() for key in change or () if is_shared(key)):
        shared[key] = max(_value(recipe, key) for recipe in recipes)
    return {
        name: None if change is None else jobs[name].differing({**change, **shared}) for name, change in found.items()
    }


def overrides_for(jobs: Mapping[str, Job], changes: Mapping[str, Change | None]) -> list[str]:
    words = (word for name, change in changes.items() for word in as_overrides(change or {}, jobs[name].phase))
    return list(dict.fromkeys(words))


def _value(recipe: Any, key: str) -> Any:
    return reduce(getattr, key.split("."), recipe) or 0
