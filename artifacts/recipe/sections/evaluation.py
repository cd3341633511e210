"""The recipe's `validation`, `eval` and `promote` sections."""

import re
from pathlib import PurePath

from pydantic import Field, model_validator

from reprise.artifacts.recipe.sections.base import Count, Section
from reprise.artifacts.recipe.sections.data import HeldOutSource

_DEFAULT_GAIN = 0.05


def _safe(name: str) -> str:
    """The name with only characters that are safe in file and metric names."""
    return re.sub(r"[^\w-]+", "-", name).strip("-")[:60] or "set"


def _require_distinct(labels: list[str]) -> None:
    for label in labels:
        if labels.count(label) > 1:
            raise ValueError(f"two sets are called {label!r}; give each its own `name`")


class ValidationSet(HeldOutSource):
    """A held-out set that is scored during training."""

    usual_splits = ("validation",)

    @property
    def label(self) -> str:
        return _safe(self.title)


class Validation(Section):
    """Validation during training, which picks the checkpoint to export and can stop training early."""

    sets: tuple[ValidationSet, ...] = ()
    """Held-out sets that are scored during training, by loss in `sft` and by the mean score of greedy responses in RL.
    The checkpoint with the best score is exported. With an empty list, the last one is."""
    every: Count | None = None
    """The number of steps between validations. Null means five times in a run. The last step is always validated."""
    patience: Count | None = None
    """Early stopping: training ends after this many validations in a row without a new best score. Null never stops
    early."""

    @model_validator(mode="after")
    def _keys_have_an_effect(self) -> "Validation":
        if not self.sets and (self.every or self.patience):
            raise ValueError("there is nothing to score; add `sets`, as in [{path: validation.jsonl}]")
        _require_distinct([each.label for each in self.sets])
        return self


class EvalSet(HeldOutSource):
    """A held-out set on which the trained model is compared with the starting model."""

    name: str | None = None
    """The set's name in reports and metrics, and the `data_source` of rows that have no such column. Null means the
    name of the file or data set."""
    max_drop: float | None = Field(default=None, ge=0, le=1)
    """Makes this a guard set against regressions: its score need not improve, but may fall by at most this much
    (0.02 is 2 points). With null, the set must show a gain."""
    samples: Count = 1
    """The number of responses to each row. Accuracy is their mean (avg@n), and pass@k is reported too."""
    temperature: float | None = Field(default=None, ge=0)
    """The sampling temperature, where 0 is greedy. Null means 0 if each problem gets one response, and 1 if it gets
    several."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Nucleus sampling: only the likeliest tokens whose probabilities add up to this can be sampled."""
    top_k: int | None = Field(default=None, ge=2)
    """Only this many of the likeliest tokens can be sampled. Null means all tokens."""

    @model_validator(mode="after")
    def _samples_can_differ(self) -> "EvalSet":
        if self.samples > 1 and self.temperature == 0:
            raise ValueError("at `temperature` 0 all `samples` are the same; raise the first, or remove the second")
        return self

    @property
    def label(self) -> str:
        return _safe(self.title)

    def sampling_temperature(self, repeats: int) -> float:
        """`repeats` is the number of rows that each problem has in the file."""
        return float(self.samples * repeats > 1) if self.temperature is None else self.temperature


class HarnessTask(Section):
    """A task of lm-evaluation-harness that serves as a guard set."""

    task: str = Field(min_length=1)
    """The name of a task or group of lm-evaluation-harness, or the path of a task's YAML file."""
    name: str | None = None
    """The task's name in reports and metrics. Null means its name in the harness, or that of its file."""
    max_drop: float = Field(default=0.02, ge=0, le=1)
    """The most that the task's score may fall before the model is refused (0.02 is 2 points)."""
    metric: str | None = None
    """The metric to judge by, such as `acc_norm` or `exact_match,strict-match`. Null means the task's first."""
    few_shot: int | None = Field(default=None, ge=0)
    """The number of few-shot examples in each prompt. Null means the task's own setting."""
    limit: Count | None = None
    """Uses only the first so many rows of each task. Null uses all rows."""
    max_new_tokens: Count | None = None
    """The maximum length of a response in a generative task, in tokens. Null means the task's own limit or, with
    `chat`, `eval.max_new_tokens` if that is more."""
    chat: bool = True
    """Applies the chat template and the system prompt of training to the task's prompts."""

    @property
    def is_file(self) -> bool:
        return self.task.endswith((".yaml", ".yml"))

    @property
    def label(self) -> str:
        return _safe(self.name or (PurePath(self.task).stem if self.is_file else self.task))


class Eval(Section):
    """The evaluation of the trained model, on which the decision to promote it rests."""

    sets: tuple[EvalSet, ...] = Field(min_length=1)
    """The held-out test sets. Their rows are never trained on, and at least one set must be without `max_drop`."""
    lm_eval: tuple[HarnessTask, ...] = ()
    """Tasks of lm-evaluation-harness to run as guard sets, whose scores must not regress."""
    max_new_tokens: Count | None = None
    """The maximum length of a response in evaluation, in tokens. Null means `rollout.max_new_tokens`."""
    every: Count | None = None
    """Also scores the sets greedily during training, every so many steps, to draw a curve. It does not choose a
    checkpoint: `validation` does that. Null scores them only after training."""
    early_baseline: bool = True
    """Has the generators score the starting model while the trainer makes its first step, which saves time in the
    evaluate stage. It has no effect with `placement.colocate`."""

    @model_validator(mode="after")
    def _sets_make_sense_together(self) -> "Eval":
        _require_distinct([each.label for each in self.sets] + [each.label for each in self.lm_eval])
        if all(each.max_drop is not None for each in self.sets):
            raise ValueError("every set is a guard set, so none can show a gain; remove one `max_drop`")
        return self

    @property
    def max_drops(self) -> dict[str, float]:
        """The allowed drop of each guard set, by its label."""
        own = {each.label: each.max_drop for each in self.sets if each.max_drop is not None}
        return own | {each.label: each.max_drop for each in self.lm_eval}


class Promote(Section):
    """The gate that decides whether the trained model becomes the champion in the MLflow model registry."""

    name: str | None = Field(default=None, pattern=r"^\w[\w. -]*$")
    """The name of the registered model. Give each task its own. Null means the starting model's name followed by
    `-rl`."""
    min_gain: float = Field(default=0.0, ge=-1, le=1)
    """The gain in accuracy or mean score that promotion needs (0.01 is 1 point). On every set but the guard sets, the
    95% confidence interval of the gain must lie above it."""
    wanted_gain: float | None = Field(default=None, ge=-1, le=1)
    """The gain that you hope to detect. Reprise warns if a set has too few rows to show it. Null means 0.05 above
    `min_gain`."""
    brevity_counts: bool = False
    """Counts it as a gain when the new model finishes within `eval.max_new_tokens` where the other model is cut off.
    Set it if you train for shorter responses."""

    @model_validator(mode="after")
    def _wanted_gain_can_pass(self) -> "Promote":
        if self.wanted_gain is not None and self.wanted_gain <= self.min_gain:
            raise ValueError("`wanted_gain` is not above `min_gain`, so no set could show it; raise it")
        return self

    @property
    def gain_to_show(self) -> float:
        return min(1, self.min_gain + _DEFAULT_GAIN) if self.wanted_gain is None else self.wanted_gain
