"""One run's life on the real engines and servers, with a tiny model. Each test goes on from the one before."""

import json
import os
import re
import signal
import subprocess
from pathlib import Path

import httpx
import psutil
import pytest

from reprise.artifacts.files.atomic import write_text
from reprise.artifacts.files.documents import read_table
from reprise.artifacts.formats.events import EventLog
from reprise.artifacts.store.runs import STAGES
from reprise.engines.rollout.prompt_order import PromptOrder
from reprise.engines.system.processes import end_processes
from tests.engine_pytest import engine_python, engine_variables
from tests.flows.records import files_with, reused, stage_folder, tracked_runs
from tests.flows.user import STEPS, User
from tests.watching import descendants, eventually, listening_addresses, with_command

JOBS = ("train", "convert", "evaluate")


@pytest.fixture(scope="module")
def user(tmp_path_factory, tiny_models):
    user = User(tmp_path_factory.mktemp("end-to-end"), tiny_models / "qwen3")
    user.environment["MLFLOW_TRACKING_PASSWORD"] = user.environment["HF_TOKEN"] = "hunter2"
    yield user
    end_processes(psutil.Process().children(), patience=20)


@pytest.fixture(scope="module")
def mlflow(user):
    return user.mlflow_client()


def first_run(user):
    return user.succeeds("status")["runs"][-1]


def test_ctrl_c_during_training_leaves_no_process(user):
    started = user.start("reprise", "run", "recipe.yaml", "--json")
    started.wait_for("step 10/")  # a save begins only when the one before is whole
    assert with_command("sglang::scheduler")
    assert listening_addresses(descendants()) == {"127.0.0.1"}

    os.killpg(started.process.pid, signal.SIGINT)
    ended = started.wait()

    assert descendants() == []
    assert (ended.code, ended.json["state"], ended.json["stages"]["train"]["state"]) == (130, "cancelled", "cancelled")
    assert "Traceback" not in ended.err
    last = max(stage_folder(ended.json, "train").glob("checkpoints/step-*"))
    assert last.name == f"step-{ended.json['step']:06d}" and f"step {ended.json['step']} is saved" in ended.err


def test_up_serves_both_interfaces_and_guards_prefect(user, mlflow):
    urls = user.succeeds("up")
    assert urls == user.succeeds("up")
    assert "<html" in httpx.get(urls["prefect_url"].removesuffix("/api"), trust_env=False, follow_redirects=True).text
    assert httpx.get(urls["mlflow_url"], trust_env=False).status_code == 401
    assert httpx.post(f"{urls['prefect_url']}/flow_runs/filter", trust_env=False).status_code == 401
    assert tracked_runs(mlflow, first_run(user)["run"])[0].info.status == "KILLED"


def test_a_retry_resumes_and_outlives_its_flow_and_a_dead_engine_is_reported(user, mlflow):
    run = first_run(user)["run"]
    doomed = user.start("reprise", "retry", run)
    doomed.wait_for("going on from step")
    doomed.wait_for(f"/{STEPS}: reward")
    (driver,) = [each for each in with_command("reprise.engines.jobs.train") if each.name() == "python"]
    driver.suspend()  # holds the job in the middle of training

    (training,) = [each for each in tracked_runs(mlflow, run)[1] if each.info.run_name == "train"]
    eventually(lambda: mlflow.get_run(training.info.run_id).info.status == "RUNNING", seconds=60)
    assert mlflow.get_metric_history(training.info.run_id, "reward")
    doomed.process.kill()
    doomed.wait()
    for each in (training, tracked_runs(mlflow, run)[0]):
        eventually(lambda each=each: mlflow.get_run(each.info.run_id).info.status == "FAILED", seconds=60)
    eventually(lambda: user.prefect_api("/flow_runs/filter", sort="START_TIME_DESC")[0]["state_type"] == "CRASHED", 60)

    second = user.start("reprise", "retry", run, "--json")
    second.wait_for("attaching to the job")
    driver.resume()
    second.wait_for("starting SGLang")
    eventually(lambda: with_command("sglang::scheduler"))[0].kill()
    ended = second.wait()

    failure = ended.json["failure"]
    assert (ended.code, ended.json["state"], failure["stage"]) == (1, "failed", "evaluate")
    assert "SGLang stopped" in ended.err
    engines_words = re.fullmatch(r"generator-1 failed: SGLang stopped [^:]+: (.+)\.", failure["message"])[1]
    assert engines_words in " ".join(Path(failure["log"]).read_text().split())
    assert f"Log: {failure['log']}" in ended.err
    assert "Traceback" not in ended.err
    assert len(list(stage_folder(ended.json, "train").glob("logs/attempt-*"))) == 2
    assert not with_command("raylet")


def test_the_next_retry_reuses_the_finished_stages_and_promotes(user):
    summary = user.succeeds("retry", first_run(user)["run"])
    assert reused(summary) == {"check", "image", "train", "convert"}
    assert (summary["state"], summary["step"], summary["promoted"]) == ("completed", STEPS, True)
    (score,) = summary["eval"]
    assert (score["name"], score["rows"]) == ("test", 30)
    assert score["baseline"] < 0.2 < 0.8 < score["accuracy"]
    assert 0 < score["low"] < score["accuracy"] - score["baseline"] <= score["high"]


def test_each_prompt_was_trained_in_its_turn_and_generation_ran_ahead_within_the_bound(user):
    ages, drawn = set(), []
    for step, file in enumerate(sorted(stage_folder(first_run(user), "train").glob("rollouts/*")), 1):
        rollouts = read_table(file).to_pydict()
        drawn += zip(rollouts["group"][::16], rollouts["row"][::16], strict=True)
        ages |= {step - 1 - version for versions in rollouts["versions"] for version in versions}
    assert (step, ages) == (STEPS, {0, 1})
    assert sorted(drawn) == [(draw, PromptOrder(50, seed=0).row_of(draw)) for draw in range(4 * STEPS)]


def test_plain_transformers_gives_the_answers_that_were_scored(user):
    script = """
import json, sys
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast
model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
tokenizer = PreTrainedTokenizerFast.from_pretrained(sys.argv[1])
chats = [[{"role": "user", "content": f"say {n}"}] for n in range(60, 90)]
ids = [tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").input_ids for chat in chats]
print(json.dumps([model.generate(each, max_new_tokens=3, do_sample=False)[0].tolist() for each in ids]))
"""
    summary = first_run(user)
    for model, file in [(summary["model"], "test.parquet"), (user.folder / "model", "test.baseline.parquet")]:
        expected = json.loads(subprocess.check_output([engine_python(), "-c", script, model], env=engine_variables()))
        samples = read_table(stage_folder(summary, "evaluate") / file).to_pylist()
        assert [sample["prompt_ids"] + sample["response_ids"] for sample in samples] == expected


def test_every_stage_has_a_manifest_and_one_mlflow_run(user, mlflow):
    summary = first_run(user)
    parent, children = tracked_runs(mlflow, summary["run"])
    assert sorted(child.info.run_name for child in children) == sorted(STAGES)
    for child in children:
        manifest = json.loads((stage_folder(summary, child.info.run_name) / "manifest.json").read_text())
        assert child.info.status == parent.info.status == "FINISHED"
        assert child.data.params == {key: str(value) for key, value in manifest["reads"].items()}
        assert manifest["metrics"].keys() <= child.data.metrics.keys()
        assert any(tag.startswith("output.") for tag in child.data.tags)
        assert "manifest.json" in [artifact.path for artifact in mlflow.list_artifacts(child.info.run_id)]
        if child.info.run_name == "train":
            curve = mlflow.get_metric_history(child.info.run_id, "reward")
            assert sorted(point.step for point in curve) == list(range(1, STEPS + 1))

    champion = mlflow.get_model_version_by_alias("model-rl", "champion")
    assert (champion.tags["reprise.path"], champion.run_id) == (summary["model"], parent.info.run_id)
    tags, by_name = champion.tags, {child.info.run_name: child for child in children}
    assert Path(tags["reprise.checkpoint"], "state.json").exists()
    assert tags["reprise.evaluation_run"] == by_name["evaluate"].info.run_id
    assert tags["reprise.data.train"] == by_name["train"].data.params["data.digest"]
    assert tags["reprise.image"] == by_name["train"].data.params["image"]
    assert (user.workspace / "code" / tags["reprise.code"]).is_dir() and tags["reprise.code_version"]
    assert {each.dataset.name for each in mlflow.get_run(champion.run_id).inputs.dataset_inputs} == {
        "train",
        "eval/test",
    }
    assert {tags["reprise.recipe"], "report.html"} <= {each.path for each in mlflow.list_artifacts(champion.run_id)}
    assert not list((user.workspace / "services").rglob("*.safetensors"))


@pytest.mark.slow
def test_a_finished_run_needs_no_pool_and_a_damaged_output_is_made_again(user):
    before = user.succeeds("retry", first_run(user)["run"])
    assert reused(before) == {"check", "image", *JOBS}
    assert (before["stages"]["pool"]["state"], before["verdict"]["version"]) == ("skipped", "1")

    weights = next(Path(before["model"]).glob("*.safetensors"))
    original = weights.read_bytes()
    weights.write_bytes(original[:-4] + bytes(4))
    after = user.succeeds("retry", before["run"], "promote.min_gain=0.1")
    assert reused(after) == {"check", "image", "train", "evaluate"}
    assert weights.read_bytes() == original
    assert after["stages"]["convert"]["reason"].startswith("its earlier result is damaged: model/")


def test_a_worker_runs_the_deployment_and_prefects_retry_continues_that_run(user, mlflow):
    overrides = ["train.steps=2", "train.parallel.tensor=2", "model.precision=bfloat16", "rollout.max_staleness=0"]
    overrides += ["eval.every=2", "alarms.min_entropy=99"]
    deployment = user.succeeds("deploy", "recipe.yaml", *overrides, "data.system_prompt={{ say }}")["deployment"]
    ended = user.start("prefect", "deployment", "run", deployment, "--watch").wait()
    assert ended.code == 0, ended.out + ended.err

    summary = user.succeeds("status")["runs"][0]
    assert (summary["state"], summary["promoted"], summary["verdict"]["version"]) == ("completed", False, "2")
    assert mlflow.get_model_version_by_alias("model-rl", "champion").version == "1"
    rollouts = read_table(stage_folder(summary, "train") / "rollouts/step-000002.parquet").to_pydict()
    assert {version for versions in rollouts["versions"] for version in versions} == {1}
    assert "{{ say }}" in rollouts["prompt"][0]
    (training,) = [each for each in tracked_runs(mlflow, summary["run"])[1] if each.info.run_name == "train"]
    assert "at step 1" in training.data.tags["alarm.low_entropy"]
    assert [point.step for point in mlflow.get_metric_history(training.info.run_id, "eval/test/accuracy")] == [0, 2]

    def flow_run():
        return user.prefect_api("/flow_runs/filter", flow_runs={"deployment_id": {"is_null_": False}})[0]

    tasks = user.prefect_api("/task_runs/filter", flow_runs={"id": {"any_": [flow_run()["id"]]}})
    assert sorted(task["name"] for task in tasks) == sorted([*STAGES, "champion"])  # its prompts are new
    names = {task["id"]: task["name"] for task in tasks}
    (scoring,) = [task for task in tasks if task["name"] == "evaluate"]
    assert {names[each["id"]] for each in scoring["task_inputs"]["after"]} == {"convert", "pool"}
    assert "gain over the champion (version 1)" in summary["verdict"]["reasons"][1]
    retry = {"type": "SCHEDULED", "name": "AwaitingRetry"}  # what the button sends
    user.prefect_api(f"/flow_runs/{flow_run()['id']}/set_state", state=retry, force=True)
    eventually(lambda: (flow_run()["run_count"], flow_run()["state_type"]) == (2, "COMPLETED"))
    runs = user.succeeds("status")["runs"]
    assert (len(runs), reused(runs[0])) == (2, {"check", "image", *JOBS})
    shown = user.prefect_api("/artifacts/filter", flow_runs={"id": {"any_": [flow_run()["id"]]}})
    assert sorted(each["key"] for each in shown) == ["evaluation", "mlflow", "plan", "training", "verdict"]


def install_plugin(user):
    """Beside the control plane alone."""
    packages = user.root / "packages"
    write_text(packages / "acme/__init__.py", "")
    write_text(packages / "acme/chip.py", Path(__file__).with_name("acme_chip.py").read_text())
    write_text(packages / "acme-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: acme\nVersion: 1\n")
    write_text(packages / "acme-1.dist-info/entry_points.txt", "[reprise.accelerators]\nchip = acme.chip:Chip\n")
    return {"PYTHONPATH": str(packages)}


@pytest.mark.slow
def test_experts_train_on_a_users_loss_and_a_plugins_devices_and_the_generator_proves_the_export(user, tiny_models):
    notes = user.root / "chips.txt"
    (user.folder / "mine.py").write_text("from reprise.engines.rl.losses import cispo as loss")
    (user.folder / "long.py").write_text("def reward(response, answer): return len(response) % 2")
    overrides = [
        "reward={name: 'long:reward', pattern: null}",
        f"model.path={tiny_models / 'moe'}",
        "algorithm={name: dapo, loss: 'mine:loss', entropy_bonus: 0.1, kl: {coefficient: 0.01}}",
        "train={steps: 2, updates_per_step: 2, parallel: {expert: 2}, optimizer: {learning_rate: 0.01}}",
        "convert.check_with=generator",
        "promote.name=experts",
        "pool.accelerator=chip",
        f"pool.environment.CHIP_NOTES={notes}",
    ]
    summary = user.succeeds("run", "recipe.yaml", *overrides, **install_plugin(user))
    # The doctor's three ranks come first, and the generators of the two later stages last.
    training = [line.split() for line in notes.read_text().splitlines()[3:-2]]
    assert sorted(role for role, _ in training) == ["generator", "rank", "rank"]
    assert sorted(device for _, device in training) == ["0", "1", "2"]
    export = json.loads((stage_folder(summary, "convert") / "manifest.json").read_text())["output"]
    assert (export["checked_with"], export["logprob_error"] < 1e-4) == ("generator", True)
    (events,) = stage_folder(summary, "train").glob("logs/*/events.jsonl")
    # The second update of each step is on weights that have left the reference, whatever was sampled.
    assert [event.values["kl"] > 0 for event in EventLog(events).read_new() if event.kind == "metrics"] == [True] * 2


@pytest.mark.slow
def test_eval_scores_a_model_on_its_own_with_one_device_and_the_math_reward(user):
    command = ["eval", first_run(user)["model"], "--set", "test.jsonl", "--samples", "4", "eval.max_new_tokens=2"]
    summary = user.succeeds(*command, "eval.sets.0.temperature=2", "rollout.stop=[' ']", "rollout.cache_tokens=2048")
    (score,), answers = summary["eval"], read_table(stage_folder(summary, "evaluate") / "test.parquet")
    right = sum(each["response"] == "7" and not each["cut_off"] for each in answers.to_pylist())
    assert score["accuracy"] == pytest.approx(right / 120)
    assert (score["baseline"], score["low"], list(score["pass_at"]), summary["warnings"]) == (
        None,
        None,
        ["2", "4"],
        [],
    )
    assert score["majority"] <= score["pass_at"]["4"]
    assert json.loads((stage_folder(summary, "pool") / "manifest.json").read_text())["output"]["devices"] == 1
    assert "avg@4" in user.reprise("status", summary["run"]).out


def test_bad_input_that_only_the_check_stage_finds_takes_no_pool(user):
    ended = user.reprise("run", "recipe.yaml", "rollout.max_new_tokens=300", "--json")
    assert (ended.code, ended.json["failure"]["stage"], ended.json["stages"]["pool"]["state"]) == (
        2,
        "check",
        "skipped",
    )
    assert "the model's context is 256" in ended.err
    assert "Traceback" not in ended.err


def test_down_leaves_no_process_no_profile_and_no_secret(user):
    assert user.succeeds("down") == {"stopped": True}
    assert descendants() == []
    assert "reprise" not in (user.root / "prefect-home/profiles.toml").read_text()
    passwords = [user.workspace / f"services/{name}-password" for name in ("prefect", "mlflow")]
    assert [each.stat().st_mode & 0o077 for each in (user.workspace, *passwords)] == [0, 0, 0]
    for secret in ("hunter2", *(each.read_text() for each in passwords)):
        assert files_with(secret, user.root, but=passwords) == []
