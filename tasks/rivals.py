"""The champion and reference stages: score the export's rivals on sets that they have no stored responses for.

A rival is a model that the promotion gate compares the export with, besides the starting model: the champion, and
for each guard set a fixed reference version and the base model.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from reprise.artifacts.errors import InputError
from reprise.artifacts.files.documents import DamagedError, read_table
from reprise.artifacts.formats.outputs import Scores, SetScore
from reprise.artifacts.store.runs import RunRecord
from reprise.artifacts.tracking.registry import CHAMPION, Registry, Version, weights_of
from reprise.artifacts.tracking.server import mlflow_errors
from reprise.tasks.base.context import Context
from reprise.tasks.base.prefect_ui import log_warning
from reprise.tasks.base.retry import with_retries
from reprise.tasks.evaluate import Candidate, Evaluate, eval_inputs


class ScoreChampion(Evaluate):
    name = "champion"

    @classmethod
    def run_in(cls, context: Context) -> None:
        """A rival that cannot be scored gets a warning here. The gate then refuses the export, and says why."""
        recipe, pool, scored = context.run.recipe, context.pool, context.result("evaluate", Scores)
        inputs = eval_inputs(context)
        starting = inputs.checked.output.model.folder

        def own_rivals() -> list[Rival]:
            with mlflow_errors("name the champion"):
                registry = Registry(context.mlflow, recipe.registered_name)
                rivals = rivals_of(registry, context.run.record, Candidate.exported(context).digest)
            return [each for each in rivals if each.stage == cls.name]

        def wait_without_devices(message: str) -> None:
            pool.release()
            log_warning(cls.name, message)

        for rival in with_retries(own_rivals, recipe.recovery.retries, wait_without_devices):
            sets = rival.among(scored.output.sets)
            if all(_is_complete(rival.samples.get(score.conditions)) for score in sets):
                continue
            try:
                model = with_retries(partial(_weights, context, rival), recipe.recovery.retries, wait_without_devices)
            except (DamagedError, InputError) as error:
                log_warning(cls.name, f"{rival.title} cannot be scored. {error}")
                continue
            if model.folder == starting:
                files = {each.conditions: scored.folder / each.baseline_responses for each in sets}
            elif mismatch := model.mismatch(starting):
                log_warning(
                    cls.name, f"{rival.title} cannot be scored: it has another {mismatch} than this run's model"
                )
                continue
            else:
                result = cls(context, pool, inputs if rival.guards is None else inputs.of_guards(recipe), model).run()
                files = {each.conditions: result.folder / each.answers for each in result.output.sets}
            context.shared.rival_responses[rival.title] = files

    def report(self, output: Scores) -> None:
        self.log_info(", ".join(f"{score.name}: {score.accuracy:.1%}" for score in output.sets))


class ScoreReference(ScoreChampion):
    name = "reference"


class Rival(NamedTuple):
    title: str
    version: Version | None
    """None for the base model."""
    samples: Mapping[str, Path]
    """Its stored responses, by a set's fingerprint."""
    if_unscored: str
    """The advice to give if it could not be scored."""
    guards: Collection[str] | None = None
    """The sets that it is the reference of. None for the champion, which counts on all."""

    @property
    def stage(self) -> str:
        return ScoreChampion.name if self.guards is None else ScoreReference.name

    def among(self, scores: Sequence[SetScore]) -> list[SetScore]:
        return [each for each in scores if self.guards is None or each.name in self.guards]


def rivals_of(registry: Registry, record: RunRecord, digest: str) -> list[Rival]:
    """For the export with that digest. The champion moves with each promotion, so guard sets have fixed ones too."""
    champion, guards = registry.aliased(CHAMPION), record.recipe.eval.max_drops
    start, rivals = starting_version(record), []
    if champion and champion.digest != digest:
        advice = "If this is another task, give it its own `promote.name`."
        rivals.append(Rival(f"the champion (version {champion.number})", champion, champion.samples, advice))
    versions, guarded = dict[str, Version](), defaultdict(list)
    for guard in guards:
        version = registry.reference(guard)
        if version and version.digest != digest and version.number not in (start, champion and champion.number):
            versions[version.number] = version
            guarded[version.number].append(guard)
    for number, version in versions.items():
        advice = "Restore its weights. To hold the set to the champion from now on, give the set a new `name`."
        rivals.append(Rival(f"the reference (version {number})", version, version.samples, advice, guarded[number]))
    if start and guards:
        advice = "`model.path` must be the model that the champion comes from."
        rivals.append(Rival("the base model", None, registry.base_samples(record.recipe.model.path), advice, guards))
    return rivals


def starting_version(record: RunRecord) -> str | None:
    """None for a run that starts from the base model."""
    return record.champion.version if record.champion and record.recipe.model.start_from == "champion" else None


def _weights(context: Context, rival: Rival) -> Candidate:
    if rival.version:
        return Candidate(weights_of(rival.version, context.workspace), rival.version.digest or "")
    return Candidate.at(context.run.pinned(context.run.record.recipe.model.path), context)


def _is_complete(samples: Path | None) -> bool:
    """A reward that failed may work this time."""
    try:
        return samples is not None and not read_table(samples)["reward"].null_count
    except DamagedError:
        return False
