import pytest

from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.sections.algorithm import Algorithm
from reprise.artifacts.recipe.sections.rollout import Rollout
from reprise.artifacts.recipe.sections.train import Train
from reprise.engines.rl.methods import Method
from reprise.engines.rl.schedules import require_schedule


def test_a_key_of_the_recipe_wins_over_the_algorithms_even_when_it_is_zero():
    rollout = Rollout(max_new_tokens=20480)
    dapo = Method.of(Algorithm(name="dapo"), rollout)
    assert (dapo.clip_low, dapo.clip_high, dapo.loss_average, dapo.overlong_tokens) == (0.2, 0.28, "token", 4096)
    changed = Method.of(Algorithm(name="dapo", clip_high=0, overlong_tokens=0), rollout)
    assert (changed.clip_high, changed.overlong_tokens) == (0, 0)


def test_only_an_advantage_without_groups_works_on_one_sample():
    assert Method.of(Algorithm(name="reinforce_pp"), Rollout(samples=1)).advantage == "batch_standardised"
    with pytest.raises(InputError, match="Set it to 2 or more"):
        Method.of(Algorithm(name="rloo"), Rollout(samples=1))


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        ({"loss": "my_module.loss"}, "one of ppo, gspo, cispo, or .*`module:function`"),
        ({"overlong_tokens": 257}, "at most 256 tokens"),
        ({"name": "cispo", "dual_clip": 3}, "`algorithm.dual_clip` has no effect"),
        ({"overlong_penalty": 0.5}, "Set `algorithm.overlong_tokens` too"),
        ({"kl": {"estimator": "k2"}}, "Set its `coefficient` too"),
        ({"correction": {"high": 5}}, "Set its `mode`"),
    ],
)
def test_settings_that_make_no_sense_together_are_refused(algorithm, message):
    with pytest.raises(InputError, match=message):
        Method.of(Algorithm(**algorithm), Rollout())


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        ({"decay_until": 5}, "have no effect"),
        ({"decay": "linear", "min_learning_rate": 1}, "is above"),
        ({"decay": "cosine", "warmup_steps": 100}, "to end at step 100"),
    ],
)
def test_a_schedule_that_makes_no_sense_is_refused(optimizer, message):
    with pytest.raises(InputError, match=message):
        require_schedule(Train(steps=100, optimizer=optimizer))
