"""The `f1` reward: word overlap, as in SQuAD's evaluation."""

import re
import string
import unicodedata
from collections import Counter

from reprise.engines.rewards.base import PerGoldReward, RewardResult, Submission
from reprise.engines.rewards.extraction.chinese import UNSPACED
from reprise.engines.rewards.extraction.thinking import after_thinking

_WORD = re.compile(rf"[{UNSPACED}]|[^\s{UNSPACED}]+")
_ARTICLES = frozenset(("a", "an", "the"))


class F1Reward(PerGoldReward):
    """The F1 score, from 0 to 1, of the words that the response shares with the right answer."""

    def grade(self, submission: Submission) -> RewardResult:
        # The whole response is compared, so one that was cut off has stated nothing.
        said, gold = "" if submission.cut_off else after_thinking(submission.response), submission.answer
        given, wanted = Counter(_words(said)), Counter(_words(gold))
        if not wanted:  # only articles or punctuation, as in `A`
            given, wanted = Counter(said.casefold().split()), Counter(gold.casefold().split())
        return {"score": 2 * (given & wanted).total() / max(1, given.total() + wanted.total())}

    def accepts_gold(self, gold: str) -> bool:
        return bool(gold.strip()) and after_thinking(gold) == gold


def _words(text: str) -> list[str]:
    """Without case, punctuation and articles. In a script without spaces, each character is a word."""
    text = unicodedata.normalize("NFKC", text).casefold()
    marks = [each for each in set(text) if each in string.punctuation or unicodedata.category(each).startswith("P")]
    return [word for word in _WORD.findall(text.translate(dict.fromkeys(map(ord, marks)))) if word not in _ARTICLES]
