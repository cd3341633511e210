"""The stage graph, and what a new stage gets from its one line there. Prefect's own part is in the end-to-end tests."""

import logging
from typing import get_args

import pytest

from reprise.artifacts.data.tokens.prompts import read_prompts
from reprise.artifacts.data.tokens.tokenising import DatasetTokenizer
from reprise.artifacts.errors import InputError
from reprise.artifacts.formats.outputs import Inputs, Output
from reprise.artifacts.store.runs import RECORD, STAGES, Progress, Run, RunRecord
from reprise.artifacts.store.workspace import Workspace
from reprise.artifacts.tracking.journal import Journal
from reprise.flows import graph
from reprise.flows.graph import Kind, Node, nodes_of, run_stages
from reprise.flows.recipe_files import read_recipe
from reprise.flows.runtime.summaries import describe_run
from reprise.tasks.base.job_stage import JobStage
from reprise.tasks.base.stage import Stage
from reprise.tasks.check import Check
from tests.files import write_rows
from tests.flows.user import User
from tests.tasks.contexts import without_servers

PHASES = "phases=[{name: sft, algorithm: {name: sft}}, {name: rl}]"


class Counted(Output):
    tokens: int


class CountTokens(Stage[Counted]):
    """A whole stage, as it would stand in tasks/."""

    name = "count"
    output_type = Counted

    def reads(self):
        return {"rows": self.context.result("check", Inputs).output.train.digest}

    def produce(self):
        checked = self.context.result("check", Inputs)
        prompts = read_prompts(checked.folder / checked.output.train.file)
        return Counted(tokens=sum(len(each.token_ids) for each in prompts))

    def metrics(self, output):
        return {"tokens": output.tokens}


@pytest.fixture
def user(tmp_path, tiny_models, monkeypatch):
    monkeypatch.setattr("reprise.tasks.base.stage.task", lambda **_: lambda function: function)
    monkeypatch.setattr("reprise.tasks.base.prefect_ui.get_run_logger", lambda: logging.getLogger("flow"))
    return User(tmp_path, tiny_models / "llama")


@pytest.fixture
def after_the_check(monkeypatch):
    """Makes the graph the real check stage and the given nodes."""
    check = next(node for node in graph.GRAPH if node.stage is Check)
    return lambda *nodes: monkeypatch.setattr(graph, "GRAPH", (check, *nodes))


def attempt(user, *overrides, from_stage=None):
    folder = user.workspace / "runs/one"
    new = RunRecord(recipe=read_recipe("recipe.yaml", [], user.folder))
    run = Run.open(folder) if (folder / RECORD).exists() else Run(folder, new)
    run.revise(overrides, user.folder, from_stage)
    run.record.progress = Progress()
    run_stages(context := without_servers(Workspace(user.workspace), run))
    run.record.progress.state = "completed"
    run.save()
    return context


@pytest.mark.integration
def test_a_new_stage_runs_is_reused_and_shows_in_status_mlflow_and_from(user, after_the_check, caplog):
    after_the_check(Node(CountTokens, ["pipeline"], needs=("check",)))

    def reuse(*overrides, **options):
        stages = attempt(user, *overrides, **options).run.summary()["stages"]
        return stages["check"]["reused"], stages["count"]["reused"]

    with caplog.at_level(logging.INFO, "flow"):
        first = attempt(user)
    # 50 prompts of two words, to which the template adds three tokens.
    assert first.result("count", Counted).output.tokens == 250
    assert [line.rstrip("0123456789 s") for line in caplog.messages if line.startswith("count")] == ["count: done in"]
    assert "count     completed" in describe_run(Run.open(first.run.folder).summary())
    tracked = {each.kind: each.values for each, _ in Journal(first.run.folder).read() if "/count/" in each.run}
    assert (tracked["metrics"]["tokens"], tracked["state"]) == (250, {"state": "completed"})

    assert reuse() == (True, True)
    assert reuse(from_stage="count") == (True, False)
    assert reuse(from_stage="check") == (False, False)
    write_rows(user.folder / "train.jsonl", [{"question": "say 1", "answer": 7}])
    assert attempt(user).result("count", Counted).output.tokens == 5
    with pytest.raises(InputError, match=r"The stages are check, count\."):
        attempt(user, from_stage="counting")


@pytest.mark.integration
def test_phases_run_in_turn_and_the_pool_is_released_after_the_last_job(user, after_the_check):
    seen = []

    class Pool:
        def release(self):
            seen.append("released")

    def node(title, base=Stage, **options):
        class Noted(base):
            name = title

            @classmethod
            def check_early(cls, context):
                seen.append(f"early {title}")

            @classmethod
            def run_in(cls, context):
                context.shared.pool = Pool()
                seen.append(f"{title}.{context.phase.name}" if context.phase else title)

        return Node(Noted, ["pipeline"], **options)

    after_the_check(node("a", JobStage, each_phase=True), node("b", JobStage, each_phase=True), node("c"))
    attempt(user, PHASES)
    assert seen == ["early a", "early b", "early c", "a.sft", "b.sft", "a.rl", "b.rl", "released", "c"]


@pytest.mark.integration
def test_an_end_token_that_sft_teaches_stops_every_later_stage(user, after_the_check, monkeypatch):
    after_the_check()
    monkeypatch.setattr(DatasetTokenizer, "end_of_reply", 9)
    context = attempt(user, PHASES)
    assert context.shared.checked["rl"].output.model.stop_ids == (1, 9)
    assert context.result("check", Inputs).output.model.stop_ids == (1, 9)  # which evaluation and serving read


@pytest.mark.integration
def test_a_parity_run_can_be_retried_from_a_stage_that_only_the_retry_has(user, monkeypatch):
    monkeypatch.setattr(graph, "GRAPH", (Node(Check, ["pipeline", "parity"]), Node(CountTokens, ["pipeline"])))
    run = Run(user.workspace / "runs/one", RunRecord(recipe=read_recipe("recipe.yaml", [], user.folder)))
    run_stages(without_servers(Workspace(user.workspace), run), "parity")
    assert list(run.record.progress.stages) == ["check"]
    run.revise([], user.folder, "count")
    assert run.record.forced == {"count": 1}


@pytest.mark.parametrize("kind", get_args(Kind))
def test_each_kind_has_a_stage_once_and_after_those_that_it_needs(kind):
    names = [node.stage.name for node in nodes_of(kind)]
    assert len(set(names)) == len(names) > 0
    for place, node in enumerate(nodes_of(kind)):
        assert set(node.needs) <= {each.stage.name for each in graph.GRAPH}
        assert set(node.needs).isdisjoint(names[place:])


def test_the_stages_that_every_summary_lists_are_the_pipelines():
    assert tuple(node.stage.name for node in nodes_of("pipeline") if node.stage.name in STAGES) == STAGES
