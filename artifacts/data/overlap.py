"""Keeps the rows of held-out sets out of training, and those of evaluation out of validation."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reprise.artifacts.data.datasets import OVERLAP_KEYS, Dataset
from reprise.artifacts.data.row_sets import RowSet
from reprise.artifacts.data.sampling import Mask, Numbers
from reprise.artifacts.recipe.data import Action


def leave_shares(rows: RowSet, others: Sequence[RowSet]) -> None:
    """That is what `share` asks for, and so no problem."""
    for dataset in (dataset for each in others for dataset in each.datasets):
        if dataset.reserved is not None:
            taken = _among(rows, dataset, dataset.reserved)
            rows.held_out += int(taken.sum())
            rows.kept &= ~taken


def leave_overlap(rows: RowSet, other: RowSet, use: str, action: Action = "drop") -> None:
    """`use` is what `rows` are for."""
    shared = np.zeros_like(rows.kept)
    for dataset, kept in other.by_source(other.kept):
        shared |= _among(rows, dataset, dataset.summary.filter(kept))
    outcome = f"Such rows are left out of {use}." if action == "drop" else "To leave them out, set data.overlap=drop."
    rows.note("overlap", shared, ("row overlaps", "rows overlap"), f"with the {other.name} set. {outcome}", action)


def _among(rows: RowSet, other: Dataset, theirs: pa.Table) -> Mask:
    """The rows that have one of those problems, whatever instructions or template stand around it.

    Where either set has a question's problem in the system message, rows with different ones are different problems.
    """
    keys = np.concatenate([theirs[column].to_numpy() for column in OVERLAP_KEYS])
    systems = np.tile(theirs["system_key"].to_numpy(), len(OVERLAP_KEYS))

    def has(dataset: Dataset, own: Numbers, own_systems: Numbers) -> Mask:
        matches = _is_in(own, keys)
        if len(needing := np.concatenate([dataset.keys_needing_system, other.keys_needing_system])):
            both_have_one = (own_systems != 0) & ~_is_in(own, keys[systems == 0])
            return matches & ~(_is_in(own, needing) & both_have_one & ~_is_in(own ^ own_systems, keys ^ systems))
        return matches

    found = np.zeros_like(rows.kept)
    for dataset, part in rows.by_source(found):  # views of it
        summary = dataset.summary
        for column in OVERLAP_KEYS:
            part |= has(dataset, summary[column].to_numpy(), summary["system_key"].to_numpy())
        of_turns, turn_keys, turn_systems = np.array(dataset.earlier_turns, np.int64).reshape(-1, 3).T
        same = [of_turns[has(dataset, turn_keys, turn_systems)], *dataset.numbers_of(other, theirs["row"].to_numpy())]
        part |= np.isin(summary["row"].to_numpy(), np.concatenate(same))
    return found & rows.kept


def _is_in(own: Numbers, keys: Numbers) -> Mask:
    return pc.is_in(own, pa.array(keys)).to_numpy(zero_copy_only=False)
