"""The promote stage: registers the export in MLflow, and makes it the champion if it has earned that."""

import time
from contextlib import suppress
from typing import Any

from reprise.artifacts.errors import RepriseError, TransientError
from reprise.artifacts.files.documents import DamagedError
from reprise.artifacts.files.locks import locked
from reprise.artifacts.formats.differences import AGAINST_THE_CHAMPION
from reprise.artifacts.formats.outputs import Exported, Scores, Verdict
from reprise.artifacts.report.text import verdict_markdown
from reprise.artifacts.tracking.packaging import package, settings_of
from reprise.artifacts.tracking.registry import CHAMPION, PATH, RUN, SETTINGS, SOURCES, URI, Registry, Version
from reprise.artifacts.tracking.requirements import require_usable
from reprise.artifacts.tracking.server import mlflow_errors
from reprise.engines.evaluation.gate import Bounds, Finding, against
from reprise.tasks.base.context import Context
from reprise.tasks.base.differences import differences_of
from reprise.tasks.base.model_version import serving_settings, source_digests, version_tags
from reprise.tasks.base.prefect_ui import log_warning
from reprise.tasks.base.stage import Stage
from reprise.tasks.rivals import rivals_of, starting_version

_WAS_PROMOTED = "reprise.crowned"
_EXAMPLES = 5


class Promote(Stage[Verdict]):
    name = "promote"
    output_type = Verdict
    reusable = False  # the champion may have changed

    @classmethod
    def check_early(cls, context: Context) -> None:
        """An outage does not hold up training, since MLflow may well be back by its end."""
        try:
            warnings = require_usable(context.mlflow, context.run.recipe.registered_name)
        except TransientError as error:
            warnings = [f"the right to register the model is not checked. {error}"]
        for warning in warnings:
            log_warning("mlflow", warning)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._exported = context.result("convert", Exported)
        self._scored = context.result("evaluate", Scores)
        self._bounds = Bounds.of(self.recipe)

    def reads(self) -> dict[str, Any]:
        return {
            "name": self.recipe.registered_name,
            **self._bounds._asdict(),
            "export": self._exported.digest,
            "scores": self._scored.digest,
        }

    def produce(self) -> Verdict:
        # Two runs at once would each beat the same champion, and the later would win unjudged.
        with locked(self.context.workspace.registry_lock), mlflow_errors("register the model"):
            registry = Registry(self.context.mlflow, self.recipe.registered_name)
            return self.judge(registry, self._register(registry))

    def _register(self, registry: Registry) -> Version:
        run_id = self.context.mlflow.ensure_run(self.context.pipeline_run.identity, time.time())
        version, scored = registry.register(self._exported.digest, run_id), self._scored
        self._tag(registry, version, version_tags(self.context))
        registry.note_samples(version, {each.conditions: scored.folder / each.answers for each in scored.output.sets})
        self._package(registry, version)
        return version

    def _package(self, registry: Registry, version: Version) -> None:
        """Comes before promotion, since a server loads a new champion at once. A former one keeps its settings."""
        settings, workspace = None, self.context.workspace
        if version.tags.get(_WAS_PROMOTED) == "true" and SETTINGS in version.tags:
            with suppress(DamagedError):
                settings = settings_of(registry, version, workspace)
        tagged = registry.version(version.number) or version
        package(registry, tagged, settings or serving_settings(self.context), workspace)

    @staticmethod
    def _tag(registry: Registry, version: Version, tags: dict[str, Any]) -> None:
        """A version that was ever promoted keeps the evidence for that. Only the place of its weights can change."""
        if version.tags.get(_WAS_PROMOTED) == "true":
            tags = {name: value for name, value in tags.items() if name in (PATH, URI, RUN)}
        registry.tag(version, tags)

    def judge(self, registry: Registry, version: Version) -> Verdict:
        """The promotion gate. It moves the `champion` alias to the version if every finding passes."""
        champion = registry.aliased(CHAMPION)
        is_champion = champion is not None and champion.number == version.number
        findings = self._compare(registry)
        if not is_champion and (reason := self._why_it_is_barred(registry, version)):
            findings.append(Finding(False, reason))
        if champion and not is_champion and not self._is_for_the_task_of(champion):
            text = (
                f"Version {champion.number} has none of this run's data, and may be in use for another task. "
                f"Give this one its own `promote.name`, or set `promote.name={registry.name}` to replace it."
            )
            findings.append(Finding(False, text))
        promoted, reasons = all(each.passed for each in findings), [each.text for each in findings]
        if promoted:
            if (now := registry.aliased(CHAMPION)) and now.number != (champion and champion.number):
                return self.judge(registry, version)  # the lock does not reach other workspaces
            registry.fix_references(self._bounds.max_drops, champion or version)
            registry.set_champion(version)
        elif is_champion:
            reasons.append("It stays the champion by an earlier verdict.")
        self._tag(
            registry, version, {"reprise.verdict": " ".join(reasons)[:4000], _WAS_PROMOTED: str(promoted).lower()}
        )
        return Verdict(
            name=registry.name,
            version=version.number,
            promoted=promoted,
            reasons=tuple(reasons),
            rival=champion.number if champion and not is_champion else None,
        )

    def _compare(self, registry: Registry) -> list[Finding]:
        scores, folder, record = self._scored.output.sets, self._scored.folder, self.context.run.record
        starting = {each.conditions: folder / each.baseline_responses for each in scores}
        findings = against("the starting model", starting, scores, folder, self._bounds)
        if not starting_version(record):
            guards = [each.conditions for each in scores if each.name in self._bounds.max_drops]
            registry.note_base_samples(record.recipe.model.path, {each: starting[each] for each in guards})
        for rival in rivals_of(registry, record, self._exported.digest):
            new = self.context.shared.rival_responses.get(rival.title, {})
            if rival.version:
                registry.note_samples(rival.version, new)
            else:
                registry.note_base_samples(record.recipe.model.path, new)
            responses = {**rival.samples, **new}
            findings += against(rival.title, responses, rival.among(scores), folder, self._bounds, rival.if_unscored)
        return findings

    def _is_for_the_task_of(self, champion: Version) -> bool:
        """All recipes that start from one model have the same default name."""
        record = self.context.run.record
        if record.recipe.promote.name or starting_version(record) or SOURCES not in champion.tags:
            return True
        return not set(champion.tags[SOURCES].split()).isdisjoint(source_digests(record.recipe))

    def _why_it_is_barred(self, registry: Registry, version: Version) -> str | None:
        """A rollback or a replacement stands, however well the version scores."""
        restoring = f"`reprise rollback --to {version.number}` makes it the champion."
        if version.was_rolled_back:
            return f"It was rolled back. {restoring}"
        if version.tags.get(_WAS_PROMOTED) == "true":
            return f"It has been the champion, and was replaced. {restoring}"
        start = registry.version(number) if (number := starting_version(self.context.run.record)) else None
        if start and start.was_rolled_back:
            return f"It was trained from version {start.number}, which has been rolled back. Start a new run."
        return None

    def _compare_with_the_champion(self, verdict: Verdict) -> None:
        """For the report of a refused model. The champion's run may be gone, or be another workspace's."""
        context, file = self.context, self.logs / AGAINST_THE_CHAMPION
        file.unlink(missing_ok=True)
        if not verdict.promoted and verdict.rival:
            with suppress(RepriseError):
                with mlflow_errors("name the champion's run"):
                    champion = Registry(context.mlflow, verdict.name).version(verdict.rival)
                theirs = context.workspace.find_run(champion.tags.get(RUN, "") if champion else "")
                differences_of(theirs, context.run, context.workspace, _EXAMPLES).write(file)

    def metrics(self, output: Verdict) -> dict[str, float]:
        return {"promoted": output.promoted}

    def report(self, output: Verdict) -> None:
        context = self.context
        context.run.record.progress.verdict = output
        self._compare_with_the_champion(output)
        context.publisher.show_markdown("verdict", verdict_markdown(output))
        text = f"version {output.version} of {output.name} is {'' if output.promoted else 'not '}promoted."
        self.log_info(text)  # the run's summary and the verdict's artifact have the reasons
        if context.pipeline_run.set_tags({"reprise.verdict": f"version {output.version}, promoted: {output.promoted}"}):
            context.notices.add("verdict", " ".join([text, *output.reasons]), **output.model_dump(mode="json"))
