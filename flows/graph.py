"""The stage graph: which stages there are, in which order, what each needs, and which kinds of run have it.

To add a stage, write a subclass of `Stage` in tasks/, and give it a line in `GRAPH`.
`reprise convert` is not here: it converts a folder directly, and has no run and no stages.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import groupby, product
from typing import Any, Literal, NamedTuple

from reprise.artifacts.store.runs import Run
from reprise.tasks.base.context import Context
from reprise.tasks.base.job_stage import JobStage
from reprise.tasks.base.stage import Stage
from reprise.tasks.check import Check
from reprise.tasks.convert import Convert, ConvertEarlierPhases
from reprise.tasks.evaluate import Evaluate, EvaluateGivenModel
from reprise.tasks.fixed_batch import FixedBatch
from reprise.tasks.image import Image, ImageAlone
from reprise.tasks.pool import Pool
from reprise.tasks.promote import Promote
from reprise.tasks.publish import Publish
from reprise.tasks.rehearsal.convert import RehearsalConvert
from reprise.tasks.rehearsal.promote import RehearsalPromote
from reprise.tasks.rehearsal.reward import CheckReward
from reprise.tasks.rehearsal.tiny_models import MakeTinyModels
from reprise.tasks.rehearsal.train import RehearsalTrain
from reprise.tasks.rivals import ScoreChampion, ScoreReference
from reprise.tasks.train import Train

Kind = Literal["pipeline", "rehearsal", "trial", "sweep", "candidate", "comparison", "evaluate", "image"]
"""A `sweep` holds the pool for its `candidate`s, which only train. Parity is `trial`s, and then `comparison`s."""


class Node(NamedTuple):
    stage: type[Stage[Any]]
    kinds: Collection[Kind]
    needs: tuple[str, ...] = ()
    """The earlier stages that it depends on, if the run has them. Prefect draws these edges."""
    each_phase: bool = False
    """Neighbours with this flag run together for the first phase, then for the second, and so on."""


GRAPH = (
    # A rehearsal builds the image first, since it takes torch to make the tiny model that the check reads.
    Node(Image, ["rehearsal"]),
    Node(CheckReward, ["rehearsal"], needs=("image",)),
    Node(MakeTinyModels, ["rehearsal"], needs=("image",)),
    # Before any device is taken.
    Node(Check, ["pipeline", "rehearsal", "trial", "sweep", "candidate", "evaluate"], needs=("twin",)),
    Node(Image, ["pipeline", "trial", "sweep", "candidate", "comparison", "evaluate"], needs=("check",)),
    Node(ImageAlone, ["image"]),
    # On the pool's devices.
    Node(Pool, ["pipeline", "rehearsal", "trial", "sweep", "candidate", "comparison", "evaluate"], needs=("image",)),
    Node(Train, ["pipeline", "trial", "candidate"], needs=("check", "pool"), each_phase=True),
    Node(RehearsalTrain, ["rehearsal"], needs=("check", "pool"), each_phase=True),
    Node(Convert, ["pipeline", "trial"], needs=("train",), each_phase=True),
    Node(ConvertEarlierPhases, ["candidate"], needs=("train",), each_phase=True),
    Node(RehearsalConvert, ["rehearsal"], needs=("train",), each_phase=True),
    Node(Evaluate, ["pipeline", "rehearsal", "trial"], needs=("convert", "pool"), each_phase=True),
    Node(EvaluateGivenModel, ["evaluate"], needs=("check", "pool")),
    Node(FixedBatch, ["comparison"], needs=("pool",)),
    Node(ScoreChampion, ["pipeline"], needs=("evaluate",)),
    Node(ScoreReference, ["pipeline"], needs=("evaluate",)),
    # The pool is released after the last stage that runs a job.
    Node(Publish, ["pipeline"], needs=("evaluate",)),
    Node(Promote, ["pipeline"], needs=("evaluate", "champion", "reference", "publish")),
    Node(RehearsalPromote, ["rehearsal"], needs=("evaluate",)),
)


def nodes_of(kind: Kind) -> list[Node]:
    return [node for node in GRAPH if kind in node.kinds]


def _kind_of(run: Run) -> Kind:
    if not run.record.is_trial or run.record.kind != "pipeline":
        return run.record.kind
    # Of a sweep's trials, only the winner has been evaluated.
    return "candidate" if run.record.parent and not (run.folder / Evaluate.name).exists() else "trial"


def run_stages(context: Context, kind: Kind | None = None, *, may_skip: bool = False) -> None:
    """Runs the stages of that kind, by default the run's own. With `may_skip`, a run of a series may raise Skipped."""
    run = context.run
    nodes = nodes_of(kind or _kind_of(run))
    context = replace(context, early_checks=[node.stage.check_early for node in nodes], may_skip=may_skip)
    # For `--from`. A retry of a parity run has the whole pipeline.
    run.record.stage_names = tuple(node.stage.name for node in nodes_of(run.record.kind))

    def run_in_order(part: Sequence[Node]) -> None:
        for each_phase, group in groupby(part, key=lambda node: node.each_phase):
            for own, node in product(context.for_each_phase() if each_phase else [context], group):
                node.stage.run_in(replace(own, needs=node.needs))

    after_jobs = max((place for place, node in enumerate(nodes, 1) if issubclass(node.stage, JobStage)), default=0)
    try:
        run_in_order(nodes[:after_jobs])
    finally:
        if context.shared.pool and not context.shared.keeps_pool:
            context.shared.pool.release()
    run_in_order(nodes[after_jobs:])
