"""Weeks of runs against a real registry, with responses that are written here."""

import time
from dataclasses import replace

import pyarrow as pa
import pytest

from reprise.artifacts.files.documents import write_table
from reprise.artifacts.formats.outputs import Exported, Scores
from reprise.artifacts.recipe.schema import Recipe
from reprise.artifacts.store.runs import Run, RunRecord, StartingPoint
from reprise.artifacts.store.workspace import Workspace
from reprise.artifacts.tracking.registry import CHAMPION, SOURCES, Registry
from reprise.artifacts.tracking.server import MlflowServer
from reprise.engines.evaluation.measures import score_set
from reprise.tasks.base.context import Result
from reprise.tasks.base.model_version import source_digests
from reprise.tasks.promote import Promote
from tests.mlflow_server import mlflow_uri as mlflow_uri
from tests.tasks.contexts import without_servers

pytestmark = pytest.mark.integration
ROWS = 200


class Team:
    """A model is how many rows it has right of the target set and of the guard set."""

    def __init__(self, uri, folder, base, start_from):
        self.server, self.folder, self.base, self.start_from = MlflowServer(uri), folder, base, start_from
        self.registry, self.models, self.stages = Registry(self.server, folder.name), {}, []
        self._source = self.server.ensure_run("weeks", time.time())

    @property
    def champion(self):
        return self.registry.aliased(CHAMPION)

    def train(self, model, task="target"):
        """Gives the run's promote stage."""
        champion = self.champion if self.start_from == "champion" else None
        sets = [{"path": f"{task}.jsonl", "name": "target"}, {"path": "guard.jsonl", "max_drop": 0.02}]
        recipe = {
            "model": {"path": "base", "start_from": self.start_from},
            "data": {"train": {"path": f"{task}-train.jsonl"}},
        }
        record = RunRecord(
            recipe=Recipe.model_validate({**recipe, "eval": {"sets": sets}}),
            champion=StartingPoint(version=champion and champion.number),
        )
        run = Run(self.folder / f"run-{len(self.stages)}", record)
        start, scores = self.models[champion.number] if champion else self.base, []
        for name, *rights in zip(("target", "guard"), model, start, strict=True):
            files = [run.folder / f"{name}{suffix}.parquet" for suffix in ("", ".baseline")]
            for file, right in zip(files, rights, strict=True):
                same = {"reward": 1.0, "final_answer": None, "cut_off": False}
                rows = [{"group": row, "right": row < right, **same} for row in range(ROWS)]
                write_table(pa.Table.from_pylist(rows), file)
            scores.append(score_set(name, name, *files))
        context = replace(without_servers(Workspace(self.folder), run), mlflow=self.server)
        version = self.registry.register(run.id, self._source)
        self.registry.note_samples(version, {each.name: run.folder / each.answers for each in scores})
        self.registry.tag(version, {SOURCES: " ".join(source_digests(record.recipe))})
        self.models[version.number] = model
        context.results["convert"] = Result(Exported.model_construct(), run.folder, run.id)
        context.results["evaluate"] = Result(Scores(sets=scores), run.folder, "")
        self.stages.append(Promote(context))
        return len(self.stages)

    def judge(self, number):
        return self.stages[number - 1].judge(self.registry, self.registry.version(str(number)))

    def week(self, *model):
        return self.judge(self.train(model))

    def roll_back(self, to):
        self.registry.roll_back(self.champion, self.registry.version(str(to)))


@pytest.fixture
def team(mlflow_uri, tmp_path):
    return lambda base, start_from="champion": Team(mlflow_uri, tmp_path, base, start_from)


def test_a_guard_set_cannot_slide_from_the_base_model(team):
    team = team(base=(20, 160))
    verdicts = [team.week(20 + 15 * week, 160 - 2 * week) for week in (1, 2, 3)]
    assert [each.promoted for each in verdicts] == [True, True, False]
    (reason,) = [each for each in verdicts[-1].reasons if "more than" in each]
    assert "the change from the base model is -3.0%" in reason


@pytest.mark.parametrize("start_from", ["base", "champion"])
def test_nor_from_what_the_first_champion_had_learnt(team, start_from):
    team = team((20, 20), start_from)
    verdicts = [team.week(40 + 15 * week, 160 - 3 * week) for week in (0, 1, 2)]
    assert [each.promoted for each in verdicts] == [True, True, False]
    (reason,) = [each for each in verdicts[-1].reasons if "more than" in each]
    assert "the change from the reference (version 1) is -3.0%" in reason


def test_no_retry_and_no_run_that_is_going_on_undoes_a_rollback(team):
    team = team(base=(20, 160))
    assert [team.week(right, 160).promoted for right in (40, 60, 80, 81)] == [True, True, True, False]
    going_on = team.train((120, 160))
    team.roll_back(to=1)
    assert [team.judge(number).promoted for number in (2, 3, 4)] == [False] * 3
    team.registry.tag(team.registry.version("5"), {"reprise.rolled_back": "false"})  # it had no version yet
    assert "trained from version 3, which has been rolled back" in team.judge(going_on).reasons[-1]
    assert team.champion.number == "1"
    assert team.week(60, 160).promoted


def test_under_the_default_name_another_tasks_model_does_not_take_the_champions_place(team):
    team = team(base=(20, 160), start_from="base")
    assert team.week(40, 160).promoted
    verdict = team.judge(team.train((90, 160), task="other"))
    assert (verdict.promoted, "its own `promote.name`" in verdict.reasons[-1]) == (False, True)


def test_a_champion_that_was_replaced_is_not_promoted_again_by_a_retry(team):
    team = team(base=(20, 160), start_from="base")
    assert [team.week(right, 160).promoted for right in (40, 60)] == [True, True]
    team.registry.set_champion(team.registry.version("1"))  # as in MLflow's UI
    assert (team.judge(2).promoted, team.champion.number) == (False, "1")
