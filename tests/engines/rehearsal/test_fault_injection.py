from reprise.artifacts.formats.rollouts import Sample
from reprise.engines.rehearsal.fault_injection import with_made_up_points


def rewards_after(rewards, prompt_index=2):
    group = [Sample(prompt_index, 0, "", "", "", reward, False, [1], [2], [0.0], [0]) for reward in rewards]
    return [each.reward for each in with_made_up_points(prompt_index, group)]


def test_points_are_made_up_only_where_rewards_are_equal():
    assert rewards_after([0.5, 0.5, None, 0.5]) == [0.5, 1.5, None, 1.5]
    assert rewards_after([0.5, 0.0, 0.5]) == [0.5, 0.0, 0.5]


def test_single_responses_differ_from_prompt_to_prompt():
    assert [rewards_after([0], prompt_index) for prompt_index in range(3)] == [[0], [1], [0]]
