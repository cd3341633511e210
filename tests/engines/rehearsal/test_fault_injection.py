from types import SimpleNamespace

from reprise.artifacts.formats.rollouts import Sample
from reprise.engines.rehearsal.fault_injection import DRILL, with_made_up_points


def rewards_after(rewards, lineage, draw=2):
    group = [Sample(draw, 0, "", "", "", reward, False, [1], [2], [0.0], [0]) for reward in rewards]
    return [each.reward for each in with_made_up_points(SimpleNamespace(lineage=lineage), draw, group)]


def test_points_are_made_up_only_in_a_rehearsal_and_only_where_rewards_are_equal():
    assert rewards_after([0.5, 0.5, None, 0.5], {DRILL: True}) == [0.5, 1.5, None, 1.5]
    assert rewards_after([0.5, 0.0, 0.5], {DRILL: True}) == [0.5, 0.0, 0.5]
    assert rewards_after([0.5, 0.5], {}) == [0.5, 0.5]


def test_single_answers_differ_from_draw_to_draw():
    assert [rewards_after([0], {DRILL: True}, draw) for draw in range(3)] == [[0], [1], [0]]
