"""Whole runs of other models, on FSDP, on vLLM and on a plug-in's devices, with the real engines and servers."""

import subprocess
from pathlib import Path

import psutil
import pytest

from reprise.artifacts.files.atomic import write_text
from reprise.artifacts.files.tensor_files import stored_tensors
from reprise.engines.system.processes import end_processes
from tests.engine_pytest import IMAGES, engine_python, engine_variables
from tests.files import write_rows
from tests.flows.records import manifest, stage_folder, steps_by_attempt
from tests.flows.user import User
from tests.pictures import noise
from tests.vllm_builds import vllm_python

pytestmark = pytest.mark.slow
FSDP = ["recipe.yaml", "train.backend=fsdp"]


@pytest.fixture(autouse=True)
def _leave_no_process():
    yield
    end_processes(psutil.Process().children(), patience=20)


def steps_of(run):
    return {step: values for attempt in steps_by_attempt(run) for step, values in attempt.items()}


def test_qwen35_learns_from_rows_with_and_without_images_and_is_resumed_exported_and_evaluated(tmp_path):
    command = [engine_python(), "-m", "tests.tiny_models", tmp_path, "qwen3.5-moe"]
    subprocess.run(command, check=True, env=engine_variables())
    user = User(tmp_path, tmp_path / "qwen3.5-moe")
    for name, numbers in [("train", range(10, 60)), ("test", range(60, 90))]:
        for number in numbers:
            (user.folder / f"{number}.png").write_bytes(noise((20, number), number))
        rows = [{"question": f"say {n}", "answer": 7, "images": [f"{n}.png"] * (n % 2)} for n in numbers]
        write_rows(user.folder / f"{name}.jsonl", rows)
    options = ["train.parallel.expert=2", "train.replay_experts=true", "train.freeze_vision=false", "train.steps=12"]

    doomed = user.start("reprise", "run", *FSDP, *options, "rollout.max_staleness=0", "--json")
    doomed.wait_for("step 3/")
    doomed.process.terminate()
    cancelled = doomed.wait()
    ended = user.reprise("retry", cancelled.json["run"], "--json")

    assert ended.code == 0, ended.err
    assert "prompt sharing is off, since the model has linear attention" in cancelled.err
    assert "resuming from step" in ended.err
    steps, (score,) = steps_of(ended.json), ended.json["eval"]
    assert max(each["logprob_gap"] for each in steps.values()) < 1e-4
    assert all(each["experts/imbalance"] >= 1 for each in steps.values())
    assert score["accuracy"] > 0.5 > score["baseline"]
    assert stored_tensors(Path(ended.json["model"])).keys() == stored_tensors(user.folder / "model").keys()


@pytest.mark.parametrize(
    "options",
    [["rollout.max_staleness=1"], ["train.backend=fsdp", "placement.colocate=true", "rollout.sync=disk"]],
    ids=["asynchronous", "colocated"],
)
def test_a_run_learns_with_vllm(tmp_path, tiny_models, options):
    user = User(tmp_path, tiny_models / "qwen3")
    with_vllm = ["rollout.backend=vllm", f"image.python={vllm_python(IMAGES)}"]
    run = user.succeeds("run", "recipe.yaml", *with_vllm, "train.steps=20", "rollout.max_staleness=0", *options)
    (score,) = run["eval"]
    assert score["accuracy"] > 0.5 > score["baseline"]
    assert steps_of(run)[1]["logprob_gap"] < 1e-4
    assert any("V1 LLM engine" in log.read_text() for log in stage_folder(run, "train").glob("logs/attempt-*/*.log"))


def test_adapters_are_distilled_from_a_teacher_with_a_device_of_its_own(tmp_path, tiny_models):
    user = User(tmp_path, tiny_models / "llama")
    teacher = [
        "algorithm.name=distil",
        f"algorithm.teacher.path={tiny_models / 'moe'}",
        "placement.reference.devices=1",
    ]
    run = user.succeeds("run", *FSDP, *teacher, "train.lora.rank=8", "train.steps=30", "rollout.max_staleness=0")
    divergences = [each["kl"] for each in steps_of(run).values()]
    assert sum(divergences[-5:]) < 0.7 * sum(divergences[:5])
    assert Path(run["model"], "adapter/adapter_model.safetensors").is_file()
    (checkpoint,) = stage_folder(run, "train").glob("checkpoints/step-000030")
    converted = user.succeeds("convert", str(checkpoint), "again", "--to", "hf")
    assert converted["tensors"] == len(stored_tensors(Path(run["model"])))


def install_plugin(user):
    """Beside the control plane alone."""
    packages = user.root / "packages"
    write_text(packages / "acme/__init__.py", "")
    write_text(packages / "acme/chip.py", Path(__file__).with_name("acme_chip.py").read_text())
    write_text(packages / "acme-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: acme\nVersion: 1\n")
    write_text(packages / "acme-1.dist-info/entry_points.txt", "[reprise.accelerators]\nchip = acme.chip:Chip\n")
    return {"PYTHONPATH": str(packages)}


def test_experts_train_on_a_users_loss_and_a_plugins_devices_and_the_generator_proves_the_export(tmp_path, tiny_models):
    user = User(tmp_path, tiny_models / "moe")
    notes = user.root / "chips.txt"
    (user.folder / "mine.py").write_text("from reprise.engines.rl.losses import cispo as loss")
    (user.folder / "long.py").write_text("def reward(response, answer): return len(response) % 2")
    overrides = [
        "reward={name: 'long:reward', pattern: null}",
        "algorithm={name: dapo, loss: 'mine:loss', entropy_bonus: 0.1, kl: {coefficient: 0.01}}",
        "train={steps: 2, updates_per_step: 2, parallel: {expert: 2}, optimizer: {learning_rate: 0.01}}",
        "convert.check_with=generator",
        "pool.accelerator=chip",
        f"pool.environment.CHIP_NOTES={notes}",
    ]
    summary = user.succeeds("run", "recipe.yaml", *overrides, **install_plugin(user))
    # The doctor's three ranks come first, and the generators of the two later stages last.
    training = [line.split() for line in notes.read_text().splitlines()[3:-2]]
    assert sorted(role for role, _ in training) == ["generator", "rank", "rank"]
    assert sorted(device for _, device in training) == ["0", "1", "2"]
    export = manifest(summary, "convert")["output"]
    assert (export["checked_with"], export["logprob_error"] < 1e-4) == ("generator", True)
    # The second update of each step is on weights that have left the reference, whatever was sampled.
    assert [each["kl"] > 0 for each in steps_of(summary).values()] == [True] * 2
