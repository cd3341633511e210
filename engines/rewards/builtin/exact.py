"""The `exact` reward: exact match."""

from reprise.engines.rewards.base import PerGoldReward, RewardResult, Submission, verdict
from reprise.engines.rewards.extraction.thinking import after_thinking


class ExactReward(PerGoldReward):
    """1 if the response is the right answer, apart from the space around it."""

    def grade(self, submission: Submission) -> RewardResult:
        # The whole response is compared, so one that was cut off has stated nothing.
        said = "" if submission.cut_off else after_thinking(submission.response).strip()
        return verdict(bool(said) and said == submission.answer.strip(), said or None)

    def accepts_gold(self, gold: str) -> bool:
        return bool(gold.strip()) and after_thinking(gold) == gold
