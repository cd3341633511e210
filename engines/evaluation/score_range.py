"""Notices a reward whose scores lie so far outside 0 to 1 that evaluation, which clips them, cannot measure them."""

from collections.abc import Iterable
from itertools import chain
from pathlib import Path

from reprise.artifacts.files.documents import read_table

# Scores of -1 and +1, with a bonus or a penalty of up to 1, are measured well.
_FAR = 2
_MOST_FAR = 0.25


def out_of_range(credits: Iterable[float | None]) -> str | None:
    """What is wrong, and how to fix it."""
    scores = [each for each in credits if each is not None]
    far = [each for each in scores if abs(each) > _FAR]
    if len(far) <= _MOST_FAR * len(scores):
        return None
    # Few values, such as -5 and +5, or 0, 10 and 10.5 with a bonus, only mean wrong and right. 4 and 5 alone do not.
    clipped_to_1 = {each for each in scores if each >= 1}
    if len(set(far)) <= 2 and len(clipped_to_1) <= (2 if min(scores) < 1 else 1):
        return None
    return (
        f"the reward gives scores from {min(scores):.3g} to {max(scores):.3g}, but evaluation needs them between 0 and "
        "1. Scale them to that range. To measure accuracy instead, return `right` beside the score, or set the "
        "reward's `right_from` to the lowest good score."
    )


def stored_out_of_range(*files: Path) -> str | None:
    """The same for the stored responses of any of these models, or of all together."""
    tables = (table for table in map(read_table, files) if "credit" in table.column_names)
    credits = [table["credit"].to_pylist() for table in tables]
    return next(filter(None, map(out_of_range, [*credits, chain(*credits)])), None)
