"""Every recipe key, with its default and its limits."""

import math
import re
from pathlib import PurePath
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from reprise.artifacts.files.model_files import split_revision
from reprise.artifacts.recipe.data import Data as Data
from reprise.artifacts.recipe.data import Source as Source
from reprise.artifacts.recipe.evaluation import Eval, Promote, Validation
from reprise.artifacts.recipe.image import Image as Image
from reprise.artifacts.recipe.phases import PHASE_SECTIONS, require_phases, settings_of, with_sft_defaults
from reprise.artifacts.recipe.pool import Pool as Pool
from reprise.artifacts.recipe.reward import Reward as Reward
from reprise.artifacts.recipe.section import Count, RawSettings, Section, Share


# JOINED: The recipe's `storage` and `retention` sections.
class Storage(Section):
    uri: str | None = Field(
        default=None,
        pattern=r"^s3://[a-z0-9][a-z0-9.-]+(/[^?#@]*)?$",
        description="Exports and manifests are copied here, as s3://BUCKET/FOLDER.",
    )


class Retention(Section):
    runs: int = Field(default=10, ge=0, description="`reprise gc` leaves this many of the newest finished runs whole.")
    days: float = Field(default=30, ge=0, description="It also leaves every run that ended less than this long ago.")


# JOINED: Every recipe key, with its default and its limits.
Precision = Literal["float32", "bfloat16"]
Estimator = Literal["k1", "k2", "k3"]
LossAverage = Literal["sequence", "token", "constant"]
CorrectionMode = Literal["in_ratio", "truncate", "mask", "none"]

NO_STEP_LIMIT = 10**9
"""The steps of a run that only its time budget ends."""
_USUAL_RL_STEPS, _USUAL_SFT_EPOCHS = 100, 3


class Model(Section):
    path: str = Field(
        min_length=1, description="A Hugging Face model: a folder, or on the hub `NAME` or `NAME@REVISION`."
    )
    precision: Literal["auto", "float32", "bfloat16"] = Field(
        default="auto", description="What both engines compute in. `auto` is the accelerator's fastest."
    )
    start_from: Literal["base", "champion"] = Field(
        default="base", description="`champion` trains the registry's champion further, once there is one."
    )


class Kl(Section):
    coefficient: float | None = Field(
        default=None, ge=0, description="Weight of the divergence from the starting model. Null or 0 is none."
    )
    estimator: Estimator | None = Field(default=None, description="The default is `k3` in the loss, `k1` in rewards.")
    applied_to: Literal["loss", "reward"] | None = Field(default=None, description="Where the penalty goes.")


class Teacher(Section):
    path: str | None = Field(default=None, min_length=1, description="A model with the same tokenizer, to learn from.")
    coefficient: float = Field(
        default=1.0, gt=0, description="A token's advantage gains this times its log-probability's lead in the teacher."
    )


class Correction(Section):
    mode: CorrectionMode | None = Field(
        default=None, description="How the gap between generator and trainer is corrected."
    )
    level: Literal["token", "sequence"] = Field(
        default="token", description="Whether a token is weighted by its own ratio or by its whole answer's."
    )
    low: float = Field(default=0.0, ge=0, le=1, description="The lower bound of `truncate` and `mask`.")
    high: float = Field(default=2.0, ge=1, description="The upper bound of `truncate` and `mask`.")


class DynamicSampling(Section):
    enabled: bool | None = Field(default=None, description="Replaces each group whose rewards are all equal.")
    window: Count = Field(default=500, description="The latest groups, which `min_usable` looks at.")
    min_usable: float = Field(default=0.02, gt=0, le=1, description="The stage fails if a smaller share is usable.")


class Algorithm(Section):
    name: Literal["grpo", "dapo", "dr_grpo", "gspo", "cispo", "rloo", "reinforce_pp", "distil", "sft"] = Field(
        default="grpo", description="The algorithm, which gives each null key of this section its value."
    )
    advantage: str | None = Field(default=None, description="A built-in advantage, or yours as `module:function`.")
    loss: str | None = Field(default=None, description="A built-in loss, or yours as `module:function`.")
    clip_low: float | None = Field(default=None, ge=0, le=1, description="The ratio is clipped at 1 minus this.")
    clip_high: float | None = Field(default=None, ge=0, description="The ratio is clipped at 1 plus this.")
    dual_clip: float | None = Field(
        default=None, gt=1, description="If set, the most that the ratio counts where the advantage is negative."
    )
    loss_average: LossAverage | None = Field(default=None, description="What has equal weight in the loss.")
    entropy_bonus: float = Field(default=0.0, ge=0, description="Weight of the entropy, which is maximised.")
    overlong_tokens: int | None = Field(
        default=None, ge=0, description="Over this many tokens before the limit, an answer's penalty grows from 0."
    )
    overlong_penalty: float = Field(default=1.0, gt=0, description="That penalty, at `rollout.max_new_tokens`.")
    kl: Kl = Kl()
    teacher: Teacher = Teacher()
    correction: Correction = Correction()
    dynamic_sampling: DynamicSampling = DynamicSampling()

    @property
    def is_supervised(self) -> bool:
        return self.name == "sft"


class Parallel(Section):
    data: Count | None = Field(
        default=None, description="Copies of the model, each with a part of the batch. The default is the fewest."
    )
    tensor: Count = Field(default=1, description="Ranks that share each layer, with sequence parallelism.")
    pipeline: Count = Field(default=1, description="Stages that the layers are divided into.")
    context: Count = Field(default=1, description="Ranks that share each sequence.")
    expert: Count = Field(default=1, description="Ranks of a stage that the experts are divided among.")

    @property
    def copies(self) -> int:
        """Experts are divided among ranks that exist anyway, so they can call for more than one copy."""
        return self.data or self.expert // math.gcd(self.expert, self.tensor * self.context)

    @property
    def ranks(self) -> int:
        return self.copies * self.tensor * self.pipeline * self.context


class Optimizer(Section):
    learning_rate: float = Field(
        default=1e-6, gt=0, description="AdamW's highest learning rate. For `sft` it is 2e-5, or 2e-4 with LoRA."
    )
    warmup_steps: int = Field(default=0, ge=0, description="Steps over which the rate rises to that.")
    decay: Literal["constant", "linear", "cosine"] = Field(
        default="constant", description="How it then falls. For `sft` it is `linear`."
    )
    decay_until: Count | None = Field(
        default=None, description="The step at which the decay ends. The default is the last step, at the first start."
    )
    min_learning_rate: float = Field(default=0.0, ge=0, description="The rate at which the decay ends.")
    beta1: Share = Field(default=0.9, description="Decay of the gradient's running mean.")
    beta2: Share = Field(default=0.999, description="Decay of the squared gradient's running mean.")
    epsilon: float = Field(default=1e-8, gt=0, description="Added to AdamW's denominator.")
    weight_decay: float = Field(default=0.0, ge=0, description="Decoupled decay of the weight matrices.")
    max_grad_norm: float = Field(default=1.0, gt=0, description="The gradient is clipped to this norm.")


class Lora(Section):
    rank: int = Field(default=0, ge=0, description="Trains adapters of this rank alone. 0 trains the whole model.")
    alpha: float | None = Field(
        default=None, gt=0, description="They count alpha / rank times. The default is the rank."
    )
    targets: tuple[str, ...] = Field(
        default=(), description="The linear layers that get one, such as `q_proj`. The default is all but the output's."
    )

    @property
    def scale(self) -> float:
        return (self.alpha or self.rank) / self.rank


class Train(Section):
    backend: Literal["megatron", "fsdp"] = Field(default="megatron", description="The training engine.")
    steps: Count | None = Field(
        default=None, description="Batches to train on. With no length given, 100; for `sft`, 3 epochs."
    )
    epochs: float | None = Field(default=None, gt=0, description="Passes over the training rows.")
    max_minutes: float | None = Field(
        default=None, gt=0, description="A time budget. Of `steps`, `epochs` and this, the first to be reached holds."
    )
    batch_size: Count = Field(default=16, description="Rows in a step of `sft`. RL has `rollout.prompts`.")
    updates_per_step: Count = Field(default=1, description="Optimizer updates, each on an equal part of the batch.")
    max_skipped_updates: Count = Field(
        default=3, description="The stage fails once this many updates in a row had no finite gradient."
    )
    save_every: Count = Field(
        default=50, description="Steps between checkpoints; 500 for `sft`. The last step always saves."
    )
    keep_checkpoints: Count = Field(default=2, description="How many of the newest checkpoints stay.")
    micro_batch_tokens: Count = Field(default=2048, description="Tokens in a forward pass, for each context rank.")
    share_prompts: bool = Field(default=True, description="The answers to a prompt share one pass over it.")
    replay_experts: bool = Field(default=False, description="Each token goes to the experts that the generator chose.")
    recompute: Literal["none", "selective", "full"] = Field(
        default="none", description="Saves memory by computing attention, or whole layers, again when going backward."
    )
    offload_optimizer: bool = Field(default=False, description="Keeps AdamW's moments in the host's memory.")
    offload_weights: bool = Field(
        default=False, description="FSDP keeps weights, gradients and moments in the host's memory, and updates there."
    )
    prefetch_layers: int = Field(default=1, ge=0, description="How many layers ahead FSDP gathers weights.")
    overlap_reduce: bool = Field(default=True, description="Sums gradients during the backward pass.")
    overlap_gather: bool = Field(
        default=False, description="Gathers new weights during the forward pass of a step's next update."
    )
    raw: RawSettings = Field(default={}, description="Megatron's own settings, by name.")
    freeze_vision: bool = Field(default=True, description="A vision tower keeps its weights.")
    lora: Lora = Lora()
    optimizer: Optimizer = Optimizer()
    parallel: Parallel = Parallel()

    @property
    def last_step(self) -> int:
        """Once `Recipe.with_steps` has worked it out."""
        return self.steps or NO_STEP_LIMIT


class Rollout(Section):
    backend: Literal["sglang", "vllm"] = Field(default="sglang", description="The generating engine.")
    prompts: Count = Field(default=8, description="Prompts in a step.")
    samples: Count = Field(default=8, description="Answers to each prompt. Most algorithms compare them.")
    max_new_tokens: Count = Field(default=256, description="An answer is cut off at this length.")
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = Field(
        default=(), description="Stop strings. A response ends with the first one that it has, in evaluation too."
    )
    temperature: float = Field(default=1.0, ge=0.01, description="Used to sample, and to score in the trainer.")
    top_p: float = Field(default=1.0, gt=0, le=1, description="Samples from the likeliest tokens that add up to this.")
    top_k: int | None = Field(default=None, ge=2, description="Samples from this many of the likeliest tokens.")
    max_staleness: int = Field(
        default=1, ge=0, description="How many steps old a trained token may be. 0 waits for the newest weights."
    )
    episode: str | None = Field(
        default=None, description="Your async function for episodes of several turns, as `module:function`."
    )
    tool_timeout_seconds: float = Field(
        default=300.0, gt=0, description="The longest that an episode may take between two of the model's turns."
    )
    share_event_loop: bool = Field(
        default=False, description="Episodes run on the job's event loop, not each in a thread, and must never block."
    )
    replicas: Count = Field(default=1, description="Generators, each with a copy of the model.")
    tensor: tuple[Count, ...] = Field(
        default=(1,),
        min_length=1,
        description="Devices of each replica: a number, or a list whose last item holds for all further ones.",
    )
    concurrency: Count = Field(default=64, description="Answers that a replica works on at once.")
    cache_tokens: Count = Field(default=16384, description="Size of each replica's key-value cache.")
    sync: Literal["broadcast", "disk"] = Field(default="broadcast", description="How new weights reach the replicas.")
    raw: RawSettings = Field(default={}, description="The generating engine's own flags, by name.")

    @field_validator("tensor", mode="before")
    @classmethod
    def _one_is_a_list(cls, sizes: object) -> object:
        return [sizes] if isinstance(sizes, str | int) else sizes

    def size_of(self, replica: int) -> int:
        return self.tensor[min(replica, len(self.tensor) - 1)]

    def sizes(self, replicas: int) -> list[int]:
        return [self.size_of(replica) for replica in range(replicas)]

    def devices(self, replicas: int) -> int:
        return sum(self.tensor[:replicas]) + self.tensor[-1] * max(0, replicas - len(self.tensor))


class Scorer(Section):
    devices: int = Field(default=0, ge=0, description="Devices of its own. With 0, the trainer's ranks do the work.")
    tensor: Count = Field(default=1, description="Of those, the ones that share each layer.")
    pipeline: Count = Field(default=1, description="Stages that its layers are divided into.")

    @property
    def layout(self) -> Parallel:
        return Parallel(data=self.devices // (self.tensor * self.pipeline), tensor=self.tensor, pipeline=self.pipeline)


class Placement(Section):
    colocate: bool = Field(default=False, description="The generators take turns with the trainer on its devices.")
    reference: Scorer = Scorer()
    old_policy: Scorer = Scorer()


class Alarms(Section):
    max_gap: float = Field(default=0.5, gt=0, description="`gap` is raised when `logprob_gap` is above this.")
    min_entropy: float = Field(default=0.01, ge=0, description="`low_entropy` is raised below this entropy.")
    collapse_share: float = Field(
        default=0.5, gt=0, le=1, description="RL stops when it has lost this share of its best reward, beyond noise."
    )
    no_signal_steps: Count = Field(
        default=5, description="RL stops if, in so many steps from its start, no group's rewards have differed."
    )
    stall_seconds: float = Field(default=900.0, gt=0, description="`stall` is raised when no step ends for this long.")


class Recovery(Section):
    trainer_restarts: int = Field(
        default=2, ge=0, description="How often training starts again from its checkpoint when a rank dies."
    )
    generator_restarts: int = Field(default=5, ge=0, description="How often a replica that fails is replaced.")
    generator_timeout_seconds: Count | None = Field(
        default=None,
        description="A replica that is silent for this long has failed. The default is a sixth of the pool's timeout.",
    )
    retries: int = Field(
        default=8,
        ge=0,
        description="How often a stage is tried again when a service gives no answer, after 2, 4, 8... s.",
    )
    cancel_seconds: int = Field(
        default=600, ge=0, description="How long a cancel waits for a last checkpoint. A second Ctrl-C ends the wait."
    )

    def generator_seconds(self, pool_seconds: int) -> int:
        """A batch's deadline must cover finding a frozen replica, replacing it, and generating again."""
        return self.generator_timeout_seconds or math.ceil(pool_seconds / 6)


class Convert(Section):
    check_with: Literal["auto", "transformers", "generator"] = Field(
        default="auto", description="What loads the export to prove it. `auto` is transformers, if the model fits."
    )


class Recipe(Section):
    seed: int = Field(default=0, ge=0, lt=2**31, description="Seeds the order of prompts and the sampling.")
    model: Model
    data: Data
    reward: Reward = Reward()
    algorithm: Algorithm = Algorithm()
    train: Train = Train()
    rollout: Rollout = Rollout()
    validation: Validation = Validation()
    phases: tuple[dict[str, Any], ...] = Field(
        default=(),
        description="Trained one after the other. Each has a `name`, and its own keys of "
        f"{', '.join(f'`{each}`' for each in PHASE_SECTIONS)}.",
    )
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
    accelerators: dict[str, dict[str, Any]] = Field(
        default={}, description="For each accelerator's name, settings that hold only on that one."
    )

    @model_validator(mode="before")
    @classmethod
    def _suit_the_algorithm(cls, settings: Any) -> Any:
        return with_sft_defaults(settings) if isinstance(settings, dict) and not settings.get("phases") else settings

    @field_validator("phases")
    @classmethod
    def _be_phases(cls, phases: tuple[dict[str, Any], ...]) -> tuple[dict[str, Any], ...]:
        require_phases(phases)
        return phases

    def phase(self, index: int) -> "Recipe":
        """As a recipe without phases."""
        shared = self.model_dump(mode="json", exclude_defaults=True, exclude={"phases"})
        return Recipe.model_validate(settings_of(self.phases[index], shared))

    def each_phase(self) -> dict[str, "Recipe"]:
        """By name, in order. A recipe without phases is one, which has no name."""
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
        """All that any phase reads."""
        own = (source for each in self.each_phase().values() for source in (*each.data.sources, *each.validation.sets))
        return tuple(dict.fromkeys((*own, *self.eval.sets)))

    @property
    def teachers(self) -> list[str]:
        """Of all phases."""
        return list(dict.fromkeys(path for each in self.each_phase().values() if (path := each.algorithm.teacher.path)))

    @property
    def rows_per_step(self) -> int:
        return self.train.batch_size if self.algorithm.is_supervised else self.rollout.prompts

    def steps_for(self, rows: int) -> int:
        """The last step on so many training rows, unless the time budget or validation ends the run sooner."""
        steps, epochs = self.train.steps, self.train.epochs
        if not (steps or epochs or self.train.max_minutes):
            steps, epochs = (None, _USUAL_SFT_EPOCHS) if self.algorithm.is_supervised else (_USUAL_RL_STEPS, None)
        limits = [steps, epochs and math.ceil(round(epochs * rows / self.rows_per_step, 6))]
        return max(1, int(min((each for each in limits if each is not None), default=NO_STEP_LIMIT)))

    def with_steps(self, rows: int) -> "Recipe":
        return self.model_copy(update={"train": self.train.model_copy(update={"steps": self.steps_for(rows)})})

    @property
    def registered_name(self) -> str:
        name, _ = split_revision(self.model.path)
        return self.promote.name or re.sub(r"[^\w.-]+", "-", PurePath(name).name) + "-rl"

    def without_training(self) -> "Recipe":
        """With a pool that has room for the generators alone, which take the place of the trainer's ranks."""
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
