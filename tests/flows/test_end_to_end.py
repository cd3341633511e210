"""SFT and then RL on a tiny model, with the real engines, Prefect and MLflow.

Starting the engines takes most of the time, so two runs prove all of it. The first is interrupted, resumed, promoted,
evaluated and served. The second runs on the worker with the other trainer, and parity compares the two.
"""

import json
import os
import signal
import subprocess
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from reprise.artifacts.files.documents import read_table
from reprise.engines.rollout.prompt_order import PromptOrder
from tests.engine_pytest import engine_python, engine_variables
from tests.flows.records import manifest, reused, stage_folder, steps_by_attempt, tracked_runs
from tests.flows.user import PHASED_STEPS, User
from tests.watching import descendants, eventually, listening_addresses, sessions, train_drivers, with_command

pytestmark = pytest.mark.integration

OF_THE_SFT = {"check.sft", "train.sft", "convert.sft", "evaluate.sft"}
REUSABLE = {*OF_THE_SFT, "check", "image", "train", "convert", "evaluate"}
STAGES = {*REUSABLE, "pool", "promote"}


@pytest.fixture(scope="module")
def user(tmp_path_factory, tiny_models):
    user = User(tmp_path_factory.mktemp("end-to-end"), tiny_models / "qwen3")
    user.use_phases()
    user.environment["MLFLOW_TRACKING_PASSWORD"] = user.environment["HF_TOKEN"] = "hunter2"
    with user.servers("hunter2"):
        yield user


@pytest.fixture(scope="module")
def mlflow(user):
    return user.mlflow_client()


def wait_for_rl_steps(user, started, attempt, count):
    """Reads the job's own events, since the console lags behind them. Gives the run."""

    def training():
        assert started.process.poll() is None, started.err.read_text()
        for run in user.runs():
            if run["state"] == "running" and run["stages"].get("train", {}).get("fingerprint"):
                attempts = steps_by_attempt(run)
                return len(attempts) == attempt and len(attempts[-1]) >= count and run

    return eventually(training, seconds=600, pause=0.3)


@pytest.fixture(scope="module")
def interrupted(user, mlflow):
    """`reprise run`, until Ctrl-C during RL."""
    of_the_servers, started = sessions(), user.start("reprise", "run", "--json")
    wait_for_rl_steps(user, started, attempt=1, count=2)
    listening = listening_addresses(descendants())
    os.killpg(started.process.pid, signal.SIGINT)
    ended = started.wait()
    return SimpleNamespace(
        ended=ended,
        listening=listening,
        engines_left=with_command("raylet") + with_command("sglang"),
        all_has_ended=eventually(lambda: sessions() <= of_the_servers, seconds=60),
        saved=max(stage_folder(ended.json, "train").glob("checkpoints/step-*")).name,
        tracked=tracked_runs(mlflow, ended.json["run"])[0].info.status,
    )


@pytest.fixture(scope="module")
def retried(user, mlflow, interrupted):
    """A retry whose flow is killed during RL, and a second one, which finds the job still running."""
    run = interrupted.ended.json["run"]
    doomed = user.start("reprise", "retry", run)
    identity = stage_folder(wait_for_rl_steps(user, doomed, attempt=2, count=1), "train").name
    (driver,) = train_drivers()
    driver.suspend()  # holds the job in the middle of training

    def statuses():
        parent, children = tracked_runs(mlflow, run)
        return {each.info.status for each in [parent, *children] if each is parent or identity in str(each.data.tags)}

    def newest_flow_run():
        return user.prefect_api("/flow_runs/filter", sort="START_TIME_DESC")[0]

    eventually(lambda: statuses() == {"RUNNING"}, seconds=60, pause=0.5)
    doomed.process.kill()
    doomed.wait()
    eventually(lambda: "RUNNING" not in statuses() and newest_flow_run()["state_type"] != "RUNNING", 120, pause=0.5)
    after_the_kill = statuses(), newest_flow_run()["state_type"]

    second = user.start("reprise", "retry", run, "--json")
    second.wait_for("attaching to the job")
    driver.resume()
    ended = second.wait()
    assert ended.code == 0, ended.err
    return SimpleNamespace(ended=ended, after_the_kill=after_the_kill, pools_left=with_command("raylet"))


@pytest.fixture(scope="module")
def first(retried):
    """The summary of the finished run."""
    return retried.ended.json


@pytest.fixture(scope="module")
def deployed(user, first):
    """The same recipe on FSDP, run by the worker. No model could gain enough to replace the champion."""
    reply = user.succeeds("deploy", "recipe.yaml", "train.backend=fsdp", "promote.min_gain=0.9")
    flow_run = user.start_deployment(reply["deployment"])
    assert user.ending_of(flow_run) == "Completed", user.flow_run(flow_run)["state"]["message"]
    return SimpleNamespace(urls=reply, flow_run=flow_run, summary=user.record(flow_run))


def test_both_interfaces_are_served_and_demand_a_password(user):
    prefect, mlflow = user.urls["prefect_url"], user.urls["mlflow_url"]
    with httpx.Client(trust_env=False, follow_redirects=True, timeout=60) as http:
        assert "<html" in http.get(prefect.removesuffix("/api")).text
        assert [http.get(mlflow).status_code, http.post(f"{prefect}/flow_runs/filter").status_code] == [401, 401]


def test_everything_listens_on_loopback(interrupted):
    assert interrupted.listening == {"127.0.0.1"}


def test_ctrl_c_saves_the_last_step_and_leaves_no_process(interrupted):
    ended = interrupted.ended
    assert (ended.code, ended.json["state"], ended.json["stages"]["train"]["state"]) == (130, "cancelled", "cancelled")
    assert interrupted.saved == f"step-{ended.json['step']:06d}" and f"step {ended.json['step']} is saved" in ended.err
    assert (interrupted.engines_left, interrupted.all_has_ended, interrupted.tracked) == ([], True, "KILLED")
    assert "Traceback" not in ended.err


def test_a_first_run_does_not_explain_why_its_stages_run(interrupted):
    assert "no result yet" not in interrupted.ended.err
    assert {stage["reason"] for stage in interrupted.ended.json["stages"].values() if not stage["reused"]} == {None}


def test_a_killed_flow_is_marked_in_mlflow_and_prefect(retried):
    assert retried.after_the_kill == ({"FAILED"}, "CRASHED")


def test_a_retry_reuses_the_sft_resumes_the_rl_and_attaches_to_a_live_job(interrupted, retried, first):
    assert reused(first) == {*OF_THE_SFT, "check", "image"}
    saved = interrupted.ended.json["step"]
    _, resumed = steps_by_attempt(first)
    assert list(resumed) == list(range(saved + 1, PHASED_STEPS + 1))
    assert retried.pools_left == []


def test_rl_adds_to_the_sft_and_the_model_is_promoted(first):
    sft, rl = first["phases"]
    assert (sft["phase"], rl["phase"], rl["before"]) == ("sft", "rl", sft["accuracy"])
    assert sft["accuracy"] < 0.2 < 0.8 < rl["accuracy"] and rl["low"] > 0
    assert manifest(first, "train.sft")["reads"]["model.digest"] != manifest(first, "train")["reads"]["model.digest"]
    assert "What each phase added" in Path(first["report"]).read_text()

    (score,) = first["eval"]
    assert (score["name"], score["rows"], score["accuracy"]) == ("test", 30, rl["accuracy"])
    assert 0 < score["low"] <= score["accuracy"] - score["baseline"] <= score["high"]
    assert (first["state"], first["promoted"], first["verdict"]["version"]) == ("completed", True, "1")


def test_each_prompt_was_trained_in_its_turn_and_within_the_staleness_bound(first):
    ages, trained = set(), []
    for step, file in enumerate(sorted(stage_folder(first, "train").glob("rollouts/*")), 1):
        rollouts = read_table(file).to_pydict()
        trained += zip(rollouts["group"][::16], rollouts["row"][::16], strict=True)
        ages |= {step - 1 - version for versions in rollouts["versions"] for version in versions}
    assert (step, ages) == (PHASED_STEPS, {0, 1})
    order = PromptOrder(50, seed=0)
    assert sorted(trained) == [(index, order.row_of(index)) for index in range(4 * PHASED_STEPS)]


GREEDY = """
import json, sys
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast
def respond(folder):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), PreTrainedTokenizerFast.from_pretrained(folder)
    chats = [[{"role": "user", "content": f"say {n}"}] for n in range(60, 90)]
    ids = [tokenizer.apply_chat_template(each, add_generation_prompt=True, return_tensors="pt") for each in chats]
    return [model.generate(each.input_ids, max_new_tokens=3, do_sample=False)[0].tolist() for each in ids]
print(json.dumps([respond(folder) for folder in sys.argv[1:]]))
"""


def test_plain_transformers_gives_the_responses_that_were_scored(user, first):
    command = [engine_python(), "-c", GREEDY, first["model"], user.folder / "model"]
    expected = json.loads(subprocess.check_output(command, env=engine_variables()))
    tables = [read_table(stage_folder(first, "evaluate") / name) for name in ("test.parquet", "test.baseline.parquet")]
    assert [[row["prompt_ids"] + row["response_ids"] for row in table.to_pylist()] for table in tables] == expected


def tracked_stages(mlflow, summary):
    """A comparison adds its own stage to the run, whenever it is made."""
    return [each for each in tracked_runs(mlflow, summary["run"])[1] if each.info.run_name != "parity"]


def test_every_stage_has_a_manifest_and_one_mlflow_run(first, mlflow):
    children = tracked_stages(mlflow, first)
    assert sorted(child.info.run_name for child in children) == sorted(STAGES)
    for child in children:
        stored = manifest(first, child.info.run_name)
        assert child.info.status == "FINISHED"
        assert child.data.params == {key: str(value) for key, value in stored["reads"].items()}
        assert stored["metrics"].keys() <= child.data.metrics.keys()
        assert any(tag.startswith("output.") for tag in child.data.tags)
        assert "manifest.json" in [artifact.path for artifact in mlflow.list_artifacts(child.info.run_id)]


def test_mlflow_has_each_phases_curves_with_every_step_once(first, mlflow):
    stages = {each.info.run_name: each for each in tracked_stages(mlflow, first)}
    sft, rl = stages["train.sft"], stages["train"]
    assert "loss" in sft.data.metrics and "reward" not in sft.data.metrics
    assert rl.data.metrics["validation/score"] > 0.8
    curve = mlflow.get_metric_history(rl.info.run_id, "reward")
    assert sorted(point.step for point in curve) == list(range(1, PHASED_STEPS + 1))


def test_the_champion_leads_back_to_its_run_data_image_and_code(user, first, mlflow):
    parent, _ = tracked_runs(mlflow, first["run"])
    champion = mlflow.get_model_version_by_alias("phased", "champion")
    assert (champion.run_id, parent.info.status) == (parent.info.run_id, "FINISHED")
    tags, stages = champion.tags, {each.info.run_name: each for each in tracked_stages(mlflow, first)}
    assert tags["reprise.path"] == first["model"]
    assert Path(tags["reprise.checkpoint"], "state.json").exists()
    assert tags["reprise.evaluation_run"] == stages["evaluate"].info.run_id
    assert tags["reprise.data.train"] == stages["train"].data.params["data.digest"]
    assert tags["reprise.image"] == stages["train"].data.params["image"]
    assert (user.workspace / "code" / tags["reprise.code"]).is_dir() and tags["reprise.code_version"]
    data_sets = {each.dataset.name for each in mlflow.get_run(champion.run_id).inputs.dataset_inputs}
    assert {"train", "eval/test"} <= data_sets
    assert {tags["reprise.recipe"], "report.html"} <= {each.path for each in mlflow.list_artifacts(champion.run_id)}
    assert not list((user.workspace / "services").rglob("*.safetensors"))


PREDICT = """
import json, mlflow
print(json.dumps(mlflow.pyfunc.load_model("models:/phased@champion").predict([f"say {n}" for n in range(60, 90)])))
"""


def test_the_champion_is_served_by_mlflows_pyfunc_as_it_was_evaluated(user, first):
    ended = user.start("python", "-P", "-c", PREDICT, MLFLOW_TRACKING_URI=user.urls["mlflow_url"]).wait()
    assert ended.code == 0, ended.err
    assert ended.json == read_table(stage_folder(first, "evaluate") / "test.parquet")["response"].to_pylist()


def test_eval_samples_a_model_on_its_own_with_one_device_and_the_math_reward(user, first):
    after_sft = stage_folder(first, "convert.sft") / "model"  # which is right only now and then
    command = ["eval", str(after_sft), "--set", "test.jsonl", "--samples", "4", "eval.max_new_tokens=2"]
    summary = user.succeeds(*command, "rollout.stop=[' ']", "rollout.cache_tokens=2048")
    (score,), rows = summary["eval"], read_table(stage_folder(summary, "evaluate") / "test.parquet").to_pylist()
    right = [each["row"] for each in rows if each["response"] == "7" and not each["cut_off"]]
    assert 0 < len(right) < len(rows) == 120
    assert (score["accuracy"], score["pass_at"]["4"]) == pytest.approx((len(right) / 120, len(set(right)) / 30))
    assert (score["baseline"], score["low"], list(score["pass_at"])) == (None, None, ["2", "4"])
    assert score["majority"] <= score["pass_at"]["4"] and summary["warnings"] == []
    assert manifest(summary, "pool")["output"]["devices"] == 1
    assert "avg@4" in user.call("status", summary["run"]).out


def test_a_model_that_does_not_beat_the_champion_is_registered_and_not_promoted(deployed, mlflow):
    summary = deployed.summary
    assert summary["eval"][0]["accuracy"] > 0.8
    assert (summary["promoted"], summary["verdict"]["version"], summary["verdict"]["rival"]) == (False, "2", "1")
    assert mlflow.get_model_version_by_alias("phased", "champion").version == "1"


def test_the_refused_run_is_compared_with_the_champions_and_its_responses_can_be_read_and_graded(user, first, deployed):
    run = deployed.summary["run"]
    found = user.call("compare", first["run"], run, "--json").json
    assert {"train.backend", "promote.min_gain"} <= set(found["changed"]) and found["data"] == []
    (paired,) = found["eval"]
    assert paired["scores"] == [first["eval"][0]["accuracy"], deployed.summary["eval"][0]["accuracy"]]
    assert f"From the champion's run {first['run']}" in Path(deployed.summary["report"]).read_text()
    assert user.call("samples", run, "--steps=1", "--source=train", "--json").json["total"] == 4 * 16
    assert user.call("grade", f"--run={run}", "--groups=8", "--json").json["reordered"] == []
    assert all(deployed.summary["usage"][stage]["trained_tokens"] for stage in ("train.sft", "train"))


def test_deploy_keeps_the_servers_and_prefect_shows_each_stage_as_a_task(user, deployed):
    assert all(deployed.urls[key] == user.urls[key] for key in ("prefect_url", "mlflow_url"))
    tasks = user.prefect_api("/task_runs/filter", flow_runs={"id": {"any_": [deployed.flow_run]}})
    names = {task["id"]: task["name"] for task in tasks}
    assert set(names.values()) == STAGES
    scoring = min((task for task in tasks if task["name"] == "evaluate"), key=lambda task: task["created"])
    assert {names[each["id"]] for each in scoring["task_inputs"]["after"]} == {"convert", "pool"}


def test_retry_in_prefect_continues_the_same_run_and_takes_no_pool(user, deployed):
    before = len(user.runs())
    user.set_state(deployed.flow_run, "SCHEDULED")
    assert user.ending_of(deployed.flow_run, count=2) == "Completed"
    after = user.record(deployed.flow_run)
    assert (len(user.runs()), reused(after), after["stages"]["pool"]["state"]) == (before, REUSABLE, "skipped")
    assert after["verdict"]["version"] == "2"
    shown = user.prefect_api("/artifacts/filter", flow_runs={"id": {"any_": [deployed.flow_run]}})
    assert sorted(each["key"] for each in shown) == ["evaluation", "mlflow", "plan", "training", "verdict"]


@pytest.fixture(scope="module")
def comparison(user, first, deployed):
    margins = ["--margin", "logprobs=0.001", "--margin", "grad_norm=0.001"]
    ended = user.reprise("parity", first["run"], deployed.summary["run"], *margins, "--json")
    assert "findings" in ended.json, ended.err
    return ended


def test_parity_finds_both_trainers_alike_on_the_batch_of_the_first_step(user, first, comparison):
    logprobs, norm = comparison.json["findings"][:2]
    assert (logprobs["alike"], norm["alike"]) == (True, True)
    first_step = steps_by_attempt(first)[0][1]
    assert 0 < first_step["reward"] < 1, "a later step would be the fixed batch"
    assert norm["first"] == pytest.approx(first_step["grad_norm"], rel=1e-4)

    batches = list(user.workspace.glob("runs/*/parity/*/batch.parquet"))
    ours, theirs = map(read_table, batches)
    assert ours.equals(theirs)
    generators = [logprob for response in ours["logprobs"].to_pylist() for logprob in response]
    for batch in batches:
        trainers = read_table(batch.with_name("logprobs.parquet"))["logprob"].to_pylist()
        assert trainers == pytest.approx(generators, abs=1e-3)


def test_parity_with_one_seed_is_inconclusive_and_says_so_in_mlflow(comparison, mlflow):
    assert (comparison.code, comparison.json["alike"]) == (1, None)
    tracked, _ = tracked_runs(mlflow, comparison.json["comparison"])
    assert (tracked.info.status, tracked.data.tags["parity.verdict"]) == ("FINISHED", "inconclusive")
    assert tracked.data.metrics["grad_norm/second"] == comparison.json["findings"][1]["second"]
    assert "parity.png" in [each.path for each in mlflow.list_artifacts(tracked.info.run_id)]


def test_bad_input_that_only_the_check_stage_finds_takes_no_pool(user):
    ended = user.reprise("run", "rollout.max_new_tokens=300", "--json")
    assert (ended.code, ended.json["stages"]["pool"]["state"]) == (2, "skipped"), ended.err
    assert ended.json["failure"]["stage"].startswith("check")
    assert "the model's context is 256" in ended.err and "Traceback" not in ended.err
