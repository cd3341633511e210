"""A real run solves its task, and then a loss of the user's ruins its weights."""

import pytest

from reprise.artifacts.formats.checkpoints import Checkpoints
from reprise.artifacts.store.curves import steps_of
from tests.engines.jobs.jobs import running_pool
from tests.flows.user import User

LOSS = """
import pathlib
from reprise.engines.rl.losses import ppo

def loss(tokens, method):
    return tokens.logprobs if pathlib.Path({switch!r}).exists() else ppo(tokens, method)
"""
SETTINGS = ["algorithm.loss=ruin:loss", "train.save_every=2", "train.keep_checkpoints=1", "rollout.prompts=8"]


@pytest.mark.slow
def test_it_stops_keeps_the_last_good_checkpoint_and_a_retry_goes_on_from_that(tmp_path, tiny_models):
    user, switch = User(tmp_path, tiny_models / "qwen3"), tmp_path / "switch"
    (user.folder / "ruin.py").write_text(LOSS.format(switch=str(switch)))
    with running_pool(user, devices=2) as start:
        job = start(*SETTINGS, "train.steps=999")
        job.wait_until(lambda: sum(step.values["reward"] > 0.9 for step in job.steps()) > 30)
        switch.touch()
        message = job.outcome().message
        assert message.startswith("Alarm `reward_collapse`")
        whole, marked = Checkpoints(job.folder).survey()
        good = whole[-1]
        assert f"The last good checkpoint is {good.folder}" in message and marked

        switch.unlink()
        retry = start(*SETTINGS, "train.steps=999")
        retry.wait_for_steps(2)
        retry.attempt.stop.touch()
        retry.outcome()
    first = retry.steps()[0]
    assert (first.step, first.values["reward"] > 0.9) == (good.state.step + 1, True)
    led_here = [step for step in job.steps() if step.step <= good.state.step] + retry.steps()
    assert steps_of(job.folder) == led_here
