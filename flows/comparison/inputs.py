"""The inputs of a parity comparison, checked and fixed before any server or device is needed."""

from collections.abc import Sequence

from reprise.artifacts.errors import InputError
from reprise.artifacts.files.documents import write_table
from reprise.artifacts.formats.parity import Margins
from reprise.artifacts.store.comparisons import Comparison
from reprise.artifacts.store.workspace import Workspace
from reprise.engines.parity.sides import require_comparable
from reprise.tasks.base.finished_run import FinishedRun


class ComparisonInputs:
    """Two sides of finished runs, their margins, and the fixed batch that both sides' trainers will score."""

    def __init__(self, workspace: Workspace, sides: Sequence[Sequence[str]], margins: Margins) -> None:
        """`sides` has the ids of each side's runs, or the starts of them."""
        self.workspace = workspace
        runs = [
            sorted((FinishedRun(workspace.find_run(name), workspace) for name in side), key=lambda each: each.job.seed)
            for side in sides
        ]
        self.first, self.second = ([each.result() for each in side] for side in runs)
        require_comparable(self.first, self.second)
        self.scorers = [side[0] for side in runs]
        """The run of each side whose trainer and pool take the fixed batch."""
        # After earlier phases every run has weights of its own. Both sides then take one run's, with its rollouts.
        is_phased = self.scorers[0].has_earlier_phases
        sources, origins = (runs[0][:1], self.scorers[:1] * 2) if is_phased else (runs[0], self.scorers)
        for scorer, origin in zip(self.scorers, origins, strict=True):
            origin.require_starting_weights()
            scorer.require_teacher()
        self.models = [each.job.model for each in origins]
        """The weights at which each side takes it."""

        self.comparison = Comparison(workspace, [[each.run.id for each in side] for side in runs])
        self.batch = self.comparison.folder / f"batch-{self.first[0].run}.parquet"
        if not self.batch.exists():
            if (batch := next(filter(None, (each.first_useful_batch() for each in sources)), None)) is None:
                raise InputError(
                    "The first side's rollouts are gone, as after `reprise gc`, and the fixed batch is one of them. "
                    "Swap the sides, or add a new run to the first."
                )
            write_table(batch, self.batch)
        self.terms = self.comparison.agree_on(margins)
