"""When two evaluations count as the same, and so which stored responses may be used again."""

from pathlib import Path

import pytest

from reprise.artifacts.formats.outputs import Environment
from reprise.tasks.base.context import Result
from reprise.tasks.base.eval_plan import EvalInputs, EvalPlan
from reprise.tasks.base.user_functions import UserFunctions
from tests.files import write_rows
from tests.tasks.test_stages import check, new_project

pytestmark = pytest.mark.integration  # the tiny models come from the engine environment


@pytest.fixture
def folder(tmp_path, tiny_models):
    return new_project(tmp_path, tiny_models)


def plan(folder, *overrides, attempt="first", guards_only=False):
    stage = check(folder, *overrides)
    stage.context.run.record.progress.attempt = attempt
    inputs = EvalInputs(Result(stage.produce(), stage.folder, ""), (), "float32")
    environment = Environment(digest="image", python=Path("python"), built=False)
    functions = UserFunctions(stage.recipe, sections=("reward", "rollout"))
    return EvalPlan(stage.context, environment, inputs.of_guards(stage.recipe) if guards_only else inputs, functions)


@pytest.mark.parametrize(("numbers", "temperature"), [([60, 61] * 3, 1), ([60, 61, 61], 0)])
def test_a_set_that_repeats_every_problem_is_sampled(folder, numbers, temperature):
    write_rows(folder / "test.jsonl", [{"question": f"say {n}", "answer": 7} for n in numbers])
    assert plan(folder).sets["test"]["temperature"] == temperature
    assert plan(folder, "eval.sets.0.temperature=0.6").sets["test"]["temperature"] == 0.6


def test_a_reference_is_scored_on_the_guard_sets_alone_and_as_the_model_did(folder):
    guard = "eval.sets.1={path: test.jsonl, name: guard, limit: 9, max_drop: 0.1}"
    assert plan(folder, guard, guards_only=True).fingerprints == {"guard": plan(folder, guard).fingerprints["guard"]}


@pytest.mark.parametrize(("version", "distinct"), [("", 2), (", version: a", 1)])
def test_a_services_grades_outlast_an_attempt_only_if_it_has_a_version(folder, version, distinct):
    reward = f"reward={{name: http, url: 'http://127.0.0.1:9/grade'{version}}}"
    attempts = [plan(folder, reward, attempt=attempt) for attempt in ("first", "second")]
    assert len({each.fingerprints["test"] for each in attempts}) == distinct
    assert len({each.cached_baseline("test") for each in attempts}) == distinct


@pytest.mark.parametrize(("version", "distinct"), [("", 2), (", version: a", 1)])
def test_so_do_the_responses_of_an_agent_whose_prompts_may_be_in_any_file(folder, version, distinct):
    (folder / "agent.py").write_text("def solve(): return open('prompt.txt').read()")
    agent = f"rollout.agent={{function: '{folder}/agent.py:solve', max_prompt_tokens: 64{version}}}"
    assert len({plan(folder, agent, attempt=each).cached_baseline("test") for each in ("first", "second")}) == distinct


@pytest.mark.parametrize(
    "change", [["rollout.backend=vllm"], ["pool.accelerator=npu", "pool.device=910b", "model.precision=bfloat16"]]
)
def test_the_check_is_made_again_for_other_engines(folder, change, monkeypatch):
    monkeypatch.setattr("reprise.tasks.check.preflight", lambda *_, **__: None)  # this machine has no NPU
    assert check(folder, *change).fingerprint != check(folder).fingerprint
