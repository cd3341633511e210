"""What happens to runs on the servers and the worker of `reprise up`."""

import json
import re
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from reprise.artifacts.files.documents import read_table
from reprise.artifacts.store.workspace import Workspace
from reprise.engines.system.processes import end_processes
from reprise.flows.servers.local import Services
from tests.files import write_rows
from tests.flows.browser import browser_page, screenshot
from tests.flows.records import manifest, reused, stage_folder, tracked_runs
from tests.flows.team_servers import answers
from tests.flows.user import STEPS, User
from tests.watching import descendants, eventually, listening_addresses, train_drivers, with_command
from tests.webhook import TOKEN, webhook

pytestmark = pytest.mark.slow

# The held-out answers are written 007, and need a judge that can be down.
REWARD = """
import os, pathlib, random
def reward(response, answer):
    if answer == "007" and pathlib.Path(os.environ["JUDGE_IS_DOWN"]).exists():
        raise ConnectionError("the judge refuses the token " + os.environ["JUDGE_TOKEN"])
    return float(response.split()[-1:] == ["7"])
def with_noise(response, answer):
    return reward(response, answer) + random.random() / 100
"""
PIPELINE = {"recipe": "recipe.yaml", "overrides": ["alarms.min_entropy=99", "alarms.max_gap=99"]}
LONG = ["train.steps=400", "train.save_every=100", "promote.name=long"]


@pytest.fixture
def user(tmp_path, tiny_models):
    user = User(tmp_path, tiny_models / "qwen3")
    (user.folder / "judge.py").write_text(REWARD)
    user.use_reward("judge:reward")
    write_rows(user.folder / "test.jsonl", [{"question": f"say {n}", "answer": "007"} for n in range(60, 90)])
    with webhook() as user.hook:
        own = {"JUDGE_IS_DOWN": str(user.root / "down"), "JUDGE_TOKEN": "hunter2", "REPRISE_WEBHOOK_URL": user.hook.url}
        user.environment |= own
        with user.servers("hunter2", TOKEN):
            yield user


@pytest.fixture
def mlflow(user):
    return user.mlflow_client()


@pytest.fixture
def finished(user):
    """The flow run whose model is the first champion."""
    flow_run = user.start_deployment("reprise/pipeline", **PIPELINE)
    assert user.ending_of(flow_run) == "Completed"
    return flow_run


@pytest.fixture
def training(user):
    """A flow run in the middle of a long training."""
    flow_run = user.start_deployment("reprise/pipeline", recipe="recipe.yaml", overrides=LONG)
    eventually(lambda: user.record(flow_run)["step"] > 2, pause=0.5)
    return flow_run


@pytest.fixture
def held_driver(training):
    """The process of that job, suspended so that the training cannot end."""
    (driver,) = train_drivers()
    driver.suspend()
    yield driver
    with suppress(psutil.NoSuchProcess):
        driver.resume()


@contextmanager
def flow_run_page(user, flow_run):
    with browser_page(user) as page:
        page.goto(f"http://127.0.0.1:{user.prefect_port}/")
        page.locator("input[type=password]").fill((user.workspace / "services/prefect-password").read_text())
        page.keyboard.press("Enter")
        page.get_by_text("Active Work Pools").wait_for()
        user.pages = page.url.partition("/dashboard")[0]
        page.goto(f"{user.pages}/runs/flow-run/{flow_run}")
        yield page


def press(page, name):
    page.get_by_role("button", name="Open menu").first.click()
    page.get_by_role("menuitem", name=name).click()
    page.get_by_role("dialog").or_(page.get_by_role("alertdialog")).get_by_role(
        "button", name=re.compile(f"{name}|Confirm")
    ).last.click()


def notices(user, flow_run):
    return [each["event"] for each in user.hook.received if each["run"] == flow_run[-12:]]


def curve(mlflow, summary):
    identity = f"{summary['run']}/train/{summary['stages']['train']['fingerprint']}"
    (training,) = [each for each in tracked_runs(mlflow, summary["run"])[1] if each.data.tags["reprise.id"] == identity]
    return sorted(point.step for point in mlflow.get_metric_history(training.info.run_id, "reward"))


def attempts(summary):
    return len(list(stage_folder(summary, "train").glob("logs/attempt-*")))


def supervisor_of(user, name):
    return Services(Workspace(user.workspace))._find(name).supervisor.find()


def flow_process(flow_run):
    """The one that holds the run's lock."""
    (found,) = [
        each
        for each in descendants()
        if any(file.path.endswith(f"{flow_run[-12:]}/lock") for file in each.open_files())
    ]
    return found


def test_evaluation_fails_and_retry_in_the_browser_does_not_train_again(user, mlflow):
    (user.root / "down").touch()
    flow_run = user.start_deployment("reprise/pipeline", **PIPELINE)
    assert user.ending_of(flow_run) == "Failed"
    failed = user.record(flow_run)
    assert (failed["failure"]["stage"], tracked_runs(mlflow, failed["run"])[0].info.status) == ("evaluate", "FAILED")
    (user.root / "down").unlink()

    with flow_run_page(user, flow_run) as page:
        page.get_by_role("tab", name="Details").click()
        page.get_by_text("the judge refuses the token [hidden]").first.wait_for(state="attached")
        screenshot(page, "failed")
        press(page, "Retry")
        assert user.ending_of(flow_run, count=2) == "Completed"
        page.reload()
        page.get_by_role("tab", name="Artifacts").click()
        for key in ("plan", "training", "evaluation", "verdict", "mlflow"):
            page.get_by_text(key, exact=True).first.wait_for()
        screenshot(page, "prefect")
        shown = {each["key"]: each["data"] for each in user.prefect_api("/artifacts/filter")}
        page.goto(re.search("<(.*)>", shown["mlflow"])[1])
        page.get_by_text(failed["run"]).first.wait_for()
        screenshot(page, "mlflow-run")
        page.goto(f"{user.urls['mlflow_url']}/#/models/model-rl/versions/1")
        page.get_by_text("reprise.checkpoint").first.wait_for(state="attached")
        screenshot(page, "mlflow")
        page.goto(Path(user.record(flow_run)["report"]).as_uri())
        screenshot(page, "report")
        deployment = user.flow_run(flow_run)["deployment_id"]
        page.goto(f"{user.pages}/deployments/deployment/{deployment}/run")
        page.get_by_text("Changes to the recipe, such as").first.wait_for()
        screenshot(page, "form")

    done = user.record(flow_run)
    assert (reused(done), attempts(done), done["promoted"]) == ({"check", "image", "train", "convert"}, 1, True)
    assert (shown["training"], curve(mlflow, done)) == (100, list(range(1, STEPS + 1)))
    assert notices(user, flow_run) == ["alarm", "failure", "verdict"]
    logs = user.prefect_api("/logs/filter", logs={"flow_run_id": {"any_": [flow_run]}})
    assert any(each["message"].startswith("generator-1.log:") for each in logs)


def test_a_rerun_redoes_only_what_its_overrides_touch(user, mlflow, finished):
    before = user.record(finished)
    write_rows(user.folder / "guard.jsonl", [{"question": f"say {n}", "answer": 7} for n in range(90, 99)])
    guard = ["eval.sets.1={path: guard.jsonl, max_drop: 0.1}"]
    assert user.ending_of(user.start_deployment("reprise/rerun", run=before["run"], overrides=guard)) == "Completed"
    after = user.record(finished)
    assert (reused(after), [each["name"] for each in after["eval"]]) == (
        {"image", "train", "convert"},
        ["test", "guard"],
    )
    assert after["stages"]["evaluate"]["reason"].startswith("`sets.guard.rows` was not set")

    more = user.start_deployment("reprise/rerun", run=before["run"], overrides=[f"train.steps={STEPS + 3}"])
    assert user.ending_of(more) == "Completed"
    after = user.record(finished)
    assert after["stages"]["train"]["reason"] == f"`train.steps` was {STEPS} and is {STEPS + 3}"
    assert json.loads(next(stage_folder(after, "train").glob("logs/*/job.json")).read_text())["resume_from"].endswith(
        "60"
    )
    assert curve(mlflow, after) == list(range(1, STEPS + 4))
    assert (after["promoted"], after["verdict"]["version"], after["verdict"]["rival"]) == (False, "2", "1")
    assert "within the allowed drop" in after["verdict"]["reasons"][-1]
    assert (
        Path(before["model"], "config.json").exists() and (stage_folder(before, "evaluate") / "test.parquet").exists()
    )


def test_image_conversion_and_evaluation_run_on_their_own(user, finished):
    summary = user.record(finished)
    built = user.start_deployment("reprise/image", recipe="recipe.yaml")
    checkpoint = max(stage_folder(summary, "train").glob("checkpoints/step-*"))
    converted = user.start_deployment("reprise/convert", source=str(checkpoint), target="my export")
    assert [user.ending_of(each) for each in (built, converted)] == ["Completed"] * 2
    scored = user.start_deployment("reprise/evaluate", model="my export", recipe="recipe.yaml")
    assert user.ending_of(scored) == "Completed"
    assert (reused(user.record(built)), user.record(scored)["eval"][0]) == ({"image"}, summary["eval"][0])


def test_a_recipe_that_cannot_be_read_fails_at_once_and_the_webhook_hears_of_it(user):
    broken = user.start_deployment("reprise/pipeline", recipe="gone.yaml")
    assert (user.ending_of(broken), notices(user, broken)) == ("Failed", ["failure"])
    assert "There is no recipe file" in user.flow_run(broken)["state"]["message"]


def test_cancel_in_the_browser_saves_the_last_step_and_releases_the_pool(user, mlflow):
    flow_run = user.start_deployment("reprise/pipeline", recipe="recipe.yaml", overrides=LONG)
    with flow_run_page(user, flow_run) as page:
        eventually(lambda: user.record(flow_run)["step"] > 2)
        page.reload()
        press(page, "Cancel")
        assert user.ending_of(flow_run) == "Cancelled"
    eventually(lambda: user.record(flow_run)["state"] == "cancelled", seconds=30)
    summary = user.record(flow_run)
    assert max(stage_folder(summary, "train").glob("checkpoints/*")).name == f"step-{summary['step']:06d}"
    assert not with_command("raylet") and not with_command("sglang")
    eventually(lambda: tracked_runs(mlflow, summary["run"])[0].info.status == "KILLED", seconds=30)


@pytest.mark.parametrize("how", ["kill", "terminate"])
def test_a_retry_attaches_to_the_job_of_a_flow_that_was_ended(user, mlflow, training, held_driver, how):
    getattr(flow_process(training), how)()
    assert user.ending_of(training) == "Crashed"
    eventually(lambda: tracked_runs(mlflow, training[-12:])[0].info.status == "FAILED", seconds=60)
    eventually(lambda: notices(user, training).count("failure") == 1, seconds=60)
    user.set_state(training, "SCHEDULED")
    eventually(
        lambda: (
            not (found := user.record(training))["flow_has_gone"]
            and found["stages"].get("train", {}).get("fingerprint")
        )
    )
    assert (train_drivers(), attempts(user.record(training))) == ([held_driver], 1)


def test_a_second_retry_is_refused_while_the_first_runs(user, training, held_driver):
    second = user.start_deployment("reprise/rerun", run=training[-12:], overrides=["seed=1"])
    assert user.ending_of(second) == "Failed"
    assert "going on in another process" in user.flow_run(second)["state"]["message"]
    assert user.record(training)["state"] == "running"


def test_the_run_outlasts_its_worker_and_both_servers_and_its_record_is_whole(user, mlflow, training, held_driver):
    flow = flow_process(training)
    (worker,) = [each for each in supervisor_of(user, "worker").children() if "worker" in each.cmdline()]
    worker.kill()
    supervisors = [supervisor_of(user, name) for name in ("mlflow", "prefect")]
    for supervisor in supervisors:
        supervisor.suspend()  # or it would start its server again
        end_processes(supervisor.children(), patience=0)
    held_driver.resume()
    eventually(lambda: user.record(training)["stages"].get("evaluate", {}).get("state") == "completed", seconds=600)
    assert flow.is_running() and not with_command("prefect --no-prompt server start", supervisors[1].pid)
    eventually(lambda: not with_command("raylet"), seconds=30)  # no device waits for MLflow
    supervisors[0].resume()
    eventually(lambda: flow not in descendants(), seconds=600, pause=1)  # Prefect is down until the flow has ended
    supervisors[1].resume()
    eventually(lambda: answers(f"{user.urls['prefect_url']}/health"))

    assert user.ending_of(training) == "Completed"
    shown = user.prefect_api("/artifacts/filter", flow_runs={"id": {"any_": [training]}})
    assert sorted(each["key"] for each in shown) == ["evaluation", "mlflow", "plan", "training", "verdict"]
    summary = user.record(training)
    assert (summary["promoted"], attempts(summary)) == (True, 1)
    eventually(lambda: tracked_runs(mlflow, summary["run"])[0].info.status == "FINISHED", seconds=120)
    assert curve(mlflow, summary) == list(range(1, 401))
    assert [each.info.status for each in tracked_runs(mlflow, summary["run"])[1]] == ["FINISHED"] * 7


@pytest.fixture
def scheduled(user, finished):
    """Two runs of a schedule that starts from the champion: its first, and the one after the data has changed."""
    settings = ["train.steps=2", "model.start_from=champion", "promote.min_gain=-1"]
    settings += ["reward.name=judge:with_noise"]  # the champion is always right, and equal rewards would stop the run
    deployed = user.succeeds("deploy", "recipe.yaml", *settings, "--cron", "* * * * *", "--timezone", "Asia/Kolkata")
    assert deployed["next_run"].endswith("+05:30")

    def ended():
        return [run for run in user.runs() if run["series"] == "recipe" and run["state"] != "running"]

    def trained():
        return [run for run in ended() if run["state"] != "skipped"]

    eventually(lambda: any("Nothing has changed" in (run["skipped_because"] or "") for run in ended()), 400, pause=2)
    assert len(trained()) == 1

    write_rows(user.folder / "new.jsonl", [{"question": f"say {n}", "answer": 7} for n in range(10, 20)])
    (user.folder / "new.jsonl").rename(user.folder / "train.jsonl")
    first, second = eventually(lambda: len(trained()) == 2 and trained(), 400, pause=2)
    user.succeeds("deploy", "recipe.yaml", *settings)  # without the schedule
    return first, second


def test_a_schedule_trains_once_and_then_only_on_new_data_and_from_the_champion(user, scheduled):
    first, second = scheduled
    assert (first["state"], first["verdict"]["version"], first["promoted"]) == ("completed", "2", True)
    assert user.prefect_api("/flow_runs/filter", flow_runs={"state": {"name": {"any_": ["Skipped"]}}})
    inputs = manifest(second, "check")
    assert inputs["output"]["model"]["folder"] == first["model"]
    assert Path(inputs["reads"]["data.train.path"]).is_relative_to(user.workspace / "snapshots")
    assert read_table(stage_folder(second, "check") / "train.parquet").num_rows == 10
    assert (second["verdict"]["name"], second["verdict"]["version"], second["promoted"]) == ("model-rl", "3", True)
    (deployment,) = user.prefect_api("/deployments/filter", deployments={"name": {"any_": ["recipe"]}})
    assert deployment["schedules"] == []


def test_a_rollback_holds_against_a_retry_and_gc_spares_both_champions(user, mlflow, finished, scheduled):
    _, newest = scheduled
    eventually(lambda: all(run["state"] != "running" for run in user.runs()))
    back = user.succeeds("rollback", "model-rl")
    assert (back["champion"], back["previous"]) == ("2", "3")
    again = user.succeeds("retry", newest["run"])
    assert (again["promoted"], mlflow.get_model_version_by_alias("model-rl", "champion").version) == (False, "2")

    first = user.record(finished)
    collected = user.succeeds("gc", "retention={runs: 0, days: 0}")
    assert Path(back["model"], "config.json").exists() and Path(newest["model"], "config.json").exists()
    assert not Path(first["model"]).exists() and Path(first["report"]).exists() and collected["freed_bytes"] > 0
    refused = user.reprise("rollback", "model-rl", "--to", "1")
    assert refused.code == 2 and "missing or were altered" in refused.err


def test_down_cancels_the_workers_run(user, training):
    assert listening_addresses(descendants()) == {"127.0.0.1"}
    assert user.succeeds("down") == {"stopped": True}
    assert (descendants(), user.record(training)["state"]) == ([], "cancelled")
    assert list((user.workspace / "unsettled").glob("*.json")) == []
