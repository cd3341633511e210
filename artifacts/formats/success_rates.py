"""The estimates of each training problem's success rate, which a checkpoint and a finished train stage hold."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from reprise.artifacts.files.documents import read_table, reading, write_table

FILE = "success_rates.parquet"


@dataclass
class SuccessRates:
    """A rate is NaN for a problem that has not been tried."""

    keys: NDArray[np.uint64]
    """A hash of each problem, sorted and distinct."""
    first: NDArray[np.float32]
    """The rate in the run's first group for the problem."""
    latest: NDArray[np.float32]
    """The running estimate."""
    earlier_runs: int = 0
    """How many runs have handed these estimates on."""

    @classmethod
    def unknown(cls, keys: NDArray[np.uint64]) -> "SuccessRates":
        distinct = np.unique(keys)
        return cls(distinct, *np.full((2, len(distinct)), np.nan, np.float32))

    @classmethod
    def read(cls, file: Path, keys: NDArray[np.uint64]) -> "SuccessRates":
        """For these problems, whichever the file has."""
        rates, table = cls.unknown(keys), read_table(file)
        with reading(file):
            _, own, stored = np.intersect1d(rates.keys, table["key"].to_numpy(), True, return_indices=True)
            rates.first[own], rates.latest[own] = (table[name].to_numpy()[stored] for name in ("first", "latest"))
            rates.earlier_runs = int(table["earlier_runs"].to_numpy().max(initial=0))
        return rates

    def write(self, file: Path) -> None:
        known = ~np.isnan(self.latest)
        columns = {"key": self.keys[known], "first": self.first[known], "latest": self.latest[known]}
        write_table(pa.table(columns | {"earlier_runs": np.full(known.sum(), self.earlier_runs)}), file)

    def describe(self) -> str:
        return f"{np.count_nonzero(~np.isnan(self.latest))} of the {len(self.keys)} problems"

    def for_next_run(self, *, starts_over: bool) -> "SuccessRates":
        """A run that starts over from the same model will pass through both the first rate and the latest."""
        latest = np.where(np.isnan(self.first), self.latest, (self.first + self.latest) / 2)
        expected = latest if starts_over else self.latest
        return SuccessRates(self.keys, np.full_like(self.first, np.nan), expected.copy(), self.earlier_runs + 1)
