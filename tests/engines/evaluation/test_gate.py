import random
from statistics import fmean

import pyarrow as pa
import pytest

from reprise.artifacts.files.documents import write_table
from reprise.artifacts.formats.problems import EPISODE_COLUMNS, ScoredResponse, read_problems
from reprise.engines.evaluation.gate import Bounds, against, judge, too_small
from reprise.engines.evaluation.measures import score_set

BOUNDS = Bounds(min_gain=0, wanted_gain=0.05)


def greedy(right, rows=40, failed=0):
    return [[ScoredResponse(None if row < failed else float(row < right))] for row in range(rows)]


def passes(before, after, bounds=BOUNDS):
    return judge("a", "it", before, after, bounds).passed


@pytest.mark.parametrize(
    ("rows", "samples"),
    [
        (10, 1),
        (30, 1),
        (20, 32),
        pytest.param(150, 1, marks=pytest.mark.slow),
        pytest.param(10, 8, marks=pytest.mark.slow),
        pytest.param(60, 4, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("alike", [True, False], ids=["one model twice", "as good, at other problems"])
def test_of_two_equal_models_one_passes_at_most_5_times_in_100(rows, samples, alike):
    source, outcomes, if_independent = random.Random(0), [], []
    for _ in range(600):
        chances = [[source.betavariate(0.4, 0.6) for _ in range(rows)] for _ in range(2)]
        before, after = (
            [[ScoredResponse(float(source.random() < chance)) for _ in range(samples)] for chance in model]
            for model in (chances[0], chances[not alike])
        )
        outcomes.append(passes(before, after))
        if samples == 32 and not alike and len(outcomes) <= 100:
            if_independent.append(passes(*([[each] for row in model for each in row] for model in (before, after))))
    assert fmean(outcomes) <= 0.05
    if if_independent:
        assert fmean(if_independent) > 0.2


@pytest.mark.parametrize(
    ("rows", "samples", "lost"),
    [
        (30, 32, 0.04),
        (30, 8, 0.04),
        pytest.param(30, 16, 0.1, marks=pytest.mark.slow),
        pytest.param(100, 16, 0.02, marks=pytest.mark.slow),
    ],
)
def test_small_gains_everywhere_do_not_pass_for_a_model_that_loses_as_much_on_rare_problems(rows, samples, lost):
    source, outcomes = random.Random(0), []
    for _ in range(300):
        was_right = [source.random() < lost for _ in range(rows)]
        chances = [0 if each else lost / (1 - lost) for each in was_right]
        after = [[ScoredResponse(float(source.random() < chance)) for _ in range(samples)] for chance in chances]
        outcomes.append(passes([[ScoredResponse(float(each))] * samples for each in was_right], after))
    assert fmean(outcomes) <= 0.05


def test_the_whole_interval_must_clear_the_bound():
    assert passes(greedy(10), greedy(30), Bounds(0.3, 0.4))
    assert not passes(greedy(10), greedy(30), Bounds(0.4, 0.5))


@pytest.mark.parametrize(("ours", "passed"), [(40, True), (30, True), (28, True), (27, False)])
def test_a_guard_set_needs_no_gain_and_may_drop_only_as_far_as_allowed(ours, passed):
    finding = judge("a", "it", greedy(30), greedy(ours), Bounds(0.5, 0.6, {"a": 0.05}))
    assert (finding.passed, f"is {(ours - 30) / 40:+.1%}" in finding.text) == (passed, True)


def test_rewards_that_failed_never_help_the_candidate():
    assert passes(greedy(970, 1000), greedy(1000, 1000))
    assert not passes(greedy(1000, 1000, failed=30), greedy(1000, 1000))
    finding = judge("a", "it", greedy(1000, 1000), greedy(1000, 1000, failed=30), Bounds(0, 0.05, {"a": 0.02}))
    assert (finding.passed, "30 responses without a reward" in finding.text) == (False, True)


def test_a_refusal_tells_a_small_set_from_a_model_that_is_no_better():
    assert "40 rows are too few to show a gain of 5.0%" in judge("a", "it", greedy(20), greedy(21), BOUNDS).text
    assert "too few" not in judge("a", "it", greedy(500, 1000), greedy(501, 1000), BOUNDS).text
    assert "too few" not in judge("a", "it", greedy(30), greedy(10), BOUNDS).text


def test_a_set_that_cannot_show_the_wanted_gain_is_known_beforehand():
    assert "at least 77 rows" in too_small("a", 76, BOUNDS)
    assert too_small("a", 77, BOUNDS) is too_small("a", 5, Bounds(0, 0.05, {"a": 0.1})) is None
    assert too_small("a", 5, Bounds(-1, -0.95)) is None


@pytest.mark.parametrize(
    ("rivals_right", "conditions", "passed", "text"),
    [(10, "same", True, ": clearly above"), (29, "same", False, "not clearly"), (0, "other", False, "no responses")],
)
def test_a_rival_must_be_beaten_on_the_same_prompts(tmp_path, rivals_right, conditions, passed, text):
    for name, right in [("ours", 30), ("theirs", rivals_right)]:
        same = {"reward": 5.0, "final_answer": None, "cut_off": False}
        rows = [{"group": row, "right": row < right, **same} for row in range(40)]
        write_table(pa.Table.from_pylist(rows), tmp_path / f"{name}.parquet")
    score = score_set("a", "same", tmp_path / "ours.parquet", None)
    (finding,) = against("it", {conditions: tmp_path / "theirs.parquet"}, [score], tmp_path, BOUNDS)
    assert (finding.passed, text in finding.text) == (passed, True)


def stored(file, rows):
    """Of (prompt, gold, whether it was right), one response to each."""
    same = {"reward": 1.0, "final_answer": None, "cut_off": False, "images": []}
    table = [
        {"group": number, "prompt": prompt, "answer": gold, "right": right, **same}
        for number, (prompt, gold, right) in enumerate(rows)
    ]
    write_table(pa.Table.from_pylist(table), file)
    return file


def test_a_set_that_is_saved_32_times_over_is_judged_as_the_set_with_32_samples(tmp_path):
    source, outcomes, if_independent = random.Random(0), [], []
    for _ in range(40):
        files, as_samples = [], []
        for name in ("before", "after"):
            chances = [source.betavariate(0.4, 0.6) for _ in range(30)]
            rows = [(f"problem {row % 30}", "1", source.random() < chances[row % 30]) for row in range(960)]
            files.append(stored(tmp_path / f"{name}.parquet", rows))
            as_samples.append([[ScoredResponse(float(right)) for *_, right in rows[first::30]] for first in range(30)])
        finding = judge("a", "it", *map(read_problems, files), BOUNDS)
        assert finding == judge("a", "it", *as_samples, BOUNDS)
        outcomes.append(finding.passed)
        if_independent.append(passes(*([[each] for row in model for each in row] for model in as_samples)))
    assert fmean(outcomes) <= 0.05 < 0.2 < fmean(if_independent)
    score = score_set("a", "", files[1], files[0])
    assert (score.rows, score.samples) == (30, 32)


def test_a_problem_counts_once_however_often_and_wherever_it_is_repeated(tmp_path):
    rows = [("2 + 2", "4", True), ("2 + 3", "5", False), (" 2  + 2\n", "4", True), ("2 + 2", "4", True)]
    score = score_set("a", "", stored(tmp_path / "answers.parquet", rows), None)
    assert (score.rows, score.samples, score.accuracy, score.pass_at) == (2, 1, 0.5, {})


def responses(*runs):
    """Of so many in a row that are `right`, `wrong` or `cut`."""
    kinds = {"right": ScoredResponse(1.0), "wrong": ScoredResponse(0.0), "cut": ScoredResponse(0.0, cut_off=True)}
    return [[kinds[kind]] for count, kind in runs for _ in range(count)]


WORDY = responses((20, "right"), (20, "wrong"), (60, "cut"))
BRIEF = responses((20, "right"), (20, "wrong"), (30, "right"), (30, "wrong"))


def test_a_model_that_is_only_briefer_is_promoted_only_if_the_recipe_asks_for_that():
    refusal = judge("a", "it", WORDY, BRIEF, BOUNDS)
    assert not refusal.passed
    assert "40% of the set where both finished accounts for +0.0%" in refusal.text
    assert "promote.brevity_counts=true" in refusal.text
    assert passes(WORDY, BRIEF, BOUNDS._replace(brevity_counts=True))
    assert not passes(responses((100, "cut")), responses((100, "right")))


def test_a_model_that_is_better_where_both_finish_is_promoted_unless_it_loses_that_to_its_own_length():
    assert passes(WORDY, responses((35, "right"), (65, "wrong")))
    assert not passes(responses((50, "right"), (50, "wrong")), responses((40, "cut"), (60, "right")))


@pytest.mark.parametrize("samples", [1, pytest.param(8, marks=pytest.mark.slow)])
@pytest.mark.parametrize("long_ones_are_hard", [True, False])
def test_brevity_alone_passes_at_most_5_times_in_100(samples, long_ones_are_hard):
    source, outcomes = random.Random(0), []
    for _ in range(150):
        chances = [source.betavariate(0.4, 0.6) for _ in range(100)]

        def response(chance, wordiness):
            is_cut = source.random() < wordiness * (1 - chance / 2 if long_ones_are_hard else 0.75)
            return ScoredResponse(float(not is_cut and source.random() < chance), cut_off=is_cut)

        outcomes.append(
            passes(*([[response(each, wordy) for _ in range(samples)] for each in chances] for wordy in (0.8, 0.1)))
        )
    assert fmean(outcomes) <= 0.05


def test_a_response_that_runs_on_after_its_answer_is_finished_whether_right_or_wrong():
    def running_on(problems):
        return [[each._replace(cut_off=True, final_answer="7")] for (each,) in problems]

    assert passes(running_on(greedy(30, 100)), running_on(greedy(60, 100)))
    rival = responses((150, "cut"), (175, "right"), (175, "wrong"))
    no_better = responses((150, "right"), (150, "right"), (25, "wrong"), (25, "right"), (150, "wrong"))
    assert not passes(rival, running_on(no_better))


def test_episodes_without_an_answer_are_told_apart_by_their_columns(tmp_path):
    same = {"prompt": "Play.", "reward": 1.0, "final_answer": None, "cut_off": False}
    for gold, problems in [("", 3), ("7", 1)]:
        rows = [{"group": row, "answer": gold, EPISODE_COLUMNS: f'{{"seed":{row % 3}}}', **same} for row in range(6)]
        write_table(pa.Table.from_pylist(rows), tmp_path / "answers.parquet")
        assert len(read_problems(tmp_path / "answers.parquet")) == problems


def test_brevity_does_not_hide_a_drop_on_a_guard_set():
    before, after = responses((60, "right"), (40, "cut")), responses((30, "wrong"), (70, "right"))
    assert not passes(before, after, Bounds(0, 0.05, {"a": 0.02}))


@pytest.mark.parametrize("bounds", [Bounds(0, 0.05, {"a": 0.02}), Bounds(0, 0.05, {"a": 0}), Bounds(-0.1, 0)])
@pytest.mark.parametrize("kind", ["wrong", "cut"])
def test_nothing_against_nothing_never_passes(bounds, kind):
    finding = judge("a", "it", responses((500, kind)), responses((500, kind)), bounds)
    assert (finding.passed, "nothing was measured" in finding.text) == (False, True)


def test_a_guard_set_is_measured_only_if_a_drop_could_show():
    guard = Bounds(0, 0.05, {"a": 0.02})
    assert not passes(greedy(2, 100), greedy(0, 100), guard)
    assert not passes(*[responses((30, "right"), (70, "cut"))] * 2, guard)
    assert passes(greedy(0, 100), greedy(40, 100), guard)


@pytest.mark.parametrize("bounds", [BOUNDS, Bounds(0, 0.05, {"a": 0.02})], ids=["ordinary", "guard"])
def test_without_a_row_that_both_finished_only_brevity_can_count(bounds):
    before, after = responses((40, "cut"), (60, "wrong")), responses((40, "right"), (60, "cut"))
    refusal = judge("a", "it", before, after, bounds)
    assert not refusal.passed and "There is no row that both finished." in refusal.text
    assert "accounts for" not in refusal.text and "`eval.max_new_tokens`" in refusal.text
    assert passes(before, after, bounds._replace(brevity_counts=True))
    assert passes(before, after, Bounds(0, 0.05, {"a": 1}))


CRASHED = ScoredResponse(0.0, agent_failed=True)


def crashing(problems, rows):
    return [[CRASHED] if row in rows else problem for row, problem in enumerate(problems)]


def test_an_agent_that_crashes_on_hard_problems_gains_nothing(tmp_path):
    for name, error in [("before", None), ("after", "The agent raised KeyError: 'x'")]:
        hard = {"reward": None if error else 0.0, "error": error}
        rows = [{"reward": 1.0, "error": None} if row < 60 else hard for row in range(100)]
        rows = [each | {"group": row, "final_answer": None, "cut_off": False} for row, each in enumerate(rows)]
        write_table(pa.Table.from_pylist(rows), tmp_path / f"{name}.parquet")
    score = score_set("a", "", tmp_path / "after.parquet", tmp_path / "before.parquet")
    assert (score.baseline, score.accuracy, score.failed) == (0.6, 0.6, 40)
    (finding,) = against("it", {"": tmp_path / "before.parquet"}, [score], tmp_path, BOUNDS)
    assert not finding.passed and "failed in 40 episodes with the new model" in finding.text


def test_an_outage_of_the_rivals_agent_is_no_gain_and_hides_no_drop():
    outage, guard = range(0, 1000, 2), Bounds(0, 0.05, {"a": 0.02})
    assert not passes(crashing(greedy(600, 1000), outage), greedy(600, 1000))
    assert passes(crashing(greedy(600, 1000), outage), greedy(600, 1000), guard)
    finding = judge("a", "it", crashing(greedy(600, 1000), outage), greedy(570, 1000), guard)
    assert not finding.passed and "is -3.0%" in finding.text


def test_a_better_model_passes_though_both_agents_often_fail():
    assert passes(crashing(greedy(60, 200), range(140, 200)), crashing(greedy(80, 200), range(150, 200)))
