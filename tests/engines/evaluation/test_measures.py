"""From responses, through the real rewards and the stored answers, to what is shown."""

import pyarrow as pa
import pytest

from reprise.artifacts.files.documents import write_table
from reprise.artifacts.formats.outputs import PhaseScore, SetScore
from reprise.artifacts.formats.problems import read_problems, scored_response
from reprise.artifacts.formats.rollouts import Sample, to_table
from reprise.artifacts.recipe.sections.reward import Reward
from reprise.artifacts.report.page import write_report
from reprise.artifacts.report.text import score_metrics, score_rows
from reprise.artifacts.store.runs import Progress, Run, RunRecord, StageStatus
from reprise.engines.evaluation.gate import Bounds, against, judge
from reprise.engines.evaluation.measures import score_set
from reprise.engines.evaluation.score_range import out_of_range
from reprise.engines.rewards.base import Submission
from reprise.engines.rewards.composite import CompositeReward
from reprise.flows.recipe_files import read_recipe
from reprise.flows.runtime.summaries import describe_run

LABELS = Reward(name="label", labels=["spam", "ham", "to_do", "other"])
GOLDS = ["spam"] * 4 + ["ham"] * 2 + ["to_do"] * 2
RESPONSES = ["Ham.", "ham", "hello", "SPAM", "ham", "other", "to do", "To-do"]


def samples_of(reward, golds, responses):
    scorer, samples = CompositeReward(reward), []
    for row, (gold, response) in enumerate(zip(golds, responses, strict=True)):
        grade = scorer.grade(Submission(response, gold))
        graded = {"right": grade.right, "final_answer": grade.final_answer, "credit": grade.credit}
        samples.append(Sample(row, row, f"{row}?", response, gold, grade.reward, False, [1], [2], [0.0], [0], **graded))
    return samples


def scored(folder, reward, golds, before, after):
    files = [folder / "test.parquet", folder / "test.baseline.parquet"]
    for file, responses in zip(files, (after, before), strict=True):
        write_table(to_table(samples_of(reward, golds, responses)), file)
    return score_set("test", "", *files, reward.all_labels)


def shown(folder, score, **more):
    """In the terminal, and in the report."""
    stages = {name: StageStatus(state="completed", fingerprint="f") for name in ("evaluate.sft", "evaluate")}
    progress = Progress(state="completed", stages=stages, eval=(score,), **more)
    run = Run(folder, RunRecord(recipe=read_recipe("demo", [], folder), progress=progress))
    return describe_run(run.summary()), write_report(run)[0].read_text()


def test_results_by_label_have_the_worst_and_the_commonest_first(tmp_path):
    score = scored(tmp_path, LABELS, GOLDS, ["spam"] * 8, RESPONSES)
    assert [tuple(dict(each).values()) for each in score.labels] == [
        ("spam", 4, 0.25, 1),
        ("ham", 2, 0.5, 0),
        ("to_do", 2, 1, 0),
    ]
    assert [tuple(dict(each).values()) for each in score.confusions] == [
        ("spam", "ham", 2),
        ("spam", None, 1),
        ("ham", "other", 1),
    ]
    terminal, page = shown(tmp_path, score)
    lines = [line.split() for line in terminal.splitlines()]
    assert ["spam", "4", "100.0%", "25.0%"] in lines and ["spam", "ham", "2"] in lines and "to_do" not in terminal
    assert "<td>to_do<td>2<td>0.0%<td>100.0%" in page and "<td>ham<td>other<td>1" in page


@pytest.mark.parametrize("name", ["label", "exact"])
def test_a_response_that_is_no_label_is_no_confusion_of_its_own(tmp_path, name):
    score = scored(tmp_path, Reward(name=name), ["a", "b"] * 2, [""] * 4, ["hello", "a", "bye", "b"])
    assert [(each.label, each.taken_for, each.responses) for each in score.confusions] == [
        ("a", None, 2),
        ("b", "a", 1),
    ]


def test_other_answers_have_no_results_by_label(tmp_path):
    score = scored(tmp_path, Reward(name="exact"), list("abcd"), list("abcd"), list("aaaa"))
    assert (score.labels, score.confusions) == ((), ())


def test_a_gain_in_f1_passes_the_gate_though_no_response_is_exact(tmp_path):
    golds, folder = ["one two three four"] * 50, tmp_path / "evaluate/f"
    score = scored(folder, Reward(name="f1"), golds, ["one x y z"] * 50, ["one two three x"] * 50)
    assert (score.baseline, score.accuracy) == (0.25, 0.75) and 0 < score.low < 0.5 < score.high
    before, after = (read_problems(folder / name) for name in (score.baseline_responses, score.answers))
    finding = judge("test", "the starting model", before, after, Bounds(0, 0.05))
    assert finding.passed and "gain in mean score" in finding.text
    assert score_rows(score)[0]["measure"] == "mean score" and score_metrics(score)["test/score"] == 0.75
    assert not any("accuracy" in name for name in score_metrics(score))
    page = shown(tmp_path, score)[1]
    assert "A higher score: 50 rows" in page and "accuracy" not in page.lower()


@pytest.fixture(scope="module")
def echo(tmp_path_factory):
    """A user's function that returns what the response spells."""
    file = tmp_path_factory.mktemp("reward") / "echoing.py"
    file.write_text("def score(response, answer): return eval(response)")
    return f"{file}:score"


@pytest.mark.parametrize(
    ("reward", "score"),
    [
        (Reward(name="f1"), 0.5),
        (Reward(name="f1", right_from=0.1), 1),
        (Reward(parts=[{"name": "f1", "weight": 3}, {"name": "format", "pattern": "one"}]), 0.5),
        (Reward(parts=[{"name": "f1"}, {"name": "f1"}]), 0.25),
        (Reward(parts=[{"name": "f1"}, {"name": "format", "decides": True}]), 0),
        (Reward(parts=[{"name": "f1", "decides": False}, {"name": "exact"}]), 0),
    ],
)
def test_the_parts_that_decide_give_the_score_whatever_their_weights(reward, score):
    (sample,) = samples_of(reward, ["one two"], ["one three"])
    assert scored_response(vars(sample)).score == score


@pytest.mark.parametrize(
    ("before", "after", "metric", "means"),
    [
        (["0.25", "0.75"], ["0.75", "1"], "score", (0.5, 0.875)),
        (["0", "1"], ["0.75", "0.75"], "score", (0.5, 0.75)),
        (["0.75", "0.75"], ["0", "1"], "score", (0.75, 0.5)),
        (["False", "0"], ["True", "0"], "accuracy", (0, 0.5)),
        (["-1", "1"], ["1", "1"], "accuracy", (0.5, 1)),
        (["0", "0"], ["10", "0"], "accuracy", (0, 0.5)),
        (["dict(score=0.9, right=False)"] * 2, ["dict(score=0.2, acc=1)"] * 2, "accuracy", (0, 1)),
    ],
)
def test_both_models_are_measured_alike_and_as_each_is_alone(tmp_path, echo, before, after, metric, means):
    score = scored(tmp_path, Reward(name=echo), ["a", "b"], before, after)
    assert (score.metric, (score.baseline, score.accuracy)) == (metric, means)
    assert -1 <= score.low < means[1] - means[0] <= score.high <= 1
    assert score_set("test", "", tmp_path / "test.baseline.parquet", None).accuracy == means[0]
    logged = score_metrics(score)
    assert (logged["test/score"], logged.get("test/accuracy")) == (means[1], means[1] if metric == "accuracy" else None)


def test_a_stored_evaluation_by_f1_opens_with_its_scores(tmp_path):
    same = {"reward": 0.5, "right": False, "final_answer": None, "cut_off": False}
    table = pa.Table.from_pylist([{"group": 0, **same}])
    parts = pa.array([{"measure/f1": 0.5}], pa.map_(pa.string(), pa.float32()))
    write_table(table.append_column("reward_parts", parts), tmp_path / "test.parquet")
    score = score_set("test", "", tmp_path / "test.parquet", None)
    (row, _) = score_rows(SetScore.model_validate(score.model_dump() | {"metric": "f1"}))
    assert (row["measure"], row["score"][:5]) == ("mean score", "50.0%")


@pytest.mark.parametrize(
    ("scores", "is_refused"),
    [
        (range(11), True),
        (range(1, 6), True),
        (range(1, 5), True),
        ([4, 5], True),
        ([-3, -1, -0.5, 3], False),
        ([0, 0.5, 10, 10.5], False),
        ([-4.2, -3.1, -0.5, 0.3, 2.6], True),
        ([-1, 1, -1.3, -2, 0.7], False),
        ([0, 1.01, 1.02, 1.5], False),
        ([-5, 5], False),
        ([0.5] * 20 + [3, 4, 5], False),
        ([None], False),
    ],
)
def test_scores_on_another_scale_are_told_from_right_and_wrong_with_a_bonus(scores, is_refused):
    assert bool(out_of_range(scores)) == is_refused


def test_a_drop_on_a_scale_to_10_does_not_pass_as_no_change(tmp_path, echo):
    def finding(reward):
        return guarded(tmp_path, reward, "789" * 20, "345" * 20)

    refusal, measured = finding(Reward(name=echo)), finding(Reward(name=echo, right_from=5))
    assert not refusal.passed and "scores from 7 to 9" in refusal.text and "`right_from`" in refusal.text
    assert not measured.passed and "is -66.7%" in measured.text


def guarded(folder, reward, before, after, max_drop=0.02):
    score = scored(folder, reward, ["a"] * len(before), before, after)
    rival = {score.conditions: folder / score.baseline_responses}
    return against("it", rival, [score], folder, Bounds(0, 0.05, {"test": max_drop}))[0]


def test_a_drop_from_all_5s_to_all_3s_does_not_pass_as_no_change(tmp_path, echo):
    assert "scores from 3 to 5" in guarded(tmp_path, Reward(name=echo), "5" * 20, "3" * 20).text


def test_a_drop_of_just_what_is_allowed_passes_though_scores_are_stored_in_float32(tmp_path, echo):
    assert guarded(tmp_path, Reward(name=echo), ["0.8"] * 20, ["0.7"] * 20, 0.1).passed
    assert not guarded(tmp_path, Reward(name=echo), ["0.8"] * 20, ["0.6999"] * 20, 0.1).passed


def test_a_model_gains_nothing_by_making_the_judge_fail_where_it_is_weak(tmp_path, echo):
    before, after = ["0.9"] * 180 + ["0.1"] * 20, ["0.9"] * 180 + ["None"] * 20
    score = scored(tmp_path, Reward(name=echo), ["a"] * 200, before, after)
    assert (score.baseline, score.accuracy, score.failed) == pytest.approx((0.82, 0.9, 20)) and score.low < -0.01
    (finding,) = against("it", {"": tmp_path / score.baseline_responses}, [score], tmp_path, Bounds(0, 0.05))
    assert not finding.passed and "worst case for 20 responses" in finding.text
    assert "is -1.0%" in guarded(tmp_path, Reward(name=echo), before, after).text


def test_what_each_phase_added_is_shown(tmp_path):
    phase = PhaseScore(phase="sft", set="test", before=0.1, accuracy=0.6, low=0.4, high=0.55, cut_off=0.02)
    terminal, page = shown(tmp_path, scored(tmp_path, LABELS, GOLDS, RESPONSES, RESPONSES), phases=(phase,))
    cells = ["sft", "test", "10.0%", "60.0%", "+50.0% (+40.0% to +55.0%)", "2.0%"]
    assert " ".join(cells) in " ".join(terminal.split()) and "<td>".join(cells) in page
    assert len({line.index("completed") for line in terminal.splitlines() if line.startswith("  evaluate")}) == 1
