"""Every recipe key, with its default and its limits."""

import re
from pathlib import PurePath
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

Precision = Literal["float32", "bfloat16"]
Count = Annotated[int, Field(ge=1)]
Share = Annotated[float, Field(ge=0, lt=1)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Model(Section):
    path: str = Field(min_length=1, description="A Hugging Face model: its name on the hub, or a folder.")
    precision: Literal["auto", "float32", "bfloat16"] = Field(
        default="auto", description="What both engines compute in. `auto` is the accelerator's fastest."
    )


class Source(Section):
    path: str = Field(min_length=1, description="A JSON Lines, JSON or Parquet file.")
    prompt_column: str | None = Field(default=None, description="The prompt's column, if it has no usual name.")
    answer_column: str | None = Field(default=None, description="The answer's column, if it has no usual name.")
    limit: Count | None = Field(default=None, description="Use only this many rows, from the start.")


class Data(Section):
    train: Source
    system_prompt: str | None = Field(default=None, description="Put before each prompt that has none of its own.")
    max_prompt_tokens: Count = Field(
        default=1024, description="Longer prompts, template included, are counted and left out."
    )


class Reward(Section):
    name: Literal["math", "exact"] = Field(
        default="math", description="`math` compares final answers as numbers, `exact` whole answers as text."
    )


class Algorithm(Section):
    name: Literal["grpo"] = Field(default="grpo", description="The policy-gradient algorithm.")
    clip_low: Share = Field(default=0.2, description="The probability ratio is clipped at 1 minus this.")
    clip_high: float = Field(default=0.2, ge=0, description="The probability ratio is clipped at 1 plus this.")
    loss_average: Literal["sequence", "token"] = Field(
        default="sequence", description="Whether each answer or each token has the same weight in the loss."
    )


class Parallel(Section):
    data: Count = Field(default=1, description="Copies of the model, each with a part of the batch.")
    tensor: Count = Field(default=1, description="Ranks that share each layer, with sequence parallelism.")
    pipeline: Count = Field(default=1, description="Stages that the layers are divided into.")
    context: Count = Field(default=1, description="Ranks that share a sequence. Only 1 is supported.")
    expert: Count = Field(default=1, description="Ranks that share the experts. Only 1 is supported.")

    @property
    def ranks(self) -> int:
        return self.data * self.tensor * self.pipeline * self.context


class Optimizer(Section):
    learning_rate: float = Field(default=1e-6, gt=0, description="AdamW's learning rate, which is constant.")
    beta1: Share = Field(default=0.9, description="Decay of the gradient's running mean.")
    beta2: Share = Field(default=0.999, description="Decay of the squared gradient's running mean.")
    epsilon: float = Field(default=1e-8, gt=0, description="Added to AdamW's denominator.")
    weight_decay: float = Field(default=0.0, ge=0, description="Decoupled decay of the weight matrices.")
    max_grad_norm: float = Field(default=1.0, gt=0, description="The gradient is clipped to this norm.")


class Train(Section):
    backend: Literal["megatron"] = Field(default="megatron", description="The training engine.")
    steps: Count = Field(default=100, description="Optimizer steps, one for each batch of rollouts.")
    save_every: Count = Field(default=50, description="Steps between checkpoints. The last step always saves.")
    keep_checkpoints: Count = Field(default=2, description="How many of the newest checkpoints stay.")
    micro_batch_tokens: Count = Field(default=2048, description="Tokens packed into one forward pass.")
    optimizer: Optimizer = Optimizer()
    parallel: Parallel = Parallel()


class Rollout(Section):
    backend: Literal["sglang"] = Field(default="sglang", description="The generating engine.")
    prompts: Count = Field(default=8, description="Prompts in a step.")
    samples: int = Field(default=8, ge=2, description="Answers to each prompt. GRPO compares them.")
    max_new_tokens: Count = Field(default=256, description="An answer is cut off at this length.")
    temperature: float = Field(default=1.0, ge=0.01, description="Used to sample, and to score in the trainer.")
    max_staleness: int = Field(
        default=1, ge=0, description="How many updates old a trained token may be. 0 is strictly on-policy."
    )
    cache_tokens: Count = Field(default=16384, description="Size of the generator's key-value cache.")


class Image(Section):
    packages: tuple[str, ...] = Field(default=(), description="More pip requirements for the engines.")

    @field_validator("packages")
    @classmethod
    def _are_requirements(cls, packages: tuple[str, ...]) -> tuple[str, ...]:
        for package in packages:
            if re.search(r"https?://[^/\s]*@", package):
                raise ValueError("a URL has credentials, which would be stored; put them in ~/.netrc")
            if not package[:1].isalnum() or "\n" in package:
                raise ValueError(f"{package!r} is not a pip requirement, such as sympy==1.14.0")
        return packages


class Pool(Section):
    kind: Literal["local"] = Field(default="local", description="`local` starts Ray on this machine.")
    accelerator: str = Field(default="cpu", description="The type of device.")
    timeout_seconds: Count = Field(
        default=1800, description="The longest that any one wait may take: a start, a step, a batch, a save."
    )


class EvalSet(Source):
    name: str | None = Field(default=None, description="Its name in reports. The default is the file's.")

    @property
    def label(self) -> str:
        """The name, with only characters that are safe in file and metric names."""
        name = self.name or PurePath(self.path).stem
        return re.sub(r"[^\w-]+", "-", name).strip("-")[:60] or "set"


class Eval(Section):
    sets: tuple[EvalSet, ...] = Field(min_length=1, description="Held-out sets, answered greedily.")
    max_new_tokens: Count | None = Field(default=None, description="The default is `rollout.max_new_tokens`.")

    @field_validator("sets")
    @classmethod
    def _names_differ(cls, sets: tuple[EvalSet, ...]) -> tuple[EvalSet, ...]:
        labels = [each.label for each in sets]
        for label in labels:
            if labels.count(label) > 1:
                raise ValueError(f"two sets are called {label!r}; give each its own `name`")
        return sets


class Promote(Section):
    name: str | None = Field(
        default=None,
        pattern=r"^\w[\w. -]*$",
        description="The model's name in the MLflow registry. The default is the starting model's, plus `-rl`.",
    )
    min_gain: float = Field(
        default=0.0, ge=-1, le=1, description="On every set, the gain's 95% interval must lie above this."
    )


class Recipe(Section):
    seed: int = Field(default=0, ge=0, lt=2**31, description="Seeds the order of prompts and the sampling.")
    model: Model
    data: Data
    reward: Reward = Reward()
    algorithm: Algorithm = Algorithm()
    train: Train = Train()
    rollout: Rollout = Rollout()
    image: Image = Image()
    pool: Pool = Pool()
    eval: Eval
    promote: Promote = Promote()

    @property
    def eval_new_tokens(self) -> int:
        return self.eval.max_new_tokens or self.rollout.max_new_tokens
