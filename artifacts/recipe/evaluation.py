"""The recipe's `validation`, `eval` and `promote` sections."""

import re
from pathlib import PurePath

from pydantic import Field, model_validator

from reprise.artifacts.recipe.data import HeldOutSource
from reprise.artifacts.recipe.section import Count, Section

_USUAL_GAIN = 0.05


def _safe(name: str) -> str:
    """With only characters that are safe in file and metric names."""
    return re.sub(r"[^\w-]+", "-", name).strip("-")[:60] or "set"


class ValidationSet(HeldOutSource):
    usual_splits = ("validation",)

    @property
    def label(self) -> str:
        return _safe(self.title)


class Validation(Section):
    sets: tuple[ValidationSet, ...] = Field(
        default=(), description="Scored during training. The checkpoint that is best on them is exported."
    )
    every: Count | None = Field(default=None, description="Steps between scores. The default is a fifth of the run.")
    patience: Count | None = Field(
        default=None, description="Training stops after this many scores in a row that are not the best."
    )

    @model_validator(mode="after")
    def _keys_have_an_effect(self) -> "Validation":
        if not self.sets and (self.every or self.patience):
            raise ValueError("there is nothing to score; add `sets`, as in [{path: validation.jsonl}]")
        labels = [each.label for each in self.sets]
        for label in labels:
            if labels.count(label) > 1:
                raise ValueError(f"two sets are called {label!r}; give each its own `name`")
        return self


class EvalSet(HeldOutSource):
    name: str | None = Field(
        default=None, description="Its name in reports, and the `data_source` of rows that have none."
    )
    max_drop: float | None = Field(
        default=None,
        ge=0,
        le=1,
        description="Makes it a guard set: accuracy need not gain, but may drop only this much.",
    )
    samples: Count = Field(default=1, description="Answers to each row. Accuracy is then avg@n.")
    temperature: float | None = Field(
        default=None, ge=0, description="The default is 0, which is greedy, or 1 if each problem has several samples."
    )
    top_p: float = Field(default=1.0, gt=0, le=1, description="Samples from the likeliest tokens that add up to this.")
    top_k: int | None = Field(default=None, ge=2, description="Samples from this many of the likeliest tokens.")

    @model_validator(mode="after")
    def _samples_can_differ(self) -> "EvalSet":
        if self.samples > 1 and self.temperature == 0:
            raise ValueError("at `temperature` 0 all `samples` are the same; raise the first, or remove the second")
        return self

    @property
    def label(self) -> str:
        return _safe(self.title)

    def sampling_temperature(self, repeats: int) -> float:
        """For a set that has each problem in so many rows."""
        return float(self.samples * repeats > 1) if self.temperature is None else self.temperature


class HarnessTask(Section):
    task: str = Field(min_length=1, description="A task or group of lm-evaluation-harness, or a task's YAML file.")
    name: str | None = Field(default=None, description="Its name in reports. The default is the task's.")
    max_drop: float = Field(default=0.02, ge=0, le=1, description="Its score may drop only this much.")
    metric: str | None = Field(
        default=None, description="Such as `acc_norm` or `exact_match,strict-match`. The default is the task's first."
    )
    few_shot: int | None = Field(default=None, ge=0, description="Examples in each prompt. The default is the task's.")
    limit: Count | None = Field(default=None, description="Use only this many rows of each task, from the start.")
    max_new_tokens: Count | None = Field(
        default=None, description="For a task that writes. The default is the task's, or with `chat` the sets' if more."
    )
    chat: bool = Field(default=True, description="Uses the template and the system prompt of the training prompts.")

    @property
    def is_file(self) -> bool:
        return self.task.endswith((".yaml", ".yml"))

    @property
    def label(self) -> str:
        return _safe(self.name or (PurePath(self.task).stem if self.is_file else self.task))


class Eval(Section):
    sets: tuple[EvalSet, ...] = Field(min_length=1, description="Held-out sets.")
    lm_eval: tuple[HarnessTask, ...] = Field(default=(), description="Tasks of lm-evaluation-harness, as guard sets.")
    max_new_tokens: Count | None = Field(default=None, description="The default is `rollout.max_new_tokens`.")
    every: Count | None = Field(
        default=None, description="Also scores the sets during training, greedily, every so many steps."
    )
    early_baseline: bool = Field(
        default=True, description="The generators score the starting model while the trainer makes its first step."
    )

    @model_validator(mode="after")
    def _sets_make_sense_together(self) -> "Eval":
        labels = [each.label for each in self.sets] + [each.label for each in self.lm_eval]
        for label in labels:
            if labels.count(label) > 1:
                raise ValueError(f"two sets are called {label!r}; give each its own `name`")
        if all(each.max_drop is not None for each in self.sets):
            raise ValueError("every set is a guard set, so none can show a gain; remove one `max_drop`")
        return self

    @property
    def max_drops(self) -> dict[str, float]:
        """Of the guard sets, by label."""
        own = {each.label: each.max_drop for each in self.sets if each.max_drop is not None}
        return own | {each.label: each.max_drop for each in self.lm_eval}


class Promote(Section):
    name: str | None = Field(
        default=None,
        pattern=r"^\w[\w. -]*$",
        description="The model's name in the MLflow registry. The default is the starting model's, plus `-rl`.",
    )
    min_gain: float = Field(
        default=0.0,
        ge=-1,
        le=1,
        description="On every set but the guard sets, the gain's 95% interval must lie above this.",
    )
    wanted_gain: float | None = Field(
        default=None,
        ge=-1,
        le=1,
        description="A set that is too small to show this gain says so. The default is 0.05 above `min_gain`.",
    )
    brevity_counts: bool = Field(
        default=False, description="Finishing within `eval.max_new_tokens`, where a rival is cut off, counts as a gain."
    )

    @model_validator(mode="after")
    def _wanted_gain_can_pass(self) -> "Promote":
        if self.wanted_gain is not None and self.wanted_gain <= self.min_gain:
            raise ValueError("`wanted_gain` is not above `min_gain`, so no set could show it; raise it")
        return self

    @property
    def gain_to_show(self) -> float:
        return min(1, self.min_gain + _USUAL_GAIN) if self.wanted_gain is None else self.wanted_gain
