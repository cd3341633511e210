"""What a reward is given (`Submission`), what it implements (`BaseReward`), and what comes of it (`Grade`)."""

import json
import sys
import traceback
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from reprise.artifacts.recipe.sections.reward import Part, Reward
from reprise.artifacts.redaction import without_secrets

if TYPE_CHECKING:  # a worker starts sooner without httpx
    from reprise.engines.rewards.services.client import Client

_LONGEST_TEXT, _LONGEST_IN_A_LOG, _LONGEST_TRACEBACK = 500, 2000, 10_000
_LARGEST_FLOAT32 = 3.4e38


class Submission(NamedTuple):
    """One response with its row: all that a reward can know."""

    response: str
    """What the model wrote, with its thinking. `after_thinking` removes that."""
    answer: str
    """The gold. A row with several right answers has them here as a JSON list of strings."""
    prompt: str = ""
    source: str = ""
    """The row's data source."""
    columns: str = "{}"
    """The row's other columns, as a JSON object."""
    cut_off: bool = False
    """The response ran out of tokens. It should then earn nothing, unless it has stated its final answer."""
    conversation: str = "[]"
    """All of an episode's messages, as a JSON list in OpenAI's form. Empty for a single turn."""

    def as_values(self) -> dict[str, Any]:
        """The fields by name, with the JSON ones parsed."""
        return self._asdict() | {"columns": json.loads(self.columns), "conversation": json.loads(self.conversation)}


RewardResult = dict[str, Any]
"""`score`, and optionally `right` (by default, whether the score reaches `right_from`) and `final_answer`."""


class BaseReward(ABC):
    """A reward function. The docstring of a built-in one is its description in the manual.

    The control plane makes one to check the golds, and never loads or calls it. So keep `__init__` cheap.
    """

    needs_gold: bool | Literal["tests"] | None = True
    """Rows without a right answer are refused before training. With `tests`, the gold is the row's tests. With None,
    it needs none but would trust one, so no column is guessed to be the gold."""
    fills_a_core = False
    """Its score depends on how fast it runs, so no more calls run at once than there are cores."""
    grades_only_form = False
    """In a sum it does not decide what is right, and earns nothing for a response that is cut off with no answer."""
    is_external = False
    """Code that is not Reprise's does the grading, so secrets are removed from the final answers that it returns."""

    def __init__(self, options: Part) -> None:
        self.options = options

    def load(self) -> None:  # noqa: B027
        """Runs once in each process that grades, before the first response. Slow imports belong here."""

    def check_reachable(self) -> None:  # noqa: B027
        """Runs once after `load`, before any engine starts. It raises `InputError` if the reward cannot work here."""

    @abstractmethod
    def __call__(self, submission: Submission) -> Any:
        """A number or a `RewardResult`, or an awaitable of one."""

    def accepts(self, answer: str) -> bool:
        """False if no response could be right for a row with this answer. It must be quick: no timeout guards it."""
        return True


class PerGoldReward(BaseReward):
    """A reward that compares a response with one gold. If a row has several right answers, the best score counts."""

    @abstractmethod
    def grade(self, submission: Submission) -> RewardResult:
        """`submission.answer` is one gold."""

    def accepts_gold(self, gold: str) -> bool:
        """False if no response could match it. `reprise data check` and the check stage report such rows."""
        return True

    def __call__(self, submission: Submission) -> RewardResult:
        results = (self.grade(submission._replace(answer=gold)) for gold in alternatives(submission.answer))
        return max(results, key=lambda result: result["score"])

    def accepts(self, answer: str) -> bool:
        return any(map(self.accepts_gold, alternatives(answer)))


class ServiceReward(BaseReward):
    """It runs on the grader's own event loop and not in a worker process, so it must never block."""

    needs_gold: bool | None = False
    is_external = True
    is_checked_by_each_job = True
    """`check_service` runs whenever grading starts, and not only before a stage."""
    client: "Client"

    @abstractmethod
    def connect(self, section: Reward) -> None:
        """Makes `client`. It is called in place of `load`."""

    @abstractmethod
    async def check_service(self) -> None:
        """Raises `InputError` if the server is down, or cannot grade."""

    @abstractmethod
    async def __call__(self, submission: Submission) -> Any: ...

    async def rank(self, submissions: Sequence[Submission], seed: str) -> list[Any]:
        """Under `rank_groups`: the result for each response to one prompt, or a `GradingError`."""
        raise NotImplementedError


class Grade(NamedTuple):
    """The outcome of grading one response. It has a reward or an error, never both."""

    reward: float | None
    error: str | None = None
    right: bool = False
    final_answer: str | None = None
    """In a normal form, so that equal answers compare equal."""
    parts: dict[str, float] | None = None
    """Of a sum: each part's score, before its weight."""
    credit: float | None = None
    """What evaluation averages, once it is clipped to 0..1. None if `right` says it all."""


def verdict(right: bool, final_answer: str | None = None) -> RewardResult:
    """A score of 1 or 0. `final_answer` is what the response stated, for majority votes."""
    return {"score": float(right), "right": right, "final_answer": final_answer}


def alternatives(answer: str) -> list[str]:
    """A row's right answers, if it has a JSON list of strings. Any other list, such as `[1, 2]`, is one answer."""
    if answer.lstrip().startswith("["):
        with suppress(ValueError, RecursionError):
            if (items := json.loads(answer)) and all(isinstance(each, str) for each in items):
                return items
    return [answer]


def graded(who: str, result: Any, right_from: float = 1) -> Grade:
    """Reads what a reward returned: a score, or a mapping that has one. verl's name for `right` is `acc`."""
    fields = result if isinstance(result, Mapping) else {"score": result}
    score = _number(fields.get("score", fields.get("reward")))
    if score is None:
        return Grade(None, readable(f"{who} returned {result!r}, not a finite number or a mapping with one as `score`"))
    stated = fields.get("right", fields.get("acc"))
    accuracy = score >= right_from if stated is None else _number(stated)
    if accuracy is None:
        return Grade(None, readable(f"{who} returned {result!r}, where `right` or `acc` must be true or false"))
    final_answer = fields.get("final_answer")
    final_answer = None if final_answer is None else _storable(str(final_answer))
    # A reward that says what is right, or has a threshold for it, is measured by accuracy.
    return Grade(score, None, accuracy >= 1, final_answer, credit=score if stated is None and right_from == 1 else None)


def failed(who: str, error: BaseException) -> Grade:
    frames = traceback.extract_tb(error.__traceback__)
    place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return Grade(None, readable(f"{who} raised {type(error).__name__}: {error}") + place)


def _number(result: Any) -> float | None:
    value = result.item() if getattr(result, "shape", None) == () else result  # NumPy's and torch's scalars
    value = float(value) if isinstance(value, Decimal) else value
    is_finite = isinstance(value, int | float | Fraction) and -_LARGEST_FLOAT32 < value < _LARGEST_FLOAT32
    return float(value) if is_finite else None


def _storable(text: str) -> str:
    return " ".join(text.split())[:_LONGEST_TEXT].encode(errors="replace").decode()


def readable(text: str) -> str:
    """An error's text on one line. Secrets go first, since half of one would not be recognised."""
    return _storable(_shortened(" ".join(without_secrets(text).split()), _LONGEST_TEXT))


def print_traceback(error: BaseException) -> None:
    parts = [_shortened(without_secrets(each), _LONGEST_IN_A_LOG) for each in traceback.format_exception(error)]
    print(_shortened("".join(parts), _LONGEST_TRACEBACK), file=sys.stderr)


def _shortened(text: str, length: int) -> str:
    """Cuts out the middle of a long text, since an error's cause is mostly at one end."""
    if len(text) <= length:
        return text
    kept = (length - 40) // 2
    return f"{text[:kept]} [{len(text) - 2 * kept:,} characters left out] {text[-kept:]}"
