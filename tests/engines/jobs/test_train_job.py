"""Train jobs on two real Ray nodes, through every fault. The first tests go on from one another."""

import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from reprise.artifacts.files.atomic import write_text
from reprise.artifacts.files.documents import read_table
from reprise.artifacts.formats.checkpoints import Checkpoint, Checkpoints
from reprise.artifacts.formats.jobs import TrainJob
from reprise.artifacts.formats.rollouts import from_table
from reprise.artifacts.store.runs import sole_writer
from reprise.engines.accelerators import find_accelerator
from reprise.engines.pools.local import LocalPool
from reprise.engines.system.processes import end_processes
from tests.engine_pytest import engine_python
from tests.engines.jobs.jobs import RUN, Job, node_of
from tests.files import write_rows
from tests.flows.user import User
from tests.watching import descendants, eventually, listening_addresses, with_command

ROWS, STEPS, MORE_STEPS, STALENESS = 12, 32, 36, 2
RECIPE = f"""
model: {{path: model, precision: float32}}
data: {{train: {{path: train.jsonl}}}}
reward: {{name: "meddling:reward", timeout_seconds: 5}}
algorithm:
  {{name: dapo, loss: "meddling:loss", kl: {{coefficient: 0.01}}, correction: {{mode: truncate}}, overlong_tokens: 0}}
train:
  {{steps: {STEPS}, save_every: 4, updates_per_step: 2, parallel: {{pipeline: 2}}, optimizer: {{learning_rate: 0.001}}}}
rollout:
  {{episode: "meddling:episode", prompts: 2, samples: 4, max_new_tokens: 60, max_staleness: {STALENESS},
    tensor: [1, 2], cache_tokens: 4096}}
recovery: {{generator_timeout_seconds: 12, trainer_restarts: 1}}
pool: {{nodes: 2, spare_devices: 2, timeout_seconds: 200}}
eval: {{sets: [{{path: test.jsonl}}]}}
"""


@pytest.fixture(scope="module")
def user(tmp_path_factory, tiny_models):
    user = User(tmp_path_factory.mktemp("jobs"), tiny_models / "qwen3")
    user.control = user.root / "control"
    user.control.mkdir()
    source = Path(__file__).with_name("meddling.py").read_text()
    (user.folder / "meddling.py").write_text(source.replace("where the test puts it", str(user.control)))
    (user.folder / "recipe.yaml").write_text(RECIPE)
    write_rows(user.folder / "train.jsonl", [{"question": f"say {n}", "answer": n % 4} for n in range(ROWS)])
    return user


@pytest.fixture(scope="module")
def start(user):
    pool = LocalPool(user.root / "pool", engine_python(), find_accelerator("cpu"), devices=6, nodes=2)
    try:
        with pool.running() as api, sole_writer(user.workspace / "runs" / RUN):
            yield lambda *overrides: Job(user, pool, api, *overrides)
        assert descendants() == []
    finally:
        end_processes(psutil.Process().children(), patience=5)


@pytest.fixture(scope="module")
def job(start):
    return start()


@contextmanager
def switched_on(user, name):
    (user.control / name).touch()
    try:
        yield
    finally:
        (user.control / name).unlink()


def scheduler(processes):
    return next(each for each in processes if "scheduler" in each.cmdline()[0])


def ranks():
    return with_command("ray::_Rank")


def test_a_reward_that_raises_or_hangs_is_counted_and_gives_no_reward(user, job):
    job.wait_for_steps(1)
    for fault, message in [("raise", "raised ZeroDivisionError"), ("hang", "took more than 5 s")]:
        write_text(user.control / fault, "now")
        job.wait_for(message)
    job.wait_for_steps(STALENESS + 2)
    stored = [each for kind in ("rollouts", "filtered") for samples in job.samples(kind).values() for each in samples]
    assert [sample.reward for sample in stored if sample.error] == [None, None]
    assert sum(step.values["failed_answers"] for step in job.steps()) == 2


def test_the_starting_model_was_scored_during_the_first_step(job):
    (held_out,) = TrainJob.read(job.attempt.spec).baselines["float32"].sets
    answers = from_table(read_table(held_out.baseline))
    assert [sample.row for sample in answers] == list(range(30))
    assert {version for sample in answers for version in sample.versions} == {0}
    assert [step.step for step in job.steps() if "seconds/baseline" in step.values] == [1]


def test_each_step_has_its_utilisation(job):
    for side in ("trainer", "generators"):
        assert all(0 <= step.values[f"utilisation/{side}"] < 1 for step in job.steps())
        assert job.steps()[0].values[f"utilisation/{side}"] > 0


def test_a_generator_that_is_killed_while_generating_is_replaced(user, job):
    write_text(user.control / "kill", str(scheduler(job.generator("generator-1")).pid))
    job.wait_for("generator-1 failed, and is replaced (1 of 5 times)")
    job.wait_for("generator-2 is ready")
    job.wait_for_steps(2)


def test_a_killed_rank_restarts_the_run_from_its_checkpoint(job):
    job.wait_until(lambda: job.steps()[-1].step % 4 == 2)
    ranks()[0].kill()
    job.wait_for("of the trainer died. Training starts again from step")
    assert job.outcome().values["step"] == STEPS
    assert not job.said("from step 0")
    assert max(Counter(step.step for step in job.steps()).values()) == 2


@pytest.fixture(scope="module")
def resumed(job, start):
    scorers = "reference: {devices: 1}, old_policy: {devices: 1}"
    changes = ["rollout.sync=disk", "rollout.tensor=1", "eval.every=2", "train.parallel={tensor: 2}"]
    resumed = start(f"train.steps={MORE_STEPS}", f"placement={{colocate: true, {scorers}}}", *changes)
    assert resumed.outcome().kind == "result", resumed.outcome().message
    return resumed


def test_the_run_goes_on_colocated_with_scorers_and_through_the_disk(resumed):
    assert [step.step for step in resumed.steps()] == list(range(STEPS + 1, MORE_STEPS + 1))
    for step in resumed.steps():
        assert step.values["idle/generators"] >= 1 - step.values["idle/trainer"]
        assert step.values["kl"] > 0
    last = resumed.samples("rollouts")[MORE_STEPS]
    assert all(len(sample.reference_logprobs) == len(sample.logprobs) for sample in last)
    assert len(resumed.said("checksums follow 100.0% of the weights")) == 2
    assert not (resumed.folder / "sync").exists()
    eventually(lambda: not ranks() and not with_command("sglang") and not with_command("rewards.worker"), seconds=30)


def test_each_held_out_evaluation_is_of_one_version(resumed):
    evaluations = resumed.samples("evaluations/test")
    assert list(evaluations) == [STEPS, STEPS + 2, STEPS + 4]
    reported = {event.step: event.values for event in resumed.events("metrics") if "reward" not in event.values}
    for step, samples in evaluations.items():
        assert [sample.row for sample in samples] == list(range(30))
        assert {version for sample in samples for version in sample.versions} == {step}
        assert reported[step]["eval/test/accuracy"] == sum(sample.reward for sample in samples) / 30


def assert_each_prompt_of_an_epoch_was_trained_once_or_filtered(job, steps):
    trained, filtered = job.samples("rollouts"), job.samples("filtered")
    assert {step: len(samples) for step, samples in trained.items()} == dict.fromkeys(range(1, steps + 1), 8)
    draws = Counter((each.group, each.row) for samples in [*trained.values(), *filtered.values()] for each in samples)
    position = Checkpoint.open(Checkpoints(job.folder).folder(steps)).state.position
    assert (sorted(draw for draw, _ in draws), position.unsettled) == (list(range(position.drawn)), [])
    assert set(draws.values()) == {4}
    rows = [row for _, row in sorted(draws)]
    for start in range(0, len(rows) - ROWS + 1, ROWS):
        assert sorted(rows[start : start + ROWS]) == list(range(ROWS))
    assert not [each for samples in trained.values() for each in samples if each.answer == "0"]


def test_through_all_that_no_prompt_was_lost_or_doubled(resumed):
    assert_each_prompt_of_an_epoch_was_trained_once_or_filtered(resumed, MORE_STEPS)


def test_no_token_was_too_old_and_some_answers_span_versions_and_turns(resumed):
    samples = [(step, sample) for step, own in resumed.samples("rollouts").items() for sample in own]
    assert {step - 1 - version for step, sample in samples for version in sample.versions} == set(range(STALENESS + 1))
    for _, sample in samples:
        assert sample.versions == sorted(sample.versions)
        assert len(sample.logprobs) + len(sample.inserted) == len(sample.response_ids) <= 60
    assert any(len(set(sample.versions[4:])) > 1 for _, sample in samples)
    assert any("<user> say 7" in sample.response for _, sample in samples)


def freeze(job, name):
    for process in (frozen := job.generator(name)):
        process.suspend()
    return frozen


@pytest.mark.slow
class TestReplicasThatComeAndGo:
    STEPS = 48

    @pytest.fixture(scope="class")
    @classmethod
    def job(cls, start):
        job = start("seed=4", f"train.steps={cls.STEPS}")
        job.wait_for_steps(1)
        return job

    def test_a_replica_of_two_devices_is_added_on_the_other_node(self, user, job):
        with switched_on(user, "pause"):
            refused = user.reprise("scale", RUN, "3")
            assert (refused.code, "lacks 1 devices" in refused.err) == (2, True)
            assert user.succeeds("scale", RUN, "2") == {"run": RUN, "replicas": 2}
            job.wait_for("generator-2 is ready, with 2 of 2")
            added = job.generator("generator-2")
            assert sum("scheduler" in each.cmdline()[0] for each in added) == 2
            assert node_of(added[0]) != node_of(ranks()[0])
            assert listening_addresses(descendants()) == {"127.0.0.1"}
        job.wait_for_steps(2)

    def test_a_generator_that_is_killed_during_a_sync_is_replaced_while_the_other_goes_on(self, user, job):
        with switched_on(user, "hold-sync"):
            job.wait_until((user.control / "sync-is-held").exists)
            scheduler(job.generator("generator-1")).kill()
        job.wait_for("generator-1 failed, and is replaced (1 of 5 times)")
        job.wait_for_steps(2)
        assert job.steps()[-1].values["replicas"] == 1
        with switched_on(user, "pause"):
            job.wait_for("generator-3 is ready")
        job.wait_for_steps(2)

    def test_a_replica_is_removed_once_it_has_finished_its_groups(self, user, job):
        leaving = job.generator("generator-2")
        with switched_on(user, "pause"):
            user.succeeds("scale", RUN, "1")
        job.wait_for("generator-2 has been removed")
        with switched_on(user, "pause"):
            eventually(lambda: not set(leaving) & set(descendants()))
        job.wait_for_steps(1)
        assert not job.said("generator-2 failed")

    def test_a_frozen_generator_is_found_by_its_deadline_and_replaced(self, user, job):
        with switched_on(user, "pause"):  # so that no sync finds it first
            eventually(lambda: time.time() - job.steps()[-1].time > 4)
            frozen = freeze(job, "generator-3")
        job.wait_for("generator-3 failed, and is replaced (2 of 5 times): It gave no sign of life for 12 s")
        job.wait_for("generator-4 is ready")
        assert not set(frozen) & set(descendants())
        job.wait_for_steps(1)

    def test_no_prompt_was_lost_or_doubled(self, job):
        assert job.outcome().values["step"] == self.STEPS
        assert_each_prompt_of_an_epoch_was_trained_once_or_filtered(job, self.STEPS)


@pytest.mark.slow
def test_both_sides_score_alike_whatever_the_sampling_until_a_sync_is_corrupted(user, start):
    job = start(
        *(f"rollout.{each}" for each in ("max_staleness=0", "temperature=0.7", "top_p=0.8", "top_k=20")),
        *(f"train.{each}" for each in ("steps=999", "save_every=999", "optimizer.learning_rate=1.0e-7")),
        "placement.old_policy={devices: 2, tensor: 2}",
        "alarms.stall_seconds=2",
    )
    job.wait_for_steps(2)
    with switched_on(user, "pause"):
        job.wait_for("Alarm `stall`")
    corrupted = time.time()
    with switched_on(user, "corrupt"):
        outcome = job.outcome()
    assert "does not hold the trainer's weights: after a sync, the checksum of" in outcome.message
    clean = [step for step in job.steps() if step.time < corrupted]
    assert max(step.values["logprob_gap"] for step in clean) < 1e-3
    assert {step.values["max_staleness"] for step in clean} == {0}


@pytest.fixture(scope="module")
def colocated(start):
    limits = ["algorithm.dynamic_sampling.window=20", "rollout.tool_timeout_seconds=3"]
    return start("placement.colocate=true", "train.parallel={}", "train.save_every=999", "seed=1", *limits)


@pytest.mark.slow
def test_a_colocated_generator_that_freezes_during_a_sync_is_replaced(user, colocated):
    colocated.wait_for_steps(1)
    (user.control / "sync-is-held").unlink(missing_ok=True)
    with switched_on(user, "hold-sync"):
        colocated.wait_until((user.control / "sync-is-held").exists)
        freeze(colocated, "generator-1")
    colocated.wait_for("generator-2 is ready")
    colocated.wait_for_steps(STALENESS + 1)


@pytest.mark.slow
def test_a_run_with_nothing_more_to_learn_says_so_keeps_what_it_has_and_waits_for_no_hung_tool(user, colocated):
    job = colocated
    write_text(user.control / "hang-tool", "now")
    job.wait_for("no turn for 3 s")
    with switched_on(user, "all-right"):
        outcome = job.outcome()
    last = job.steps()[-1].step
    assert outcome.message.startswith("Only 0 of the last 20 groups had differing rewards")
    assert outcome.message.endswith(f"retry with `train.steps={last}`.")
    assert Checkpoint.open(Checkpoints(job.folder).folder(last)).state.step == last
    assert {sample.reward for sample in job.samples("filtered")[last + 1]} >= {1}


def test_a_generator_with_other_weights_than_the_trainers_never_generates(user, start):
    with switched_on(user, "corrupt"):
        job = start("seed=3", "train.parallel={}")
        assert job.outcome().message.startswith("generator-1 does not hold the trainer's weights")
    assert not job.said("is ready")


@pytest.mark.slow
def test_a_rank_that_keeps_dying_fails_the_stage(start):
    eventually(lambda: not ranks())
    job = start("seed=2", "train.parallel={}")
    for starts in (1, 2):
        job.wait_until(lambda: len(job.said("starting Megatron")) == starts)  # noqa: B023
        eventually(lambda: with_command("ray::_Rank.start"))[0].kill()
    assert "rank 0 of the trainer died, and all 1 restarts are used" in job.outcome().message
    eventually(lambda: not with_command("sglang"), seconds=30)
