"""From responses, through the real rewards and the stored answers, to what is shown."""

import pytest

from reprise.artifacts.files.documents import write_table
from reprise.artifacts.formats.outputs import PhaseScore
from reprise.artifacts.formats.problems import read_problems, sample_metric, sample_score
from reprise.artifacts.formats.rollouts import Sample, to_table
from reprise.artifacts.recipe.sections.reward import Reward
from reprise.artifacts.report.page import write_report
from reprise.artifacts.report.text import score_metrics, score_rows
from reprise.artifacts.store.runs import Progress, Run, RunRecord, StageStatus
from reprise.engines.evaluation.gate import Bounds, judge
from reprise.engines.evaluation.measures import score_set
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
        graded = {"right": grade.right, "final_answer": grade.final_answer, "reward_parts": grade.parts or {}}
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
    assert finding.passed and "gain in F1" in finding.text
    assert score_rows(score)[0]["measure"] == "F1" and score_metrics(score)["test/f1"] == 0.75
    page = shown(tmp_path, score)[1]
    assert "Higher F1: 50 rows" in page and "accuracy" not in page.lower()


@pytest.mark.parametrize(
    ("reward", "metric", "score"),
    [
        (Reward(name="f1", right_from=0.1), "f1", 0.5),
        (Reward(parts=[{"name": "f1", "weight": 3}, {"name": "format", "pattern": "one"}]), "f1", 0.5),
        (Reward(parts=[{"name": "f1"}, {"name": "format", "decides": True}]), "f1", 0),
        (Reward(parts=[{"name": "f1", "decides": False}, {"name": "exact"}]), "accuracy", 0),
    ],
)
def test_f1_is_the_measure_where_it_decides(reward, metric, score):
    samples = samples_of(reward, ["one two"], ["one three"])
    assert (sample_metric(samples), sample_score(samples[0])) == (metric, score)


def test_what_each_phase_added_is_shown(tmp_path):
    phase = PhaseScore(phase="sft", set="test", before=0.1, accuracy=0.6, low=0.4, high=0.55, cut_off=0.02)
    terminal, page = shown(tmp_path, scored(tmp_path, LABELS, GOLDS, RESPONSES, RESPONSES), phases=(phase,))
    cells = ["sft", "test", "10.0%", "60.0%", "+50.0% (+40.0% to +55.0%)", "2.0%"]
    assert " ".join(cells) in " ".join(terminal.split()) and "<td>".join(cells) in page
    assert len({line.index("completed") for line in terminal.splitlines() if line.startswith("  evaluate")}) == 1
