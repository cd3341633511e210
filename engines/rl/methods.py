"""Each algorithm (GRPO, DAPO, GSPO, ...) as a preset of parts, and the `Method` that a recipe makes of it. No torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from reprise.artifacts.errors import InputError

if TYPE_CHECKING:
    from reprise.artifacts.recipe.sections.algorithm import Algorithm, CorrectionMode, Estimator, LossAverage
    from reprise.artifacts.recipe.sections.rollout import Rollout

BUILT_IN = {
    "advantage": ("standardised", "centred", "leave_one_out", "batch_standardised", "nothing"),
    "loss": ("ppo", "gspo", "cispo"),
}


@dataclass(frozen=True)
class _Preset:
    advantage: str = "standardised"
    loss: str = "ppo"
    clip_low: float = 0.2
    clip_high: float = 0.2
    loss_average: LossAverage = "sequence"
    overlong_share: float = 0.0
    kl_applied_to: Literal["loss", "reward"] = "loss"
    correction: CorrectionMode = "in_ratio"
    dynamic_sampling: bool = False


_PRESETS = {
    "grpo": _Preset(),
    "dapo": _Preset(clip_high=0.28, loss_average="token", overlong_share=0.2, dynamic_sampling=True),
    "dr_grpo": _Preset(advantage="centred", loss_average="constant"),
    # Its bounds are tighter than the generator's rounding, so its ratio must be to the trainer's own figures.
    "gspo": _Preset(loss="gspo", clip_low=3e-4, clip_high=4e-4, correction="truncate"),
    "cispo": _Preset(loss="cispo", clip_low=1.0, clip_high=4.0, loss_average="token"),
    "rloo": _Preset(advantage="leave_one_out", loss_average="constant", kl_applied_to="reward"),
    "reinforce_pp": _Preset(advantage="batch_standardised", kl_applied_to="reward"),
    "distil": _Preset(advantage="nothing", loss_average="token"),
    "sft": _Preset(loss_average="token"),
}


@dataclass(frozen=True)
class Method:
    """The recipe's `algorithm`, with a value for every key."""

    advantage: str
    loss: str
    clip_low: float
    clip_high: float
    dual_clip: float | None
    loss_average: LossAverage
    entropy_bonus: float
    max_new_tokens: int
    overlong_tokens: int
    overlong_penalty: float
    kl_coefficient: float
    kl_estimator: Estimator
    kl_applied_to: Literal["loss", "reward"]
    correction: CorrectionMode
    correction_level: Literal["token", "sequence"]
    correction_low: float
    correction_high: float
    dynamic_sampling: bool
    teacher_coefficient: float = 0.0

    @classmethod
    def of(cls, algorithm: Algorithm, rollout: Rollout) -> Method:
        preset = _PRESETS[algorithm.name]
        kl_applied_to = algorithm.kl.applied_to or preset.kl_applied_to
        method = cls(
            advantage=algorithm.advantage or preset.advantage,
            loss=algorithm.loss or preset.loss,
            clip_low=_given(algorithm.clip_low, preset.clip_low),
            clip_high=_given(algorithm.clip_high, preset.clip_high),
            dual_clip=algorithm.dual_clip,
            loss_average=algorithm.loss_average or preset.loss_average,
            entropy_bonus=algorithm.entropy_bonus,
            max_new_tokens=rollout.max_new_tokens,
            overlong_tokens=_given(algorithm.overlong_tokens, round(preset.overlong_share * rollout.max_new_tokens)),
            overlong_penalty=algorithm.overlong_penalty,
            kl_coefficient=algorithm.kl.coefficient or 0.0,
            kl_estimator=algorithm.kl.estimator or ("k3" if kl_applied_to == "loss" else "k1"),
            kl_applied_to=kl_applied_to,
            correction=algorithm.correction.mode or preset.correction,
            correction_level=algorithm.correction.level,
            correction_low=algorithm.correction.low,
            correction_high=algorithm.correction.high,
            dynamic_sampling=_given(algorithm.dynamic_sampling.enabled, preset.dynamic_sampling),
            teacher_coefficient=algorithm.teacher.coefficient if algorithm.teacher.path else 0.0,
        )
        _require_consistent(method, algorithm, rollout)
        return method

    @property
    def user_functions(self) -> dict[str, str]:
        return {key: getattr(self, key) for key, names in BUILT_IN.items() if getattr(self, key) not in names}

    @property
    def learns_from_rewards_alone(self) -> bool:
        """A teacher, or a loss or advantage of the user's, may learn even where all rewards are equal."""
        return not (self.teacher_coefficient or self.user_functions)

    @property
    def ignores_equal_rewards(self) -> bool:
        """Whether a group whose rewards are all equal has no advantages to learn from, or is filtered anyway."""
        compares_more = self.advantage == "batch_standardised" or self.overlong_tokens or self.kl_in_reward
        return self.dynamic_sampling or (self.learns_from_rewards_alone and not compares_more)

    @property
    def needs_reference(self) -> bool:
        """Whether a reference model is needed: the starting model for a KL term, or the teacher."""
        return bool(self.kl_coefficient or self.teacher_coefficient)

    @property
    def kl_in_loss(self) -> float:
        return self.kl_coefficient if self.kl_applied_to == "loss" else 0.0

    @property
    def kl_in_reward(self) -> float:
        return self.kl_coefficient - self.kl_in_loss

    @property
    def needs_every_response(self) -> bool:
        """Whether a response without an advantage can still change the gradient."""
        return bool(self.entropy_bonus or self.kl_in_loss or "loss" in self.user_functions)


def _given(value: Any, default: Any) -> Any:
    return default if value is None else value


def _require_consistent(method: Method, algorithm: Algorithm, rollout: Rollout) -> None:
    if algorithm.is_supervised:
        for key in algorithm.model_dump(exclude_defaults=True, exclude={"name"}):
            raise InputError(f"`algorithm.{key}` has no effect on `sft`. Remove it, or move it to an RL phase.")
        return
    for key, reference in method.user_functions.items():
        if ":" not in reference:
            raise InputError(
                f"`algorithm.{key}` is `{reference}`. Use one of {', '.join(BUILT_IN[key])}, "
                "or name a function of your own as `module:function`."
            )
    if rollout.samples == 1 and method.advantage in ("standardised", "centred", "leave_one_out"):
        raise InputError(
            f"`rollout.samples` is 1, but the advantage `{method.advantage}` compares the responses to a prompt. "
            "Set it to 2 or more."
        )
    if rollout.samples == 1 and method.dynamic_sampling:
        raise InputError(
            "`rollout.samples` is 1, so dynamic sampling would replace every group. "
            "Set it to 2 or more, or `algorithm.dynamic_sampling.enabled` to false."
        )
    if method.overlong_tokens > method.max_new_tokens:
        raise InputError(
            f"`algorithm.overlong_tokens` is {method.overlong_tokens}, but a response has at most "
            f"{method.max_new_tokens} tokens (`rollout.max_new_tokens`). Lower it."
        )
    if method.advantage == "nothing" and not method.teacher_coefficient:
        raise InputError(
            "With the advantage `nothing`, only a teacher can be learnt from. Set `algorithm.teacher.path`."
        )
    if method.teacher_coefficient and method.kl_coefficient:
        raise InputError("The teacher takes the starting model's place as the reference. Remove `algorithm.kl`.")
    if rollout.select_prompts and not method.ignores_equal_rewards:
        raise InputError(
            "`rollout.select_prompts` passes over groups with equal rewards, and this algorithm can learn from those. "
            "Remove it."
        )
    without_effect = {
        "`algorithm.teacher` has no effect. Set its `path` too": (
            not algorithm.teacher.path and algorithm.teacher.model_dump(exclude_defaults=True)
        ),
        "`algorithm.dual_clip` has no effect on the loss `cispo`. Remove it": (
            method.dual_clip and method.loss == "cispo"
        ),
        "`algorithm.overlong_penalty` has no effect. Set `algorithm.overlong_tokens` too": (
            algorithm.overlong_tokens is None and not method.overlong_tokens and method.overlong_penalty != 1
        ),
        "`algorithm.kl` has no effect. Set its `coefficient` too": (
            algorithm.kl.coefficient is None and algorithm.kl.model_dump(exclude_defaults=True)
        ),
        "`algorithm.correction` has no effect. Set its `mode` to `truncate` or `mask`": (
            method.correction == "in_ratio"
            and algorithm.correction.mode is None
            and algorithm.correction.model_dump(exclude_defaults=True)
        ),
    }
    for problem, present in without_effect.items():
        if present:
            raise InputError(f"{problem}.")
