"""The `format` reward: whether a response has the wanted form, whatever it says."""

import re

from reprise.engines.rewards.base import BaseReward, RewardResult, Submission, verdict
from reprise.engines.rewards.extraction.markers import boxes, finished, given, statements
from reprise.engines.rewards.extraction.thinking import after_thinking
from reprise.engines.rewards.math.notation import with_plain_signs

# A match must not depend on where the response was cut off, as a match of `7$` does.
_CONTINUATIONS = ("", "0", "a", " .")


class FormatReward(BaseReward):
    """1 if the response marks exactly one final answer, or, with `pattern`, if that regular expression is found."""

    needs_gold = False
    grades_only_form = True

    def __call__(self, submission: Submission) -> RewardResult:
        if (pattern := self.options.pattern) is not None:
            endings = _CONTINUATIONS if submission.cut_off else ("",)
            return verdict(all(re.search(pattern, submission.response + each, re.DOTALL) for each in endings))
        text = with_plain_signs(after_thinking(submission.response))
        marked = boxes(text)
        if marked == []:
            marked = [each for each in statements(text) if not (each.may_be_a_heading and re.match(r"\D+ ", each.text))]
            marked = finished(text, marked) if submission.cut_off else marked
        return verdict(bool(marked and len(given(text, marked, str)) == 1))
