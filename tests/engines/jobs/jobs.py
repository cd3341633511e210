"""Jobs on a real pool, as their stages submit them, but without Prefect and MLflow."""

from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import psutil

from reprise.artifacts.files.documents import read_table
from reprise.artifacts.formats.jobs import Attempt
from reprise.artifacts.formats.outputs import Environment
from reprise.artifacts.formats.rollouts import from_table
from reprise.artifacts.store.runs import Run, RunRecord, StageStatus, run_lock
from reprise.artifacts.store.workspace import Workspace
from reprise.engines.accelerators import find_accelerator
from reprise.engines.pools.local import LocalPool
from reprise.engines.system.processes import end_processes
from reprise.flows.recipe_files import read_recipe
from reprise.tasks.base.context import Result
from reprise.tasks.check import Check
from reprise.tasks.pool import Pool
from reprise.tasks.train import Train
from tests.engine_pytest import engine_python
from tests.tasks.contexts import without_servers
from tests.watching import descendants, eventually, with_command

RUN = "abc123"


class Job:
    make_stage = Train

    def __init__(self, user, pool, api, *overrides):
        run = Run(user.workspace / "runs" / RUN, RunRecord(recipe=read_recipe("recipe.yaml", overrides, user.folder)))
        context = without_servers(Workspace(user.workspace), run)
        check, environment = Check(context), Environment(digest="image", python=engine_python(), built=False)
        stage = self.stage = self.make_stage(
            context, Pool(context, environment), Result(check.produce(), check.folder, digest="")
        )
        stage.logs.mkdir(parents=True, exist_ok=True)
        run.record.progress.stages[stage.name] = StageStatus(state="running", fingerprint=stage.fingerprint)
        run.save()
        self.folder, self.attempt = stage.folder, Attempt.numbered(stage.logs, Attempt.count(stage.logs) + 1)
        with patch("reprise.tasks.base.prefect_ui.get_run_logger"):
            stage.job().write(self.attempt.spec)
        self._api, self._id, self._events = api, f"{stage.fingerprint}-{self.attempt.folder.name}", []
        arguments = ["-m", f"reprise.engines.jobs.{stage.module}", str(self.attempt.folder), str(pool.lease.path)]
        pool.submit(self._id, arguments, context.code, self.attempt.log)

    def events(self, *kinds):
        self._events += self.attempt.events.read_new()
        return [event for event in self._events if event.kind in kinds]

    def steps(self):
        return [event for event in self.events("metrics") if "reward" in event.values]

    def said(self, text):
        return [event.message for event in self.events("progress", "warning", "alarm") if text in event.message]

    def wait_until(self, condition):
        eventually(lambda: condition() or self._api.status(self._id).ended)
        assert condition(), self.attempt.log.read_text()[-3000:]

    def wait_for(self, text):
        self.wait_until(lambda: self.said(text))

    def wait_for_steps(self, count):
        goal = len(self.steps()) + count
        self.wait_until(lambda: len(self.steps()) >= goal)

    def outcome(self):
        eventually(lambda: self._api.status(self._id).ended)
        (event,) = self.events("result", "error")
        return event

    def result(self):
        outcome = self.outcome()
        assert outcome.kind == "result", outcome.message
        return outcome.values

    def samples(self, kind):
        """By step."""
        return {int(file.stem[5:]): from_table(read_table(file)) for file in sorted((self.folder / kind).glob("*"))}

    def generator(self, name):
        """Its server's process first, and then those under it."""
        log = self.attempt.folder / f"{name}.log"
        (server,) = [each for each in with_command("sglang.launch") if Path(f"/proc/{each.pid}/fd/1").samefile(log)]
        return [server, *server.children(recursive=True)]


@contextmanager
def running_pool(user, devices, nodes=1, kind=Job):
    """Gives a function that starts a job from overrides of the user's recipe, after ending any earlier one."""
    pool = LocalPool(user.root / "pool", engine_python(), find_accelerator("cpu"), devices=devices, nodes=nodes)

    def start(*overrides):
        api.end(api.live_jobs())
        return kind(user, pool, api, *overrides)

    try:
        with pool.running() as api, run_lock(user.workspace / "runs" / RUN):
            yield start
        assert descendants() == []
    finally:
        end_processes(psutil.Process().children(), patience=5)


def node_of(process: psutil.Process):
    return next(parent for parent in process.parents() if parent.name() == "raylet")
