"""All that a plan is made from: a recipe's phases, its models' sizes, and the memory that its devices have."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any, TypeVar

from reprise.artifacts.errors import InputError
from reprise.artifacts.files.model_files import locate_model
from reprise.artifacts.recipe.phases import PHASE_SECTIONS
from reprise.artifacts.recipe.schema import Recipe
from reprise.artifacts.recipe.sections.base import Section
from reprise.artifacts.recipe.sections.pool import Pool
from reprise.artifacts.recipe.sections.train import NO_STEP_LIMIT
from reprise.engines.accelerators import find_accelerator, host_accelerator
from reprise.engines.accelerators.base import Accelerator
from reprise.engines.inference.backends import GENERATORS, Backend
from reprise.engines.inference.base import fixed_cache_tokens
from reprise.engines.models.param_count import ParamCount, UncountableError, count_parameters
from reprise.engines.planning.rules import longest_response, precision_of, require_layouts
from reprise.engines.pools.placement import require_useful_ref_workers
from reprise.engines.rl.methods import Method
from reprise.engines.trainers.backends import TRAINERS
from reprise.engines.trainers.memory.footprint import GIB, TrainerMemory, Workload
from reprise.engines.trainers.trainer_backend import TrainerBackend

Change = Mapping[str, Any]
"""New values, by their dotted keys."""
SectionT = TypeVar("SectionT", bound=Section)


@dataclass(frozen=True)
class Job(Workload):
    """One phase of a recipe, with the memory that its devices have."""

    memory: int | None
    """The bytes of one device. If the devices are the host's processors, it is the host's memory, which they share."""
    held_out_tokens: int
    """The longest prompt of validation and evaluation, if it is known. No limit of the recipe holds for those."""
    steps: int
    """The most steps that it can make."""
    phase: int | None
    """Its number in the recipe's `phases`."""

    @classmethod
    def of(
        cls,
        recipe: Recipe,
        *,
        prompt_tokens: int = 0,
        example_tokens: int = 0,
        held_out_tokens: int = 0,
        rows: int = 0,
        trains: bool = True,
        folders: Sequence[Path] = (),
        phase: int | None = None,
    ) -> "Job":
        """Raises InputError for a model that the back end cannot train, and UncountableError for one not known.

        The counts are the training set's, and 0 stands for the most that the recipe allows. `example_tokens` is for
        SFT, with its validation rows. `folders` are the model's and the teacher's, if they have been found already.
        """
        accelerator, teacher = find_accelerator(recipe.pool.accelerator), trains and recipe.algorithm.teacher.path
        folders = folders or [_config_folder(path) for path in (recipe.model.path, teacher) if path]
        for folder in folders if trains else ():
            TRAINERS[recipe.train.backend].read_model(folder)
        model = count_parameters(folders[0])
        prompt_tokens = prompt_tokens or recipe.data.max_prompt_tokens
        if not recipe.algorithm.is_supervised:
            prompt_tokens = recipe.rollout.longest_prompt(prompt_tokens)
            example_tokens = prompt_tokens + recipe.rollout.max_new_tokens
        elif not example_tokens:
            example_tokens = min(prompt_tokens + recipe.data.max_response_tokens, model.config.max_positions)
        return cls(
            recipe=recipe,
            model=model,
            reference=_teacher(folders[1]) if teacher else model,
            accelerator=accelerator,
            precision=precision_of(recipe, accelerator),
            method=Method.of(recipe.algorithm, recipe.rollout),
            memory=_memory_of(recipe.pool, accelerator),
            prompt_tokens=prompt_tokens,
            example_tokens=max(2, example_tokens),
            held_out_tokens=held_out_tokens,
            steps=recipe.steps_for(rows or NO_STEP_LIMIT),
            trains=trains,
            phase=phase,
        )

    @property
    def trainer(self) -> TrainerBackend:
        return TRAINERS[self.recipe.train.backend]

    @property
    def trainer_memory(self) -> TrainerMemory:
        return self.trainer.memory(self)

    @property
    def generator(self) -> Backend:
        return GENERATORS[self.recipe.rollout.backend]

    @property
    def colocates(self) -> bool:
        return self.recipe.placement.colocate and not self.is_supervised

    @property
    def longest_response(self) -> int:
        return longest_response(self.recipe, self.held_out_tokens)

    @property
    def cache_tokens(self) -> int | None:
        """None if the KV cache takes free memory."""
        return fixed_cache_tokens(self.recipe.rollout.cache_tokens, self.accelerator, self.longest_response)

    @property
    def per_host(self) -> int:
        return self.accelerator.model(self.recipe.pool.device).per_host

    def model_of(self, worker: str) -> ParamCount:
        """The model that `placement.reference` or `placement.old_policy` holds."""
        return self.reference if worker == "reference" else self.model

    def require_layouts(self) -> None:
        recipe = self.recipe
        require_layouts(recipe, self.model.config, self.reference.config, self.accelerator, self.trains)
        require_useful_ref_workers(recipe.placement, self.method, recipe.train.updates_per_step)
        if self.sync == "broadcast" and recipe.placement.colocate:
            self.accelerator.require_ipc()

    def differing(self, change: Change) -> dict[str, Any]:
        """The part of a change that the recipe does not have already."""
        return {key: value for key, value in change.items() if _value(self.recipe, key) != value}

    def changed(self, change: Change) -> "Job":
        recipe = self.recipe
        for key, value in change.items():
            recipe = _with(recipe, key.split("."), value)
        return replace(self, recipe=recipe if self.trains else recipe.without_training())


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
    """Runs a search for each phase. Since phases share a pool, its keys get the most that any of them needs."""
    found: dict[str, Change | None] = {}
    for name, job in jobs.items():
        with in_phase(name):
            found[name] = search(job)
    recipes = [jobs[name].changed(change).recipe for name, change in found.items() if change is not None]
    shared: dict[str, Any] = {}
    for key in dict.fromkeys(key for change in found.values() for key in change or () if is_shared(key)):
        shared[key] = max(_value(recipe, key) or 0 for recipe in recipes)
    return {
        name: None if change is None else jobs[name].differing({**change, **shared}) for name, change in found.items()
    }


def overrides_for(jobs: Mapping[str, Job], changes: Mapping[str, Change | None]) -> list[str]:
    words = (word for name, change in changes.items() for word in as_overrides(change or {}, jobs[name].phase))
    return list(dict.fromkeys(words))


def as_overrides(change: Change, phase: int | None = None) -> list[str]:
    """A change as words for the command line. They leave the other phases' own settings as they are."""
    values = {key: value[0] if isinstance(value, tuple) else value for key, value in change.items()}
    prefix = "" if phase is None else f"phases.{phase}."
    return [f"{'' if is_shared(key) else prefix}{key}={str(value).lower()}" for key, value in values.items()]


def is_shared(key: str) -> bool:
    """Whether all phases share this key, as they do the pool's."""
    return key.partition(".")[0] not in PHASE_SECTIONS


def _memory_of(pool: Pool, accelerator: Accelerator) -> int | None:
    listed = accelerator.model(pool.device).memory_gib  # also refuses a device that is not known
    gib = pool.memory_gib or listed
    if not gib and accelerator.torch_device == host_accelerator().torch_device:
        gib = host_accelerator().detect()[0].memory_gib if pool.is_local else pod_limit_gib(pool)
    return int(gib * GIB) if gib else None


def pod_limit_gib(pool: Pool) -> int | None:
    """A pod's memory limit on Kubernetes. A request alone limits nothing."""
    return pool.kubernetes.worker_memory_gib if pool.kubernetes.limits else None


def _config_folder(path: str) -> Path:
    """`locate_model` would ask a local folder for its weights too."""
    is_there = Path(path).is_absolute() and (Path(path) / "config.json").is_file()
    return Path(path) if is_there else locate_model(path, config_only=True)


def _teacher(folder: Path) -> ParamCount:
    try:
        return count_parameters(folder)
    except UncountableError as reason:
        raise UncountableError(f"for the teacher, {reason}") from None


def _with(section: SectionT, key: list[str], value: Any) -> SectionT:
    first, *rest = key
    return section.model_copy(update={first: _with(getattr(section, first), rest, value) if rest else value})


def _value(recipe: Any, key: str) -> Any:
    return reduce(getattr, key.split("."), recipe)
