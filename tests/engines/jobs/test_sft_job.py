"""Train jobs that fine-tune, validate and end early, on a real pool."""

import shutil

import pytest

from reprise.artifacts.formats.checkpoints import Checkpoint, Checkpoints
from reprise.artifacts.store.curves import is_training
from tests.engines.jobs.jobs import running_pool
from tests.files import write_rows
from tests.flows.user import User

SFT = ["algorithm.name=sft", "train.steps=null", "train.batch_size=8", "train.save_every=1000"]


@pytest.fixture(scope="module")
def start(tmp_path_factory, tiny_models):
    user = User(tmp_path_factory.mktemp("sft"), tiny_models / "qwen3")
    # Learning to end the turn helps here, and learning to say 7 soon harms.
    write_rows(user.folder / "other.jsonl", [{"question": f"say {n}", "answer": 8} for n in range(8)])
    with running_pool(user, devices=2) as start:
        yield start


def curve(job, name):
    return {event.step: event.values[name] for event in job.events("metrics") if name in event.values}


def saved_steps(job):
    return [each.state.step for each in Checkpoints(job.folder).survey()[0]]


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        ["train.parallel.data=2"],
        ["train.backend=fsdp", "train.lora.rank=4"],
        ["train.backend=fsdp", "train.parallel.data=2"],
    ],
    ids=str,
)
def test_epochs_are_trained_without_a_generator_and_a_resume_is_exact(start, settings):
    whole = start(*SFT, "train.epochs=2", "train.save_every=8", *settings)
    assert whole.result()["step"] == 13  # twice 50 rows, in eights
    assert not list(whole.attempt.folder.glob("generator-*"))
    losses, last = curve(whole, "loss"), Checkpoints(whole.folder).folder(13)
    assert losses[13] < losses[1]
    checksums = Checkpoint.open(last).state.checksums

    shutil.rmtree(last)
    resumed = start(*SFT, "train.epochs=2", "train.save_every=8", *settings)
    assert resumed.result()["step"] == 13
    assert curve(resumed, "loss") == {step: loss for step, loss in losses.items() if step > 8}
    assert Checkpoint.open(last).state.checksums == checksums


def test_the_best_checkpoint_is_kept_through_an_early_stop_and_a_retry_with_more_patience(start):
    settings = [
        *SFT,
        "train.epochs=30",
        "train.keep_checkpoints=1",
        "validation={sets: [{path: other.jsonl}], every: 2}",
    ]
    for patience in (2, 4):
        job = start(*settings, f"validation.patience={patience}")
        result = job.result()
        if patience == 2:
            best = min(losses := curve(job, "validation/loss"), key=losses.get)
        assert (result["step"], result["last_step"]) == (best, best + 2 * patience)
        assert saved_steps(job) == [best, best + 2 * patience]
        assert "has not improved" in result["ending"]
    assert min(curve(job, "loss")) == best + 5  # it went on from the first job's end


@pytest.mark.slow
def test_a_time_budget_ends_the_run_with_its_rate_decayed(start):
    job = start(*SFT, "train.max_minutes=0.03")
    result, rates = job.result(), curve(job, "learning_rate")
    assert "time is used up" in result["ending"]
    assert saved_steps(job) == [result["step"]] == [max(rates)]
    assert list(rates.values()) == sorted(set(rates.values()), reverse=True)


@pytest.mark.slow
def test_rl_without_a_signal_stops_within_a_few_steps(start):
    job = start("reward.pattern=never", "eval.early_baseline=false")
    error = job.outcome()
    assert error.kind == "error" and "There is no signal" in error.message
    assert "<user> say" in error.message and "gold '7'" in error.message
    assert sum(map(is_training, job.events("metrics"))) <= 5


@pytest.mark.slow
def test_rl_is_validated_also_where_the_generators_take_turns_with_the_trainer(start):
    job = start("placement.colocate=true", "train.steps=30", "validation.sets.0.path=other.jsonl")
    result, scores = job.result(), curve(job, "validation/score")
    assert list(scores) == [6, 12, 18, 24, 30]
    assert result["step"] == max(scores, key=scores.get) in saved_steps(job)
