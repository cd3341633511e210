"""The recipe: all the settings of a run. Its larger sections are in sections/."""

import math
import re
from pathlib import PurePath
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator

from reprise.artifacts.files.model_files import split_revision
from reprise.artifacts.recipe.phases import PHASE_SECTIONS, require_phases, settings_of, with_sft_defaults
from reprise.artifacts.recipe.retired import without_retired
from reprise.artifacts.recipe.sections.algorithm import Algorithm
from reprise.artifacts.recipe.sections.base import Count, Section
from reprise.artifacts.recipe.sections.data import Data, Source
from reprise.artifacts.recipe.sections.evaluation import Eval, Promote, Validation
from reprise.artifacts.recipe.sections.image import Image
from reprise.artifacts.recipe.sections.pool import Pool
from reprise.artifacts.recipe.sections.reward import Reward
from reprise.artifacts.recipe.sections.rollout import Placement, Rollout
from reprise.artifacts.recipe.sections.train import NO_STEP_LIMIT, Parallel, Train

Precision = Literal["float32", "bfloat16"]
_DEFAULT_RL_STEPS, _DEFAULT_SFT_EPOCHS = 100, 3


class Model(Section):
    """The model that training starts from."""

    path: str = Field(min_length=1)
    """A Hugging Face model: a local folder, or a hub name written as `NAME` or `NAME@REVISION`. A run pins the commit
    that it first finds."""
    chat_template: str | None = Field(default=None, min_length=1)
    """A file with a Jinja chat template to use in place of the model's own, like TRL's `chat_template_path`. It holds
    for training and for the evaluation of the starting model, and the exported model has it. It adds no tokens."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """The dtype that the trainer and the generators compute in. `auto` is the fastest on the accelerator. Master
    weights and optimizer state are always float32."""
    start_from: Literal["base", "champion"] = "base"
    """`base` starts from `model.path`. `champion` continues from the best model in the registry, and from `model.path`
    while there is none."""


class Alarms(Section):
    """Thresholds for the alarms that watch training. Some only warn, and others stop the run."""

    max_gap: float = Field(default=0.5, gt=0)
    """The alarm `gap` is raised when the metric `logprob_gap` is above this. That metric is the mean difference between
    the trainer's and the generator's log-probability of a token. It only warns, unless the step was fully on-policy:
    the two engines then disagree under the same weights, and the run stops."""
    min_entropy: float = Field(default=0.01, ge=0)
    """The alarm `low_entropy` is raised when the policy's mean entropy is below this, in nats. It only warns, unless
    no group's rewards differ any more and nothing has been gained: the run then stops with `entropy_collapse`."""
    collapse_share: float = Field(default=0.5, gt=0, le=1)
    """RL stops with a reward collapse when the reward has fallen from its best by this share, beyond what noise
    explains."""
    no_signal_steps: Count = 5
    """RL stops if the rewards within every group were equal in this many steps from the start, since it then has
    nothing to learn from."""
    stall_seconds: float = Field(default=900.0, gt=0)
    """The alarm `stall` is raised when a step takes longer than this many seconds. It only warns."""


class Recovery(Section):
    """Fault tolerance: how often failed processes and stages are started again."""

    trainer_restarts: int = Field(default=2, ge=0)
    """How many times training may restart from its newest checkpoint after a trainer rank dies, or after a
    node is lost with the rollouts of the step under way."""
    generator_restarts: int = Field(default=5, ge=0)
    """How many times a failed generator replica may be replaced before the stage fails."""
    generator_timeout_seconds: Count | None = None
    """A replica that does not respond for this many seconds is killed and replaced. It must cover one load of the
    weights from disk. Null means a sixth of `pool.timeout_seconds`."""
    retries: int = Field(default=8, ge=0)
    """How many times a stage is retried when a service such as MLflow cannot be reached. The waits are 2, 4, 8 seconds
    and so on, up to 5 minutes. Other failures are not retried."""
    preemptions: int = Field(default=20, ge=0)
    """How many times a run waits for its pool again, and goes on from its newest checkpoint, after Kubernetes has taken
    pods away from it."""
    cancel_seconds: int = Field(default=600, ge=0)
    """How long a cancelled run may take to finish its step and save a checkpoint, in seconds. A second Ctrl-C ends the
    wait."""

    def generator_seconds(self, pool_seconds: int) -> int:
        """A batch's deadline must cover finding a frozen replica, replacing it, and generating again."""
        return self.generator_timeout_seconds or math.ceil(pool_seconds / 6)


class Convert(Section):
    """The export of the trained checkpoint as a Hugging Face model."""

    check_with: Literal["auto", "transformers", "generator"] = "auto"
    """What loads the export to check that its log-probabilities match the trainer's. `auto` uses transformers if twice
    the model fits in free memory, and the generator otherwise."""


class Storage(Section):
    """A copy of each export outside the workspace, from which other machines load the model."""

    uri: str | None = Field(default=None, pattern=r"^s3://[a-z0-9][a-z0-9.-]+(/[^?#@]*)?$")
    """Where exports and stage manifests are copied, as `s3://BUCKET/FOLDER`."""
    mlflow: bool | None = None
    """Without `storage.uri`, copies each export to the artifacts of its MLflow run. Null does so unless the MLflow
    server is the workspace's own."""


class Retention(Section):
    """How long `reprise gc` keeps the checkpoints, rollouts and exports of completed runs."""

    runs: int = Field(default=10, ge=0)
    """The number of newest completed runs that `reprise gc` keeps whole. A run is pruned only when it is past both this
    and `retention.days`."""
    days: float = Field(default=30, ge=0)
    """`reprise gc` also keeps every run that ended fewer than this many days ago."""


class Recipe(Section):
    """All the settings of a run. Only `model`, `data` and `eval` are required."""

    seed: int = Field(default=0, ge=0, lt=2**31)
    """The random seed for the order of prompts and for sampling."""
    model: Model
    data: Data
    reward: Reward = Reward()
    algorithm: Algorithm = Algorithm()
    train: Train = Train()
    rollout: Rollout = Rollout()
    validation: Validation = Validation()
    phases: tuple[dict[str, Any], ...] = ()
    """Training phases that run in order, such as SFT and then RL, each from the model of the one before. Each has a
    `name`, and can override keys of `data`, `reward`, `algorithm`, `train`, `rollout`, `validation`, `placement` and
    `alarms`. An empty list trains once."""
    placement: Placement = Placement()
    alarms: Alarms = Alarms()
    recovery: Recovery = Recovery()
    image: Image = Image()
    pool: Pool = Pool()
    convert: Convert = Convert()
    eval: Eval
    promote: Promote = Promote()
    storage: Storage = Storage()
    retention: Retention = Retention()
    accelerators: dict[str, dict[str, Any]] = Field(default={})
    """Settings that apply on one type of device only, as in `{npu: {pool: {network_interface: bond0}}}`. The entry that
    `pool.accelerator` names overrides the rest of its file."""

    @model_validator(mode="before")
    @classmethod
    def _add_sft_defaults(cls, settings: Any) -> Any:
        return with_sft_defaults(settings) if isinstance(settings, dict) and not settings.get("phases") else settings

    @field_validator("phases")
    @classmethod
    def _check_phases(cls, phases: tuple[dict[str, Any], ...]) -> tuple[dict[str, Any], ...]:
        require_phases(phases)
        return phases

    def phase(self, index: int) -> "Recipe":
        """One phase, as a recipe without phases."""
        shared = self.model_dump(mode="json", exclude_defaults=True, exclude={"phases"})
        return Recipe.model_validate(settings_of(self.phases[index], shared))

    def each_phase(self) -> dict[str, "Recipe"]:
        """The phases by name, in order. A recipe without phases is one phase, whose name is empty."""
        return {each["name"]: self.phase(index) for index, each in enumerate(self.phases)} or {"": self}

    def resolved(self) -> "Recipe":
        """The same recipe, with every phase written out in full, and the last one's settings at the top."""
        if not self.phases:
            return self
        phases = self.each_phase()
        in_full = [
            {"name": name, **each.model_dump(mode="json", include=set(PHASE_SECTIONS))} for name, each in phases.items()
        ]
        return phases[self.phases[-1]["name"]].model_copy(update={"phases": tuple(in_full)})

    @property
    def sources(self) -> tuple[Source, ...]:
        """The data sources of all phases, and the evaluation sets."""
        own = (source for each in self.each_phase().values() for source in (*each.data.sources, *each.validation.sets))
        return tuple(dict.fromkeys((*own, *self.eval.sets)))

    @property
    def teachers(self) -> list[str]:
        """The teacher models of all phases."""
        return list(dict.fromkeys(path for each in self.each_phase().values() if (path := each.algorithm.teacher.path)))

    @property
    def rows_per_step(self) -> int:
        return self.train.batch_size if self.algorithm.is_supervised else self.rollout.prompts

    def steps_for(self, rows: int) -> int:
        """The last step on so many training rows, unless the time budget or validation ends the run sooner."""
        steps, epochs = self.train.steps, self.train.epochs
        if not (steps or epochs or self.train.max_minutes):
            steps, epochs = (None, _DEFAULT_SFT_EPOCHS) if self.algorithm.is_supervised else (_DEFAULT_RL_STEPS, None)
        limits = [steps, epochs and math.ceil(round(epochs * rows / self.rows_per_step, 6))]
        return max(1, int(min((each for each in limits if each is not None), default=NO_STEP_LIMIT)))

    def with_steps(self, rows: int) -> "Recipe":
        return self.model_copy(update={"train": self.train.model_copy(update={"steps": self.steps_for(rows)})})

    @property
    def registered_name(self) -> str:
        name, _ = split_revision(self.model.path)
        return self.promote.name or re.sub(r"[^\w.-]+", "-", PurePath(name).name) + "-rl"

    def without_training(self) -> "Recipe":
        """The recipe for a run that only evaluates. Its pool has just enough devices for the generators."""
        if self.phases:
            return self.phase(-1).without_training()
        sizes, nodes = self.rollout.sizes(self.rollout.replicas), min(self.pool.nodes, self.rollout.replicas)
        per_node = max(sum(sizes[node::nodes]) for node in range(nodes))
        return self.model_copy(
            update={
                "train": Train(backend=self.train.backend, parallel=Parallel(data=nodes * per_node)),
                "placement": Placement(colocate=True),
                "algorithm": Algorithm() if self.algorithm.is_supervised else self.algorithm,
                "validation": Validation(),
                "pool": self.pool.model_copy(update={"nodes": nodes, "spare_devices": 0}),
            }
        )

    @property
    def eval_new_tokens(self) -> int:
        return self.eval.max_new_tokens or self.rollout.max_new_tokens


StoredRecipe = Annotated[Recipe, BeforeValidator(without_retired)]
"""The type of a recipe in a stored document, which may have keys that have since been retired."""
