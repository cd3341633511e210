"""Train jobs on real Ray nodes, through every fault.

The fixture `job` takes one job through its faults to its end, and the tests that use it only read what it has left.
"""

import re
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean

import pytest

from reprise.artifacts.files.atomic import write_text
from reprise.artifacts.files.documents import read_table
from reprise.artifacts.formats.checkpoints import Checkpoint, Checkpoints
from reprise.artifacts.formats.jobs import TrainJob
from reprise.artifacts.formats.rollouts import from_table
from tests.engines.jobs.jobs import RUN, node_of, running_pool
from tests.files import write_rows
from tests.flows.user import User
from tests.watching import descendants, eventually, listening_addresses, with_command

ROWS, HELD_OUT_ROWS, STALENESS = 12, 6, 2
RECIPE = f"""
model: {{path: model, precision: float32}}
data: {{train: {{path: train.jsonl}}}}
reward: {{name: "meddling:reward", timeout_seconds: 5}}
algorithm:
  {{name: dapo, loss: "meddling:loss", kl: {{coefficient: 0.01}}, correction: {{mode: truncate}}, overlong_tokens: 0}}
train:
  {{steps: 999, save_every: 4, updates_per_step: 2, optimizer: {{learning_rate: 0.001}}}}
rollout:
  {{episode: "meddling:episode", prompts: 2, samples: 4, max_new_tokens: 60, max_staleness: {STALENESS},
    cache_tokens: 4096}}
recovery: {{generator_timeout_seconds: 12, trainer_restarts: 1}}
pool: {{nodes: 2, spare_devices: 2, timeout_seconds: 200}}
eval: {{sets: [{{path: test.jsonl}}]}}
"""
PIPELINED = ["train.parallel={pipeline: 2}", "rollout.tensor=[1, 2]"]
COLOCATED = ["placement={colocate: true, reference: {devices: 1}, old_policy: {devices: 1}}", "rollout.sync=disk"]


@pytest.fixture(scope="module")
def user(tmp_path_factory, tiny_models):
    user = User(tmp_path_factory.mktemp("jobs"), tiny_models / "qwen3")
    user.control = user.root / "control"
    user.control.mkdir()
    source = Path(__file__).with_name("meddling.py").read_text()
    (user.folder / "meddling.py").write_text(source.replace("where the test puts it", str(user.control)))
    (user.folder / "recipe.yaml").write_text(RECIPE)
    write_rows(user.folder / "train.jsonl", [{"question": f"say {n}", "answer": n % 4} for n in range(ROWS)])
    write_rows(user.folder / "test.jsonl", [{"question": f"say {n + 60}", "answer": 7} for n in range(HELD_OUT_ROWS)])
    return user


@pytest.fixture(scope="module")
def start(user):
    with running_pool(user, devices=6, nodes=2) as start:
        yield start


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


def freeze(job, name):
    for process in (frozen := job.generator(name)):
        process.suspend()
    return frozen


@contextmanager
def during_a_sync(user, job):
    (is_held := user.control / "sync-is-held").unlink(missing_ok=True)
    with switched_on(user, "hold-sync"):
        job.wait_until(is_held.exists)
        yield


def stored(job, *kinds):
    return [sample for kind in kinds for samples in job.samples(kind).values() for sample in samples]


def is_partial_rollout(sample):
    """Within its second turn, and not just between the turns."""
    return len(set(sample.versions[4:])) > 1


def last_checkpoint(job):
    return Checkpoints(job.folder).survey()[0][-1].state


@pytest.fixture(
    scope="module",
    params=[COLOCATED, pytest.param([*PIPELINED, "seed=5"], marks=pytest.mark.slow)],
    ids=["colocated", "pipelined"],
)
def job(request, user, start):
    """A reward raises, another hangs, a trainer's rank is killed, and at last a weight sync is corrupted."""
    job = start(*request.param, "eval.every=4")
    job.overrides = request.param
    job.wait_for_steps(1)
    for fault, message in [("raise", "raised ZeroDivisionError"), ("hang", "took more than 5 s")]:
        write_text(user.control / fault, "now")
        job.wait_for(message)
    job.wait_for_steps(STALENESS + 2)
    # After the restart, these steps may be made again without the faults.
    job.failed = [each for each in stored(job, "rollouts", "filtered", "evaluations/test") if each.error]
    job.metrics_before_the_kill = job.events("metrics")
    job.wait_until(lambda: Checkpoints(job.folder).survey()[0])
    write_text(user.control / "kill-rank", "now")
    job.wait_for("Training starts again")
    job.steps_before_the_kill = len(job.steps())
    job.wait_for_steps(5)
    # Whether an update interrupts a response depends on the timing.
    while len(job.steps()) < 60 and not any(map(is_partial_rollout, stored(job, "rollouts"))):
        job.wait_for_steps(1)
    with switched_on(user, "corrupt"):
        job.outcome()
    return job


def test_a_reward_that_raises_or_hangs_is_counted_and_gives_no_reward(job):
    assert [sample.reward for sample in job.failed] == [None, None]
    names = ("failed_answers", "eval/test/failed")
    assert sum(event.values.get(name, 0) for event in job.metrics_before_the_kill for name in names) == 2


def test_the_starting_model_is_scored_during_the_first_step_unless_the_generators_are_colocated(job):
    baselines = TrainJob.read(job.attempt.spec).baselines
    scored_in = [step.step for step in job.steps() if "seconds/baseline" in step.values]
    if job.overrides == COLOCATED:
        assert (baselines, scored_in) == ({}, [])
        return
    (held_out,) = baselines["float32"].sets
    samples = from_table(read_table(held_out.baseline))
    assert [sample.row for sample in samples] == list(range(HELD_OUT_ROWS))
    assert {version for sample in samples for version in sample.versions} == {0}
    assert scored_in == [1]


def test_each_step_has_its_utilisation(job):
    for side in ("trainer", "generators"):
        assert all(0 <= step.values[f"utilisation/{side}"] < 1 for step in job.steps())
        assert max(step.values[f"utilisation/{side}"] for step in job.steps()) > 0


def test_a_killed_rank_restarts_the_run_from_its_checkpoint(job):
    (warning,) = job.said("of the trainer died. Training starts again")
    saved = int(re.search(r"from step (\d+)", warning)[1])
    steps, before = [step.step for step in job.steps()], job.steps_before_the_kill
    assert 0 < saved <= before and saved % 4 == 0
    assert steps == [*range(1, before + 1), *range(saved + 1, steps[-1] + 1)]


def test_a_corrupted_sync_ends_the_job_and_no_process_is_left(job):
    assert "does not hold the trainer's weights: after a sync, the checksum of" in job.outcome().message
    assert all("100.0%" in each for each in job.said("checksums follow")) and job.said("checksums follow")
    assert not (job.folder / "sync").exists()
    eventually(lambda: not ranks() and not with_command("sglang") and not with_command("rewards.worker"), seconds=30)


def test_the_reference_is_the_starting_model_wherever_it_runs(job):
    first, *later = (step.values["kl"] for step in job.steps())
    assert first < min(later[3:])
    trained = [each for each in stored(job, "rollouts") if not each.error]
    has_devices = job.overrides == COLOCATED
    assert all(len(each.reference_logprobs or ()) == has_devices * len(each.logprobs) for each in trained)
    if has_devices:
        for sample in job.samples("rollouts")[1]:
            assert sample.reference_logprobs == pytest.approx(sample.logprobs, abs=1e-3)


def test_only_colocated_generators_are_idle_while_the_trainer_works(job):
    is_always_idle = all(step.values["idle/generators"] >= 1 - step.values["idle/trainer"] for step in job.steps())
    assert is_always_idle == (job.overrides == COLOCATED)


def test_each_held_out_evaluation_is_of_one_version(job):
    evaluations = job.samples("evaluations/test")
    assert list(evaluations) == list(range(0, max(evaluations) + 1, 4)) and max(evaluations) >= 8
    reported = {event.step: event.values for event in job.events("metrics") if "reward" not in event.values}
    for step, samples in evaluations.items():
        assert [sample.row for sample in samples] == list(range(HELD_OUT_ROWS))
        assert {version for sample in samples for version in sample.versions} == {step}
        assert reported[step]["eval/test/accuracy"] == fmean(each.reward for each in samples if not each.error)


def assert_each_prompt_was_trained_or_filtered_once(job):
    """Up to the last checkpoint, which lists the prompts that are still to come."""
    state = last_checkpoint(job)
    trained, filtered = (
        {step: samples for step, samples in job.samples(kind).items() if step <= state.step}
        for kind in ("rollouts", "filtered")
    )
    assert {step: len(samples) for step, samples in trained.items()} == dict.fromkeys(range(1, state.step + 1), 8)
    groups = Counter((each.group, each.row) for samples in [*trained.values(), *filtered.values()] for each in samples)
    assert sorted([*(index for index, _ in groups), *state.position.unsettled]) == list(range(state.position.drawn))
    assert set(groups.values()) == {4}
    # No epoch has a row twice.
    assert len({(index // ROWS, row) for index, row in groups}) == len(groups) > ROWS
    assert not [each for samples in trained.values() for each in samples if each.answer == "0"]


def test_through_all_that_no_prompt_was_lost_or_doubled(job):
    assert_each_prompt_was_trained_or_filtered_once(job)


def test_no_token_was_too_stale_and_some_responses_span_versions_and_turns(job):
    samples = [(step, sample) for step, own in job.samples("rollouts").items() for sample in own]
    assert {step - 1 - version for step, sample in samples for version in sample.versions} == set(range(STALENESS + 1))
    for _, sample in samples:
        assert sample.versions == sorted(sample.versions)
        assert len(sample.logprobs) + len(sample.masked_positions) == len(sample.response_ids) <= 60
    assert any(is_partial_rollout(sample) for _, sample in samples)
    assert any("<user> say 7" in sample.response for _, sample in samples)


@pytest.mark.slow
def test_a_generator_that_is_killed_is_replaced_and_the_run_goes_on_later_in_another_layout(user, start):
    job = start(*PIPELINED, "seed=6", "train.steps=16")
    job.wait_for_steps(1)
    write_text(user.control / "kill", str(scheduler(job.generator("generator-1")).pid))
    job.wait_for("generator-1 failed, and is replaced (1 of 5 times)")
    assert job.result()["step"] == 16 and job.said("generator-2 is ready")

    resumed = start(*COLOCATED, "train.parallel={tensor: 2}", "seed=6", "train.steps=20")
    assert resumed.result()["step"] == 20
    assert [step.step for step in resumed.steps()] == list(range(17, 21))
    assert_each_prompt_was_trained_or_filtered_once(resumed)
    assert last_checkpoint(resumed).position.unsettled == []


@pytest.mark.slow
def test_the_actors_that_sample_and_write_are_replaced_and_no_prompt_is_lost(user, start):
    job = start("seed=8", "train.steps=16")
    job.wait_for_steps(2)
    for actor in (*with_command("ray::ReplicaHost"), *with_command("ray::_Writer")):
        actor.kill()
    job.wait_for("generator-1 failed, and is replaced (1 of 5 times)")
    assert job.result()["step"] == 16 and not job.said("starts again")
    assert_each_prompt_was_trained_or_filtered_once(job)
    eventually(lambda: not with_command("sglang") and not with_command("rewards.worker"), seconds=30)


@pytest.mark.slow
def test_replicas_are_added_replaced_and_removed_and_no_prompt_is_lost(user, start):
    job = start(*PIPELINED, "seed=4", "train.steps=48")
    job.wait_for_steps(1)

    # A replica of two devices is added on the other node.
    with switched_on(user, "pause"):
        refused = user.reprise("scale", RUN, "3")
        assert (refused.code, "lacks 1 devices" in refused.err) == (2, True)
        assert user.succeeds("scale", RUN, "2") == {"run": RUN, "replicas": 2}
        job.wait_for("generator-2 is ready (2 of 2")
        added = job.generator("generator-2")
        assert sum("scheduler" in each.cmdline()[0] for each in added) == 2
        assert node_of(added[0]) != node_of(ranks()[0])
        assert listening_addresses(descendants()) == {"127.0.0.1"}
    job.wait_for_steps(2)

    # One that is killed during a sync is replaced, while the other goes on.
    with during_a_sync(user, job):
        scheduler(job.generator("generator-1")).kill()
    job.wait_for("generator-1 failed, and is replaced (1 of 5 times)")
    job.wait_for_steps(2)
    assert job.steps()[-1].values["replicas"] == 1
    with switched_on(user, "pause"):
        job.wait_for("generator-3 is ready")
    job.wait_for_steps(2)

    # One is removed, once it has finished its groups.
    with switched_on(user, "pause"):
        user.succeeds("scale", RUN, "1")
    job.wait_for("generator-2 has been removed")
    with switched_on(user, "pause"):
        eventually(lambda: not set(added) & set(descendants()))
    job.wait_for_steps(1)
    assert not job.said("generator-2 failed")

    # A frozen one is found by its deadline.
    with switched_on(user, "pause"):  # so that no sync finds it first
        eventually(lambda: time.time() - job.steps()[-1].time > 4)
        frozen = freeze(job, "generator-3")
    job.wait_for("generator-3 failed, and is replaced (2 of 5 times): It gave no sign of life for 12 s")
    job.wait_for("generator-4 is ready")
    assert not set(frozen) & set(descendants())

    assert job.result()["step"] == 48
    assert_each_prompt_was_trained_or_filtered_once(job)


@pytest.mark.slow
def test_both_sides_score_alike_whatever_the_sampling_until_a_sync_is_corrupted(user, start):
    job = start(
        *PIPELINED,
        *(f"rollout.{each}" for each in ("max_staleness=0", "temperature=0.7", "top_p=0.8", "top_k=20")),
        *(f"train.{each}" for each in ("save_every=999", "optimizer.learning_rate=1.0e-7")),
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


@pytest.mark.slow
def test_a_colocated_generator_that_freezes_during_a_sync_is_replaced(user, start):
    job = start("placement.colocate=true", "seed=7")
    job.wait_for_steps(1)
    with during_a_sync(user, job):
        freeze(job, "generator-1")
    job.wait_for("generator-2 is ready")
    job.wait_for_steps(8)
    job.attempt.stop.touch()
    assert job.outcome().message == "Training was told to stop."
    assert_each_prompt_was_trained_or_filtered_once(job)


@pytest.mark.slow
def test_a_run_with_nothing_more_to_learn_says_so_keeps_what_it_has_and_waits_for_no_hung_tool(user, start):
    limits = ["algorithm.dynamic_sampling.window=20", "rollout.tool_timeout_seconds=3"]
    job = start("placement.colocate=true", "train.save_every=999", "seed=1", *limits)
    job.wait_for_steps(1)
    write_text(user.control / "hang-tool", "now")
    job.wait_for("no turn for 3 s")
    with switched_on(user, "all-right"):
        outcome = job.outcome()
    last = job.steps()[-1].step
    assert outcome.message.startswith("Only 0 of the last 20 groups had differing rewards")
    assert outcome.message.endswith(f"retry with `train.steps={last}`.")
    assert Checkpoint.open(Checkpoints(job.folder).folder(last)).state.step == last
    assert {sample.reward for sample in job.samples("filtered")[last + 1]} >= {1}


@pytest.mark.slow
def test_a_generator_with_other_weights_than_the_trainers_never_generates(user, start):
    with switched_on(user, "corrupt"):
        job = start("seed=3")
        assert job.outcome().message.startswith("generator-1 does not hold the trainer's weights")
    assert not job.said("is ready")


@pytest.mark.slow
def test_a_rank_that_keeps_dying_fails_the_stage(start):
    eventually(lambda: not ranks())
    job = start("seed=2")
    for starts in (1, 2):
        job.wait_until(lambda: len(job.said("starting Megatron")) == starts)  # noqa: B023
        eventually(lambda: with_command("ray::_Rank.start"))[0].kill()
    assert "rank 0 of the trainer died, and all 1 restarts are used" in job.outcome().message
    eventually(lambda: not with_command("sglang"), seconds=30)
