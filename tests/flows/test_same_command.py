"""After a flow is killed, `status` follows its job, and the same command goes on with its run."""

import shutil
import threading
from contextlib import contextmanager

import psutil
import pytest

from reprise.artifacts.data.sets.snapshots import take_snapshot
from reprise.artifacts.errors import InputError
from reprise.artifacts.formats.events import Event
from reprise.artifacts.formats.jobs import Attempt
from reprise.artifacts.store.runs import Progress, Run, RunRecord, StageStatus, SubmittedJob, as_crashed, run_lock
from reprise.artifacts.store.workspace import Workspace
from reprise.engines.pools.base import pool_lease
from reprise.engines.system.processes import end_processes
from reprise.flows.recipe_files import read_recipe
from reprise.flows.runtime.reattaching import run_to_continue
from reprise.flows.runtime.summaries import describe_runs
from reprise.tasks.base.input_digests import input_digests
from tests.files import write_rows
from tests.flows.records import stage_folder
from tests.flows.user import User
from tests.watching import eventually, with_command

pytestmark = pytest.mark.integration  # the tiny models come from the engine environment


@pytest.fixture
def user(tmp_path, tiny_models):
    return User(tmp_path, shutil.copytree(tiny_models / "qwen3", tmp_path / "model"))


def request(user, *overrides, command="the same", series=None):
    return RunRecord(recipe=read_recipe("recipe.yaml", overrides, user.folder), command=command, series=series)


def killed_at_step_9(user, series=None):
    """As its flow leaves it, with a job that has since got to step 100."""
    workspace, record = Workspace(user.workspace), request(user, series=series)
    if series:
        record.snapshots = {each.selection: take_snapshot(each, workspace)[0] for each in record.recipe.sources}
    record.inputs = input_digests(workspace, record)
    record.progress = Progress(step=9, stages={"train": StageStatus(state="running", fingerprint="abc")})
    (run := Run(workspace.runs / "first", record)).save()
    job = SubmittedJob(Attempt.numbered(run.folder / "train/abc/logs", 1))
    job.attempt.folder.mkdir(parents=True)
    job.attempt.spec.touch()
    job.awaited.touch()
    for step in range(1, 101):
        job.attempt.events.metrics(step, {"reward": 0.5})
    return run, job.attempt.events


def job_of(run):
    return pool_lease(run.cluster_folder).held()


def chosen(user, record):
    found = run_to_continue(Workspace(user.workspace), record)
    return found and found.id


def change_the_data(user):
    write_rows(user.folder / "train.jsonl", [{"question": "new", "answer": 7}])


@pytest.mark.parametrize("is_closed", [False, True])
def test_status_follows_the_job(user, is_closed):
    run, events = killed_at_step_9(user)
    if is_closed:  # by the reconciler
        as_crashed(run.record.progress).ended = 1.0
        run.save()

    def seen():
        (summary,) = Workspace(user.workspace).summaries()[0]
        assert (summary["step"], summary["flow_has_gone"]) == (100, True)
        assert f"{summary['state']:10} step 100" in describe_runs([summary])
        return summary["state"], summary["stages"]["train"]["state"], (summary["failure"] or {}).get("message")

    with job_of(run):
        assert seen() == ("running", "running", None)
    assert seen()[:2] == ("failed", "failed") and "and so has its job" in seen()[2]
    events.append(Event(kind="result"))
    assert seen()[:2] == ("failed", "completed") and "has finished since" in seen()[2]


def test_status_gives_the_error_of_a_job_that_failed_alone(user):
    run, events = killed_at_step_9(user)
    events.append(Event(kind="error", message="The reward raised."))
    assert run.summary()["failure"]["message"] == "The reward raised."


def test_the_same_recipe_goes_on_whether_or_not_the_job_lives_and_another_does_not(user):
    run, _ = killed_at_step_9(user)
    (user.folder / "train.jsonl").touch()
    with job_of(run):
        assert chosen(user, request(user)) == chosen(user, request(user, command="from elsewhere")) == "first"
        assert chosen(user, request(user, "seed=1", command="another")) is None
    assert chosen(user, request(user)) == "first"


@pytest.mark.parametrize("what", ["the data", "the model", "the recipe"])
def test_after_a_change_a_live_job_is_neither_ended_nor_doubled(user, what):
    run, _ = killed_at_step_9(user)
    if what == "the data":
        change_the_data(user)
    elif what == "the model":
        (user.folder / "model/generation_config.json").write_text("{}")
    new = request(user, *["seed=1"] * (what == "the recipe"))
    with job_of(run), pytest.raises(InputError, match=f"at step 100. Since it began, {what} changed"):
        chosen(user, new)
    assert chosen(user, new) is None


def test_a_live_flow_is_not_doubled_unless_the_data_is_new(user):
    run, _ = killed_at_step_9(user)
    with run_lock(run.folder):
        with pytest.raises(InputError, match="Run first is going on in another process"):
            chosen(user, request(user))
        change_the_data(user)
        assert chosen(user, request(user)) is None


@pytest.mark.parametrize("state", ["completed", "cancelled", "failed"])
def test_a_run_that_its_flow_has_ended_is_not_continued(user, state):
    run, _ = killed_at_step_9(user)
    run.record.progress.state = state
    run.save()
    assert chosen(user, request(user)) is None


def test_a_series_finishes_a_live_job_on_its_snapshot_and_else_takes_the_new_data(user):
    run, _ = killed_at_step_9(user, series="weekly")
    assert (chosen(user, request(user, series="weekly")), chosen(user, request(user))) == ("first", None)
    change_the_data(user)
    with job_of(run):
        assert chosen(user, request(user, series="weekly")) == "first"
    assert chosen(user, request(user, series="weekly")) is None


def test_a_job_that_is_about_to_be_ended_saves_first(user):
    run, events = killed_at_step_9(user)
    job = SubmittedJob.latest(run.folder)
    assert (job.let_save(60), job.attempt.stop.exists()) == (None, False)  # it is dead

    def save_when_told():
        eventually(job.attempt.is_told_to_stop)
        events.append(Event(kind="stopped", step=100))

    with job_of(run):
        threading.Thread(target=save_when_told).start()
        assert job.let_save(60) == 100


@contextmanager
def held(process):
    process.suspend()
    try:
        yield
    finally:
        process.resume()


@pytest.mark.slow
def test_one_training_outlives_a_killed_command_and_a_killed_deployment(user):
    command = ["run", "recipe.yaml", "train.steps=150"]

    def only_run():
        (summary,) = Workspace(user.workspace).summaries()[0]
        return summary

    try:
        deployment = user.succeeds("deploy", *command[1:])["deployment"]
        shutil.copy(user.folder / "recipe.yaml", user.folder / "recipe.yml")
        assert "The deployment `recipe` runs" in user.reprise("deploy", "recipe.yml").err
        assert "another REPRISE_WEBHOOK_URL" in user.reprise("up", REPRISE_WEBHOOK_URL="http://127.0.0.1:9").err
        first = user.start("reprise", *command)
        first.wait_for("step 3/")
        (driver,) = [each for each in with_command("reprise.engines.jobs.train") if each.name() == "python"]
        with held(driver):
            beside = user.reprise(*command)
            assert (beside.code, "is going on in another process" in beside.err) == (2, True), beside.err
            first.process.kill()
            first.wait()
            heard = Run.open(user.workspace / "runs" / only_run()["run"]).record.progress.step
        eventually(lambda: only_run()["step"] > heard + 5)

        with held(driver):
            (listed,) = user.succeeds("status")["runs"]
            assert (listed["state"], listed["flow_has_gone"], listed["step"] > heard + 5) == ("running", True, True)
            second = user.start("reprise", *command)
            second.wait_for("attaching to the job")
            second.process.kill()
            second.wait()

            flow_run = user.start_deployment(deployment)
            eventually(lambda: not (found := only_run())["flow_has_gone"] and "train" in found["stages"])
            (flow,) = [each for each in with_command("prefect.engine") if each.cmdline()[-1] == "prefect.engine"]
            flow.kill()
            assert user.ending_of(flow_run) == "Crashed"
        eventually(lambda: only_run()["stages"]["train"]["state"] == "completed", seconds=600)
        assert (only_run()["state"], only_run()["step"]) == ("failed", 150)

        retry = {"type": "SCHEDULED", "name": "AwaitingRetry"}  # what the button sends
        user.prefect_api(f"/flow_runs/{flow_run}/set_state", state=retry, force=True)
        assert user.ending_of(flow_run, count=2) == "Completed"
        done = only_run()
        assert (done["state"], done["step"], done["flow_has_gone"]) == ("completed", 150, False)
        assert [each.name for each in stage_folder(done, "train").glob("logs/attempt-*")] == ["attempt-1"]
        assert not with_command("raylet")
    finally:
        user.reprise("down")
        end_processes(psutil.Process().children(), patience=20)
