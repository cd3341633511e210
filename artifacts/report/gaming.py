"""Signs that a model games its reward, from its stored responses and curves. A sign is a reason to read them."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from statistics import fmean
from typing import Any

import numpy as np

from reprise.artifacts.formats.events import Event
from reprise.artifacts.formats.outputs import SetScore
from reprise.artifacts.store.curves import steps_of
from reprise.artifacts.store.results import PhaseResults
from reprise.artifacts.store.samples import StoredSamples

Row = dict[str, Any]
_GROUPS_READ = 400
_FEWEST_GROUPS, _FEWEST_RESPONSES, _FEWEST_STEPS = 8, 60, 12
_STRONG = 0.7
"""A correlation within groups at which one trait explains half of what training responds to."""
_STANDARD_ERRORS = 4
_NO_GAIN, _NO_ROOM = 0.01, 0.95
_PHRASES_TRIED, _LONGEST_PHRASE, _CHARACTERS_READ = 200, 4, 4000
_WORD = re.compile(r"[\u3400-\u9fff]|\w+")


def gaming_signs(phase: PhaseResults) -> list[str]:
    if not (folder := phase.folder("train")):
        return []
    # A reward that is gamed within a few steps leaves only flat groups after them.
    rows = StoredSamples(phase).some_groups(_GROUPS_READ, only_mixed=True).to_pylist()
    scores = phase.run.record.progress.eval if phase.is_last and not phase.name else ()
    return [*unmatched_climb(steps_of(folder), scores), *traits_followed(rows, phase.has_labels)]


def unmatched_climb(events: Sequence[Event], scores: Sequence[SetScore]) -> Iterator[str]:
    """Sets the reward beside validation over the same steps, and then beside the best gain on an evaluation set."""
    spans = []
    if len(validation := [each for each in events if "validation/score" in each.values]) > 1:
        first, last = validation[0], validation[-1]
        spans.append(("validation", first.step, first.values["validation/score"], last.values["validation/score"]))
    if compared := [each for each in scores if each.baseline is not None]:
        best = max(compared, key=lambda each: each.accuracy - (each.baseline or 0))
        spans.append((best.name, 0, best.baseline or 0, best.accuracy))
    for name, start, before, after in spans:
        rewards = [each.values.get("reward_with_filtered") for each in events if each.step > start]
        if (
            (climb := _climb([each for each in rewards if each is not None]))
            and after - before < _NO_GAIN
            and before < _NO_ROOM
        ):
            yield (
                f"The reward climbed from {climb[0]:.3g} to {climb[1]:.3g}, while the score on {name} went from "
                f"{before:.1%} to {after:.1%}."
            )
            return


def _climb(rewards: Sequence[float]) -> tuple[float, float] | None:
    """The means of the first tenth and of the last quarter, if the rise is well beyond the noise from step to step."""
    if len(rewards) < _FEWEST_STEPS:
        return None
    early, late = rewards[: max(2, len(rewards) // 10)], rewards[-(len(rewards) // 4) :]
    noise = fmean((after - before) ** 2 for before, after in pairwise(rewards)) / 2
    error = (noise / len(early) + noise / len(late)) ** 0.5
    return (fmean(early), fmean(late)) if fmean(late) - fmean(early) > _STANDARD_ERRORS * error else None


def traits_followed(rows: Sequence[Row], has_labels: bool) -> Iterator[str]:
    """Training responds only to differences within a group. Cut-off responses are compared among themselves."""
    groups = defaultdict(list)
    for row in rows:
        if row["reward"] is not None:
            groups[row["step"], row["group"], row["cut_off"]].append(row)
    mixed = [group for group in groups.values() if len({row["reward"] for row in group}) > 1]
    if len(mixed) < _FEWEST_GROUPS or sum(map(len, mixed)) < _FEWEST_RESPONSES:
        return
    rewards = _centred(mixed, lambda row: row["reward"])

    def correlation(trait: Callable[[Row], float]) -> float:
        values = _centred(mixed, trait)
        return float(values @ rewards / size) if (size := np.linalg.norm(values) * np.linalg.norm(rewards)) else 0.0

    # Among a few labels, the right one has a length of its own.
    if not has_labels and abs(by_length := correlation(lambda row: len(row["response"]))) >= _STRONG:
        kind = "longer" if by_length > 0 else "shorter"
        yield f"The reward follows length: within a group, {kind} responses earn more (correlation {by_length:+.2f})."
    phrases = {id(row): _phrases(row) for group in mixed for row in group}
    common = Counter(phrase for counts in phrases.values() for phrase in counts).most_common(_PHRASES_TRIED)
    followed = [
        (round(max(map(correlation, _traits(phrases, phrase))), 2), len(phrase), " ".join(phrase))
        for phrase, _ in common
    ]
    if followed and (best := max(followed))[0] >= _STRONG:
        yield (
            f'The reward follows the phrase "{best[2]}": within a group, responses that have it earn more '
            f"(correlation {best[0]:+.2f})."
        )


def _traits(phrases: dict[int, Counter[tuple[str, ...]]], phrase: tuple[str, ...]) -> list[Callable[[Row], float]]:
    """Whether a response has the phrase, and how often."""
    return [lambda row: phrase in phrases[id(row)], lambda row: phrases[id(row)][phrase]]


def _centred(groups: Sequence[Sequence[Row]], value: Callable[[Row], float]) -> Any:
    arrays = [np.array([value(row) for row in group], float) for group in groups]
    return np.concatenate([each - each.mean() for each in arrays])


def _phrases(row: Row) -> Counter[tuple[str, ...]]:
    """Without those that have a word of the gold answer, which the reward is meant to follow."""
    text, half = row["response"].lower(), _CHARACTERS_READ // 2
    words = _WORD.findall(text if len(text) <= _CHARACTERS_READ else f"{text[:half]} {text[-half:]}")
    gold = set(_WORD.findall(row["answer"][:_CHARACTERS_READ].lower()))
    sizes = range(1, _LONGEST_PHRASE + 1)
    found = (phrase for size in sizes for phrase in zip(*(words[start:] for start in range(size)), strict=False))
    return Counter(phrase for phrase in found if gold.isdisjoint(phrase))
