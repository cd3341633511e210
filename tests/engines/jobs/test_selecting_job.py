"""Prompt selection in real jobs: a run, its resumption, and the next week's run."""

import shutil
from statistics import fmean
from unittest.mock import patch

import pytest

from reprise.artifacts.formats import success_rates
from reprise.artifacts.formats.checkpoints import Checkpoints
from reprise.artifacts.formats.jobs import EarlierRates
from reprise.tasks.train import Train
from tests.engines.jobs.jobs import running_pool
from tests.files import write_rows
from tests.flows.user import User

ROWS, SAMPLES, STEPS = 16, 8, 12
# One row in four has rewards that differ. The others are never solved.
REWARD = """
def reward(response, answer):
    return float(answer == "0" and sum(response.encode()) % 2)
"""
SETTINGS = [
    *("rollout.select_prompts=true", "rollout.max_staleness=0", f"rollout.samples={SAMPLES}"),
    *(f"train.steps={STEPS}", "train.save_every=6", "train.optimizer.learning_rate=1e-4"),
]


def chosen(job, steps):
    return [(each.group, each.row, each.reward) for step in steps for each in job.samples("rollouts")[step]]


def solvable_share(job, steps):
    return fmean(row % 4 == 0 for _, row in {(group, row) for group, row, _ in chosen(job, steps)})


@pytest.mark.slow
def test_samples_go_where_they_teach_a_resume_is_exact_and_the_next_run_starts_informed(tmp_path, tiny_models):
    user, later = User(tmp_path, tiny_models / "qwen3"), range(7, STEPS + 1)
    (user.folder / "rare.py").write_text(REWARD)
    user.use_reward("rare.py:reward")
    write_rows(user.folder / "train.jsonl", [{"question": f"say {n}", "answer": n % 4} for n in range(ROWS)])
    with running_pool(user, devices=2) as start:
        (job := start(*SETTINGS)).result()
        assert solvable_share(job, range(1, 5)) == 0.25
        assert solvable_share(job, later) > 0.5
        given_up = sum(step.values["given_up_groups"] for step in job.steps() if step.step in later)
        assert given_up and len(chosen(job, later)) == len(later) * 4 * SAMPLES - given_up * (SAMPLES - 2)

        unbroken, rates = chosen(job, later), (job.folder / success_rates.FILE).read_bytes()
        shutil.rmtree(Checkpoints(job.folder).folder(STEPS))
        (resumed := start(*SETTINGS)).result()
        assert resumed.steps()[0].step == later[0]
        assert (chosen(resumed, later), (resumed.folder / success_rates.FILE).read_bytes()) == (unbroken, rates)

        earlier = EarlierRates(run="last-week", file=job.folder / success_rates.FILE, starts_over=True)
        with patch.object(Train, "_earlier_rates", return_value=earlier):
            (following := start(*SETTINGS, "seed=1", "train.steps=4")).result()
    assert following.said(f"run last-week gives the success rates of {ROWS} of the {ROWS} problems")
    assert solvable_share(following, range(1, 5)) > 0.5
