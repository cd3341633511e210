import pytest

from reprise.artifacts.formats.checkpoints import History
from reprise.artifacts.formats.jobs import ValidationJob
from reprise.artifacts.recipe.sections.train import Optimizer, Train
from reprise.engines.orchestrator.stopping import Stopping
from reprise.engines.rl.schedules import learning_rate


class Run:
    """Steps of ten seconds, with the score that each would get."""

    def __init__(self, train, scores=None, step=0, history=None, may_keep_the_start=False, **settings):
        settings = {"every": None, "patience": None} | settings
        validation = scores and ValidationJob(sets={}, **settings)
        self.now, self.saved = 0.0, {}
        stopping = self.stopping = Stopping(
            train, validation, step, history or History(), may_keep_the_start, lambda: self.now
        )
        if stopping.validates:
            stopping.note_score(scores(step), "")
        while not stopping.is_over:
            self.now += 10
            stopping.advance()
            if stopping.validates:
                stopping.note_score(scores(stopping.step), "")
            if stopping.saves:
                self.saved[stopping.step] = stopping.history
        self.scored = list(stopping.history.scores)


def test_without_validation_the_last_step_is_kept():
    run = Run(Train(steps=7, save_every=3))
    assert (run.stopping.kept_step, list(run.saved), run.stopping.ending) == (7, [3, 6, 7], "")


def test_the_best_step_is_saved_and_kept_and_the_last_is_scored():
    run = Run(Train(steps=23), lambda step: -abs(step - 11), every=5)
    assert run.scored == [5, 10, 15, 20, 23]
    assert (run.stopping.kept_step, list(run.saved)) == (10, [5, 10, 23])


@pytest.mark.parametrize("train", [Train(steps=30), Train(max_minutes=5), Train(steps=900, max_minutes=5)])
def test_a_run_is_scored_five_times_whatever_ends_it(train):
    assert Run(train, float).scored == [6, 12, 18, 24, 30]


def test_patience_counts_scores_that_are_no_better():
    run = Run(Train(steps=100), lambda step: min(step, 6), every=2, patience=3)
    assert (run.stopping.step, run.stopping.kept_step) == (12, 6)
    assert "since step 6" in run.stopping.ending


def test_a_later_phase_that_only_gets_worse_keeps_its_start():
    assert Run(Train(steps=10), lambda step: -step, may_keep_the_start=True).stopping.kept_step == 0
    assert Run(Train(steps=10), lambda step: -step).stopping.kept_step == 2


def test_a_run_that_is_resumed_at_its_last_step_still_scores_it():
    assert Run(Train(steps=17), float, 17, History(scores={10: 10})).stopping.kept_step == 17


def test_a_score_that_is_no_number_is_never_the_best():
    assert Run(Train(steps=5), lambda step: float("nan") if step == 1 else -step).stopping.kept_step == 2


@pytest.mark.parametrize("settings", [{"every": 2, "patience": 3}, {}])
def test_a_resumed_run_ends_as_one_that_was_never_stopped(settings):
    train, scores = Train(max_minutes=4, save_every=1), lambda step: min(step, 6)
    whole = Run(train, scores, **settings)
    for step, history in whole.saved.items():
        stored = History.model_validate_json(history.model_dump_json())
        resumed = Run(train, scores, step, stored, **settings).stopping
        assert (resumed.step, resumed.history) == (whole.stopping.step, whole.stopping.history)


def test_the_decay_follows_steps_or_time_whichever_is_further():
    settings = Optimizer(learning_rate=1, decay="linear")
    assert [learning_rate(25, 1, 100, settings, share) for share in (0, 0.1, 0.5)] == [0.75, 0.75, 0.5]
