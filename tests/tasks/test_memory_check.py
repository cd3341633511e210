"""The check stage holds the plan against the memory."""

import logging
import shutil

import pytest

from reprise.artifacts.errors import InputError
from reprise.engines.planning.job import Job
from reprise.engines.planning.plan import Plan
from reprise.tasks import check as check_module
from reprise.tasks.base import prefect_ui
from tests.flows.user import User
from tests.tasks.test_stages import check, train

pytestmark = pytest.mark.integration  # the tiny models come from the engine environment
# Prompts of this length would take gigabytes. The data's have a few tokens.
LONG_PROMPTS = "data.max_prompt_tokens=2000000"


@pytest.fixture
def folder(tmp_path, tiny_models, monkeypatch):
    monkeypatch.setattr(prefect_ui, "get_run_logger", lambda: logging.getLogger("flow"))
    return User(tmp_path, shutil.copytree(tiny_models / "llama", tmp_path / "model")).folder


def warnings_of(stage, output=None):
    stage.report(output or stage.produce())
    return [each for each in stage.context.run.record.progress.warnings if "memory" in each]


def test_refuses_before_it_reads_the_data_unless_told_to_warn(folder, monkeypatch):
    assert "does not fit" in warnings_of(check(folder, "pool.memory_gib=1", "pool.memory_check=warn"))[0]
    monkeypatch.delattr(check_module, "RecipeData")
    with pytest.raises(InputError, match=r"(?s)does not fit.*pool\.memory_check=warn"):
        check(folder, "pool.memory_gib=1").reads()


def test_no_estimate_can_stop_a_run_that_skips_it(folder, monkeypatch):
    monkeypatch.delattr(check_module, "Job")
    assert not warnings_of(check(folder, "pool.memory_gib=1", "pool.memory_check=skip"))


def test_overruling_the_estimate_loses_no_result(folder):
    for stage in (check, train):
        assert stage(folder, "pool.memory_gib=9", "pool.memory_check=warn").folder == stage(folder).folder


def test_takes_the_prompts_real_lengths(folder):
    stage = check(folder, LONG_PROMPTS, "pool.memory_gib=8")
    assert not Plan(Job.of(stage.recipe)).fits and not warnings_of(stage)


def test_a_reused_result_is_held_against_the_new_layout(folder):
    first = check(folder, "pool.memory_gib=4")
    output, larger = first.produce(), check(folder, "pool.memory_gib=4", "train.parallel.data=8")
    assert "near the limit" in warnings_of(first, output)[0]
    with pytest.raises(InputError, match="does not fit"):
        larger.report(output)
