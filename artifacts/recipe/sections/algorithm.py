"""The recipe's `algorithm` section: advantage, loss, KL penalty, importance correction (TIS) and dynamic sampling."""

from typing import Literal

from pydantic import Field

from reprise.artifacts.recipe.sections.base import Count, Section

Estimator = Literal["k1", "k2", "k3"]
LossAverage = Literal["sequence", "token", "constant"]
CorrectionMode = Literal["in_ratio", "truncate", "mask", "none"]


class Kl(Section):
    """The KL penalty that keeps the policy near the reference model, which is the model that the phase starts from."""

    coefficient: float | None = Field(default=None, ge=0)
    """The weight of the KL penalty. Null or 0 means no penalty, and no reference model is loaded."""
    estimator: Estimator | None = None
    """How KL is estimated from a sampled token. With r as the reference's probability over the policy's, `k1` is -log
    r, `k2` is (log r)² / 2, and `k3` is r - log r - 1. Null means `k3` in the loss and `k1` in the reward."""
    applied_to: Literal["loss", "reward"] | None = None
    """Whether the KL penalty is a term of the loss or is subtracted from the reward. Null means `reward` for `rloo` and
    `reinforce_pp`, and `loss` otherwise."""


class Teacher(Section):
    """On-policy distillation: a teacher model scores the tokens that the policy samples."""

    path: str | None = Field(default=None, min_length=1)
    """The teacher, as a folder or a hub name. It must use the same token ids as the policy, and it takes the place of
    the KL reference model. Null means no distillation."""
    coefficient: float = Field(default=1.0, gt=0)
    """The weight of the teacher. Each token's advantage gains this times the teacher's log-probability minus the
    generator's."""


class Correction(Section):
    """Importance sampling that corrects for the gap between the generator's and the trainer's probabilities."""

    mode: CorrectionMode | None = None
    """`in_ratio` takes the PPO ratio against the generator's log-probabilities; the other modes take it against the
    trainer's own at the start of the step. `truncate` (TIS) then weights the loss by the trainer's probability over the
    generator's, clamped to `low` and `high`; `mask` sets the weight to 0 outside them; `none` corrects nothing. Null
    means `truncate` for `gspo`, and `in_ratio` otherwise."""
    level: Literal["token", "sequence"] = "token"
    """Whether `truncate` and `mask` use an importance weight for each token, or one for the whole response."""
    low: float = Field(default=0.0, ge=0, le=1)
    """The lowest importance weight that `truncate` and `mask` allow."""
    high: float = Field(default=2.0, ge=1)
    """The highest importance weight that `truncate` and `mask` allow, also known as the TIS cap."""


class DynamicSampling(Section):
    """Dynamic sampling as in DAPO: groups that give no learning signal are replaced with new prompts."""

    enabled: bool | None = None
    """Filters out each group whose rewards are all equal, and samples another prompt in its place. Null means on for
    `dapo`, and off otherwise."""
    window: Count = 500
    """The number of latest groups over which `min_usable` is measured."""
    min_usable: float = Field(default=0.02, gt=0, le=1)
    """Training fails if a smaller share of the groups in the window passes the filter. The prompts are then too easy or
    too hard."""


class Algorithm(Section):
    """The training algorithm: a preset chosen by `name`, whose parts the other keys replace."""

    name: Literal["grpo", "dapo", "dr_grpo", "gspo", "cispo", "rloo", "reinforce_pp", "distil", "sft"] = "grpo"
    """The preset, which gives a value to each key of this section that is null. `distil` is on-policy distillation, and
    `sft` is supervised fine-tuning."""
    advantage: str | None = None
    """The advantage estimator: `standardised`, `centred`, `leave_one_out`, `batch_standardised`, `nothing`, or your own
    as `module:function` or `file.py:function`. Null means the preset's."""
    loss: str | None = None
    """The policy loss: `ppo`, `gspo`, `cispo`, or your own as `module:function` or `file.py:function`. Null means the
    preset's."""
    clip_low: float | None = Field(default=None, ge=0, le=1)
    """The PPO ratio is clipped from below at 1 minus this value. Null means the preset's, which is 0.2 for `grpo`."""
    clip_high: float | None = Field(default=None, ge=0)
    """The PPO ratio is clipped from above at 1 plus this value. Null means the preset's, which is 0.2 for `grpo` and
    0.28 for `dapo` (clip-higher)."""
    dual_clip: float | None = Field(default=None, gt=1)
    """Dual-clip PPO: the cap on the ratio of tokens whose advantage is negative. Null means no cap."""
    loss_average: LossAverage | None = None
    """How token losses are aggregated. `token` is the mean over all tokens, `sequence` is the mean of each response's
    mean, and `constant` divides the sum by the number of responses times `rollout.max_new_tokens`. Null means the
    preset's."""
    entropy_bonus: float = Field(default=0.0, ge=0)
    """The entropy coefficient: the policy's entropy times this is subtracted from the loss."""
    overlong_tokens: int | None = Field(default=None, ge=0)
    """The length of DAPO's overlong buffer, in tokens. A response that ends this close to `rollout.max_new_tokens` gets
    a length penalty that grows linearly from 0. Null means a fifth of that limit for `dapo`, and no penalty
    otherwise."""
    overlong_penalty: float = Field(default=1.0, gt=0)
    """The length penalty of a response that reaches `rollout.max_new_tokens`. It changes advantages, but not the logged
    reward."""
    kl: Kl = Kl()
    teacher: Teacher = Teacher()
    correction: Correction = Correction()
    dynamic_sampling: DynamicSampling = DynamicSampling()

    @property
    def is_supervised(self) -> bool:
        return self.name == "sft"
