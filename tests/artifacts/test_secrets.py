"""Which values are hidden, and that a process hides them in what it and its children write."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from reprise.artifacts.errors import InputError
from reprise.artifacts.formats.events import EventLog
from reprise.artifacts.recipe.load import override_recipe
from reprise.artifacts.redaction import DECLARED_NAMES, declare_secret, without_secrets
from reprise.artifacts.store.runs import Run, RunRecord
from reprise.engines.pools.launch import JobVariables, runtime_env
from reprise.flows.recipe_files import read_recipe
from tests.watching import eventually

VALUE = "s3same-0pens"
SECRET_NAMES = """
HF_TOKEN JUDGE_TOKEN_PROD OPENAI_KEY_2 OPENAI_KEY2 OPENAI_API_KEY KEY_OF_THE_JUDGE GITHUBTOKEN judge_token_eu DB_PASS
DB_PASS_PROD MYSQL_PWD GH_PAT_CI AUTH_HEADER JUDGE_KEYS AWS_ACCESS_KEY_ID SLACK_WEBHOOK_URL SSH_PASSPHRASE
JUDGE_TOKENS OPENAIKEY
"""
SETTINGS = """
TOKENIZERS_PARALLELISM=false MAX_TOKENS=1024 MAX_TOKENS=1048576 TOKEN_BUDGET=131072 RAY_AUTH_MODE=disabled
HF_HUB_DISABLE_IMPLICIT_TOKEN=1 SGLANG_PER_TOKEN_GROUP_QUANT=kernel_v2 HF_TOKEN_PATH=tokens/hub EOS_TOKEN=<|im_end|>
KEYBOARD=colemak MONKEY_PATCH=attention NCCL_IB_PKEY=0x7fff PASS_AT_K=16 BYPASS_CACHE=always PYTHONPATH=vendor
MOE_TOKEN_DISPATCHER_TYPE=alltoall SSH_AUTH_SOCK=agent.1234 PWD=/no/such/folder KEY_PREFIX=reward PASS_AT_K=1,8,32
ANSWER_KEY_FIELD=answer TIKTOKEN_ENCODINGS_BASE=/no/such/encodings
"""


@pytest.fixture(autouse=True)
def _nothing_declared(monkeypatch):
    monkeypatch.setenv(DECLARED_NAMES, "")


def demo(*overrides):
    return read_recipe("demo", overrides, Path.cwd())


def test_a_secret_is_known_by_any_word_of_its_name(monkeypatch):
    for name in SECRET_NAMES.split():
        with monkeypatch.context() as patch:
            patch.setenv(name, VALUE)
            assert without_secrets(f"401 for {VALUE}.") == "401 for [hidden].", name
        with pytest.raises(InputError, match=f"{name} looks like a secret"):
            demo(f"pool.environment.{name}={VALUE}")


def test_a_secret_that_is_a_short_word_is_not_hidden_within_others(monkeypatch):
    monkeypatch.setenv(declare_secret("STAGE"), "prod")
    assert without_secrets("the product of prod.") == "the product of [hidden]."


def test_settings_that_only_sound_like_secrets_are_shown_and_may_be_in_a_recipe(monkeypatch):
    for setting in SETTINGS.split():
        name, _, value = setting.partition("=")
        monkeypatch.setenv(name, value)
        assert without_secrets(setting) == setting
        assert demo(f"pool.environment.{setting}").pool.environment[name] == value


@pytest.mark.parametrize(
    "place", ["reward.name=http reward.{}", "reward.name=sum reward.parts.0.name=http reward.parts.0.{}"]
)
def test_what_a_recipe_passes_as_a_secret_is_hidden_whatever_its_name_and_jobs_are_told(monkeypatch, place):
    monkeypatch.setenv("JUDGE", "4711")
    assert without_secrets("PIN 4711") == "PIN 4711"
    demo(*place.format("url=http://judge.invalid").split(), place.format("token_variable=JUDGE").split()[-1])
    assert without_secrets("PIN 4711") == "PIN [hidden]"
    sent = runtime_env("python", Path("code"), JobVariables())
    assert sent["env_vars"][DECLARED_NAMES] == "JUDGE" and "4711" not in str(sent)


@pytest.mark.parametrize(
    ("value", "text", "shown"),
    [
        ("sesame\n", "Bearer sesame!", "Bearer [hidden]!"),
        ("a/b+c=d", "GET /a%2Fb%2Bc%3Dd", "GET /[hidden]"),
        ('pa"ss\\wörd', r'{"it": "pa\"ss\\w\u00f6rd"}', '{"it": "[hidden]"}'),
        ("BEGIN\nMIIEvQIBADANBgkq\nEND", "line 2: MIIEvQIBADANBgkq", "line 2: [hidden]"),
        ("true", "it is true", "it is true"),
    ],
)
def test_a_value_is_hidden_as_programs_spell_it(monkeypatch, value, text, shown):
    monkeypatch.setenv(declare_secret("JUDGE"), value)
    assert without_secrets(text) == shown


def test_a_stored_run_with_a_secret_in_its_recipe_opens_and_hides_it(tmp_path):
    Run(tmp_path, RunRecord(recipe=demo("pool.environment.PLAIN=stored-s3cret"))).save()
    (tmp_path / "run.json").write_text((tmp_path / "run.json").read_text().replace("PLAIN", "OPENAI_KEY_2"))
    recipe = Run.open(tmp_path).recipe
    assert without_secrets("it is stored-s3cret") == "it is [hidden]"
    with pytest.raises(InputError, match=r"pool\.environment\.OPENAI_KEY_2=null"):
        override_recipe(recipe, [], tmp_path)
    assert override_recipe(recipe, ["pool.environment.OPENAI_KEY_2=null"], tmp_path).pool.environment == {}


def test_a_job_hides_its_own_secrets_in_its_events(tmp_path, monkeypatch):
    monkeypatch.setenv(declare_secret("JUDGE"), VALUE)
    EventLog(tmp_path / "events").warning(f"refused {VALUE}")
    monkeypatch.delenv("JUDGE")
    assert [each.message for each in EventLog(tmp_path / "events").read_new()] == ["refused [hidden]"]


JOB = r"""
import os, subprocess, sys
from reprise.engines.system.log_redaction import hide_secrets_in_output
hide_secrets_in_output()
secret = os.environ["JUDGE"].encode()
os.write(1, b"\xff in two pieces " + secret[:4])
os.write(2, secret[4:] + b"\n")
subprocess.run("echo child $JUDGE >&2", shell=True)
"""


@pytest.mark.parametrize(
    ("ending", "last"),
    [("raise KeyError(secret)", b"KeyError: b'[hidden]'\n"), ("os.write(1, secret); os.killpg(0, 9)", b"\n[hidden]")],
    ids=["an error", "a kill"],
)
def test_a_process_hides_them_in_all_that_it_and_its_children_write(tmp_path, ending, last):
    variables, log = os.environ | {"JUDGE": VALUE, DECLARED_NAMES: "JUDGE"}, tmp_path / "log"
    with log.open("ab") as file:
        command = [sys.executable, "-c", JOB + ending]
        ended = subprocess.run(command, env=variables, stdout=file, stderr=file, start_new_session=True)
    if ended.returncode == -9:
        eventually(lambda: log.read_bytes().endswith(last), seconds=30)
    written = log.read_bytes()
    assert written.startswith(b"\xff in two pieces [hidden]\nchild [hidden]\n") and written.endswith(last)
