"""Whether a column of answers is labels: a few short names, each of which many rows have."""

import re
from collections import Counter
from collections.abc import Collection, Iterable

_MOST_LABELS = 1000
_MOST_NUMBERED_LABELS = 10
_MOST_CHARACTERS = 80
_MOST_WORDS = 8
_FEWEST_ROWS_FOR_EACH = 2
# The share of rows whose answer no other row has estimates how often a new row would have a new answer.
_MOST_UNIQUE_SHARE = 0.2
_SENTENCE_ENDS = tuple(".!?\u3002\uff01\uff1f")
_JSON = re.compile(r'[\[{][\s\[{]*"')
# Thai, Lao, Tibetan, Burmese, Khmer, Japanese and Chinese have no spaces. A word has about two letters or more.
_UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")
_QUANTITY = re.compile(r"[-+$(.]*\d[\d\s.,/%()+*^:-]*|.*\\[a-zA-Z].*")


def label_counts(answers: Iterable[str]) -> dict[str, int]:
    """How many rows have each label, in the order of the names. Empty if the answers are not labels."""
    counts: Counter[str] = Counter()
    for answer in answers:
        counts[answer] += 1
        if counts[answer] == 1 and (len(counts) > _MOST_LABELS or not _could_be_a_name(answer)):
            return {}
    rows, unique = counts.total(), sum(count == 1 for count in counts.values())
    if len(counts) < 2 or rows < _FEWEST_ROWS_FOR_EACH * len(counts) or unique > _MOST_UNIQUE_SHARE * rows:
        return {}
    quantities = sum(count for answer, count in counts.items() if _QUANTITY.fullmatch(answer))
    if 2 * quantities > rows and not _are_class_numbers(counts):
        return {}
    return dict(sorted(counts.items()))


def is_free_text(answer: str) -> bool:
    """A sentence or more, or JSON, of which a prompt can have many right ones."""
    if len(answer) > _MOST_CHARACTERS or _JSON.match(answer):
        return True
    if _QUANTITY.fullmatch(answer):
        return False
    words = max(len(answer.split()), len(_UNSPACED.findall(answer)) / 2)
    return words > 2 or answer.endswith(_SENTENCE_ENDS)


def _could_be_a_name(answer: str) -> bool:
    is_short = 0 < len(answer) <= _MOST_CHARACTERS and len(answer.split()) <= _MOST_WORDS
    return is_short and "\n" not in answer and not answer.startswith(("{", "["))


def _are_class_numbers(answers: Collection[str]) -> bool:
    """The results of easy sums repeat too, but they are more, or have gaps."""
    runs = ({str(first + step) for step in range(len(answers))} for first in (-1, 0, 1))
    return len(answers) <= _MOST_NUMBERED_LABELS and set(answers) in runs
