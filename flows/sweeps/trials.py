"""Runs a sweep's trials one after another on its pool, and then sends the best run on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from prefect import flow

from reprise.artifacts.errors import EngineError, InputError
from reprise.artifacts.files.digests import digest_of
from reprise.artifacts.formats.events import Event
from reprise.artifacts.formats.outputs import Usage
from reprise.artifacts.formats.sweeps import Sweep, Trial
from reprise.artifacts.recipe.load import override_recipe
from reprise.artifacts.recipe.schema import Recipe
from reprise.artifacts.store.curves import steps_of
from reprise.artifacts.store.results import phases_of
from reprise.artifacts.store.runs import RECORD, Run, RunRecord
from reprise.engines.images.spec import spec_of
from reprise.engines.pools.base import DeviceRequest, pool_lease
from reprise.flows.graph import Kind, run_stages
from reprise.flows.runtime.attempts import FLOW, Ending, attempt
from reprise.flows.runtime.cancellation import Cancel
from reprise.tasks.base.context import Context, Shared
from reprise.tasks.base.input_digests import changed_inputs
from reprise.tasks.base.prefect_ui import log_info, log_warning
from reprise.tasks.base.series import Skipped
from reprise.tasks.evaluate import Evaluate
from reprise.tasks.promote import Promote


def run_sweep(context: Context) -> None:
    """The sweep is a run of its own, which checks the recipe and holds the pool."""
    sweep = context.run.record.sweep
    assert sweep
    run_stages(context)
    sweep.inputs = sweep.inputs or context.run.record.inputs
    if not context.run.record.is_trial:
        Promote.check_early(context)
    try:
        _Sweeper(context, sweep).run()
    finally:
        context.pool.release()


def require_outside_a_live_sweep(run: Run) -> None:
    """A trial's job runs in its sweep's pool, where a retry of the trial alone would not find it."""
    if not (parent := run.record.parent) or run.record.progress.state == "completed":
        return
    if pool_lease(Run(run.folder.with_name(parent), run.record).cluster_folder).is_wanted():
        raise InputError(f"Run {run.id} is a trial of the sweep {parent}, whose pool is in use. Retry the sweep.")


class _Sweeper:
    def __init__(self, context: Context, sweep: Sweep) -> None:
        self._context, self._sweep, self._run = context, sweep, context.run

    def run(self) -> None:
        from reprise.flows.sweeps.search import next_values  # other runs need no Optuna

        trials = self._sweep.trials
        if self._sweep.winner and not (self._context.workspace.runs / self._sweep.winner / Evaluate.name).exists():
            self._sweep.winner = None  # it has not met the gate's sets, so the choice is still open
        for trial in trials:
            if trial.state in ("running", "failed") and not self._sweep.winner:  # a retry gives each another chance
                self._try(trial)
        while not self._sweep.winner and (values := next_values(self._sweep)):
            trials.append(Trial(values=values))
            self._try(trials[-1])
        if not (completed := [trial for trial in trials if trial.score is not None]):
            raise EngineError(
                f"No trial has completed. `reprise status {trials[-1].runs[-1]}` says why the last failed."
            )
        best = max(completed, key=lambda trial: trial.score or 0)
        self._sweep.winner = self._sweep.winner or best.runs[best.scores.index(max(best.scores))]
        self._run.save()
        log_info("sweep", f"run {self._sweep.winner} has won, with {' '.join(best.overrides)}")
        self._context.pipeline_run.set_tags(
            {"sweep.winner": self._sweep.winner, **_prefixed("sweep.best.", best.values)}
        )
        self._send_on(self._sweep.winner)

    def _try(self, trial: Trial) -> None:
        number, seeds = self._sweep.trials.index(trial) + 1, self._sweep.plan.seeds
        trial.state = "running"
        for place in range(len(trial.scores), len(seeds)):
            run_id, title = digest_of([self._run.id, number, seeds[place]])[:12], f"trial-{number}-seed-{seeds[place]}"
            trial.runs[place:] = [run_id]
            self._run.save()
            log_info("sweep", f"{title} is run {run_id}, with {' '.join(trial.overrides)}")
            record = partial(self._record, trial, seeds[place], title)
            run = self._attempt(run_id, title, record, "candidate", None if place else self._watch)
            if not run or run.record.progress.state == "failed":
                trial.state = "failed"
                self._context.pool.release()  # it may be the pool that has failed
                log_warning("sweep", f"{title} has failed, and the sweep goes on without it")
                break
            curve = _curve(phases_of(run)[-1].folder("train"))
            trial.curve = trial.curve if place else curve
            if run.record.progress.state == "skipped" or not curve:
                trial.state = "stopped"
                break
            trial.scores.append(max(curve.values()))
        else:
            trial.state = "completed"
            self._context.pipeline_run.log_metrics({f"sweep/trial-{number}": trial.score})
        self._run.save()

    def _record(self, trial: Trial, seed: int, title: str) -> RunRecord:
        own = self._run.record
        # No trial may see the gate's sets.
        overrides = [*trial.overrides, f"seed={seed}", *["eval.every=null"] * bool(own.recipe.eval.every)]
        return RunRecord(
            recipe=override_recipe(own.recipe, overrides, Path(self._sweep.plan.directory)),
            name=f"{own.name or self._run.id}/{title}",
            tags=own.tags,
            note=" ".join(trial.overrides),
            is_trial=True,
            parent=self._run.id,
            reuses=[self._run.id, *(run for each in self._sweep.trials for run in each.runs)],
            **own.model_dump(include={"champion", "commits"}),
        )

    def _watch(self, stage_folder: Path, event: Event, last_step: int) -> None:
        from reprise.flows.sweeps.search import is_poor

        if _score(event) is not None and event.step < last_step:
            curve = {step: score for step, score in _curve(stage_folder).items() if step <= event.step}
            if is_poor(self._sweep, curve):
                raise Skipped(f"The sweep stopped it at step {event.step}, as it was below the median on validation.")

    def _send_on(self, run_id: str) -> None:
        is_trial = self._run.record.is_trial
        run = self._attempt(run_id, "winner", None, "trial" if is_trial else "pipeline", None)
        if not run or run.record.progress.state != "completed":
            raise EngineError(f"The winner could not be finished. `reprise status {run_id}` says why.")
        progress, own = self._run.record.progress, run.record.progress
        progress.eval, progress.verdict, progress.step = own.eval, own.verdict, own.step
        progress.model = own.model and f"../{run_id}/{own.model}"

    def _attempt(
        self,
        run_id: str,
        title: str,
        record: Callable[[], RunRecord] | None,
        kind: Kind,
        watch: Callable[[Path, Event, int], None] | None,
    ) -> Run | None:
        """None if the run could not begin."""
        if changes := changed_inputs(self._context.workspace, self._run.record, self._sweep.inputs):
            raise InputError(f"Since the sweep began, {' and '.join(changes)} changed. Undo that, and retry it.")

        def opened(folder: Path) -> Run:
            run = Run.open(folder) if (folder / RECORD).exists() or not record else Run(folder, record())
            run.record.is_trial = kind != "pipeline"
            return run

        def work(context: Context) -> None:
            pool = self._context.pool
            if not (shares := _pool_of(context.run.recipe) == _pool_of(self._run.recipe)):
                pool.release()
            shared = Shared(pool=pool if shares else None, keeps_pool=shares and kind == "candidate", watch=watch)
            shared.may_train = kind == "candidate"
            with _naming_the_lease(context.run, self._run) if shares else nullcontext():
                run_stages(replace(context, shared=shared), kind)

        @flow(name=FLOW, flow_run_name=title, persist_result=False)
        def trial_run() -> Ending:
            return attempt(run_id, opened, work)

        folder = self._context.workspace.runs / run_id
        try:
            if trial_run(return_state=True).is_cancelled():
                raise Cancel
        finally:
            self._add_usage(folder)
        return Run.open(folder) if (folder / RECORD).exists() else None

    def _add_usage(self, folder: Path) -> None:
        runs = [folder.with_name(run) for trial in self._sweep.trials for run in trial.runs]
        used = [
            each for run in runs if (run / RECORD).exists() for each in Run.open(run).record.progress.usage.values()
        ]
        self._run.record.progress.usage["trials"] = sum(used, Usage())


@contextmanager
def _naming_the_lease(trial: Run, sweep: Run) -> Iterator[None]:
    """A link that stays after a kill, by which `status` and `down` see that the trial's job is alive."""
    link = pool_lease(trial.cluster_folder).path
    link.parent.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(pool_lease(sweep.cluster_folder).path)
    try:
        yield
    finally:
        link.unlink()


def _curve(stage_folder: Path | None) -> dict[int, float]:
    events = steps_of(stage_folder) if stage_folder else []
    return {each.step: score for each in events if (score := _score(each)) is not None}


def _pool_of(recipe: Recipe) -> object:
    """What must be equal for two runs to use one pool."""
    return recipe.pool, recipe.image, spec_of(recipe).digest, DeviceRequest.of(recipe).devices


def _score(event: Event) -> float | None:
    """Higher is better. A loss that is not finite is stored as None."""
    loss = event.values.get("validation/loss")
    return event.values.get("validation/score", None if loss is None else -loss)


def _prefixed(prefix: str, values: dict[str, str]) -> dict[str, str]:
    return {prefix + key: value for key, value in values.items()}
