import pytest

from reprise.artifacts.formats.rollouts import Sample
from reprise.artifacts.recipe.sections.algorithm import Algorithm
from reprise.artifacts.recipe.sections.rollout import Rollout
from reprise.engines.rl.methods import Method
from reprise.engines.rollout.groups import Group, summarise
from reprise.engines.rollout.reward_signal import NoSignalError, SignalMonitor


def monitor(*groups, cut_off=False, **algorithm):
    made = SignalMonitor(Method.of(Algorithm(**algorithm), Rollout()), most_groups=3, has_signal=False)
    for rewards in groups:
        texts = "Where is my card?", "It is \x1b[2Jlost", "card_arrival"
        samples = [Sample(0, 0, *texts, each, cut_off, [], [], [], [], right=each == 1) for each in rewards]
        made.note(Group(*summarise(samples), None))
    return made


def test_flat_groups_stop_the_run_with_samples_and_advice():
    monitor([0, 0], [0, 0]).require_signal()
    with pytest.raises(NoSignalError) as raised:
        monitor([0, 0], [0, None], [0, 0], cut_off=True).require_signal()
    for text in ("Where is my card?", "lost", "card_arrival", "algorithm.name=sft", "100% of the responses are cut"):
        assert text in str(raised.value)
    assert "\x1b" not in str(raised.value)
    assert not raised.value.all_are_right


def test_a_short_run_without_a_signal_fails_at_its_end():
    with pytest.raises(NoSignalError, match="right already") as raised:
        monitor([1, 1]).require_signal(run_is_over=True)
    assert raised.value.all_are_right


@pytest.mark.parametrize(
    ("groups", "algorithm", "has_signal"),
    [
        ([[0, 1], [1, 1], [1, 1], [1, 1]], {}, True),
        ([[0, 0], [1, 1], [0, 0]], {}, False),
        ([[0], [0], [1]], {"name": "reinforce_pp"}, True),
        ([[0], [0], [0]], {"name": "reinforce_pp"}, False),
        ([[0, 0]] * 3, {"name": "distil", "teacher": {"path": "teacher"}}, True),
    ],
)
def test_a_signal_is_what_the_algorithm_can_learn_from(groups, algorithm, has_signal):
    assert monitor(*groups, **algorithm).has_signal == has_signal
