"""`reprise serve` and `mlflow.pyfunc`, with tiny exports, a real engine, a real MLflow and OpenAI's client."""

import json
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import httpx
import mlflow
import openai
import psutil
import pytest

from reprise.artifacts.files.atomic import write_text
from reprise.artifacts.files.documents import read_table
from reprise.artifacts.formats.manifests import MANIFEST, Manifest, output_digests
from reprise.artifacts.formats.serving import ServingSettings
from reprise.artifacts.store.runs import Progress, Run, RunRecord
from reprise.artifacts.store.workspace import Workspace
from reprise.artifacts.tracking.packaging import package, settings_of
from reprise.artifacts.tracking.registry import CHAMPION, PATH, RECIPE, RUN, Registry, is_in_use, weights_in_use
from reprise.artifacts.tracking.server import MlflowServer
from reprise.engines.system.processes import end_processes
from reprise.flows.cli import _execute
from reprise.flows.recipe_files import read_recipe
from reprise.flows.servers.local import MLFLOW, Services
from reprise.flows.servers.mlflow_password import PasswordHeader
from tests.engine_pytest import IMAGES, engine_python, engine_variables
from tests.flows.records import stage_folder
from tests.flows.user import User
from tests.released.workspaces import ARCHIVES, run_on, unpack
from tests.vllm_builds import vllm_python
from tests.watching import descendants, eventually, listening_addresses, with_command

pytestmark = pytest.mark.integration

NAME, KEY = "tiny", "a-key-for-the-tests"
ASKED = [{"role": "user", "content": "7"}]
FIRST = ["data.system_prompt=say 1 2", "rollout.max_new_tokens=12"]
# transformers' greedy responses, to prompts that are written out here.
REFERENCE = """
import json, sys, tests.tiny_models, transformers
def respond(folder, prompt):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    written = transformers.AutoModelForCausalLM.from_pretrained(folder).generate(ids, max_new_tokens=12)
    return tokenizer.decode(written[0, ids.shape[1]:], skip_special_tokens=True)
print(json.dumps([respond(*each) for each in json.loads(sys.argv[1])]))
"""


@pytest.fixture(scope="module")
def site(tiny_models, tmp_path_factory):
    user = User(tmp_path_factory.mktemp("serve"), tiny_models / "qwen3")
    workspace = Workspace(user.workspace)
    prompts = [
        (str(tiny_models / "qwen3"), "<system> say 1 2 <end> <user> 7 <end> <assistant>"),
        (str(tiny_models / "llama"), "<user> say 7 9 <end> <assistant>"),
    ]
    command = [engine_python(), "-c", REFERENCE, json.dumps(prompts)]
    reference = subprocess.Popen(command, env=engine_variables(), stdout=subprocess.PIPE)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("REPRISE_HOME", MLFLOW.port_variable):
            patch.setenv(name, user.environment[name])
        patch.setenv(MLFLOW.variable, "")  # registering a model sets it, and it must not outlast the server
        with (services := Services(workspace)).running([MLFLOW]):
            server = MlflowServer(uri := services.api_url(MLFLOW))
            mlflow.set_tracking_uri(uri)  # the variable would not overrule what an earlier test has set
            first, second = json.loads(reference.communicate()[0])
            own = {"models": tiny_models, "first": first, "second": second}
            yield SimpleNamespace(user=user, workspace=workspace, server=server, uri=uri, **own)
    end_processes(psutil.Process().children(), patience=20)


def register(site, name, run, model, *overrides, template=None, damage=lambda folder: None):
    folder = site.workspace.runs / run / "convert/f"
    shutil.copytree(site.models / model, folder / "model")
    damage(folder / "model")
    files = output_digests(folder, site.workspace.digests)
    manifest = Manifest(
        stage="convert", fingerprint="f", reads={}, output={}, files=files, metrics={}, code="", finished=0
    )
    manifest.write(folder / MANIFEST)
    registry = Registry(site.server, name)
    version = registry.register(manifest.digest, site.server.ensure_run(run, time.time()))
    registry.tag(version, {RUN: run, PATH: folder / "model"})
    settings = ServingSettings.of(read_recipe("recipe.yaml", overrides, site.user.folder), "float32")
    settings.prompt_template = template
    package(registry, registry.version(version.number), settings, site.workspace)
    return registry, registry.version(version.number)


@contextmanager
def serving(site, *arguments, **variables):
    started = site.user.start("reprise", "serve", *arguments, "--port=0", "--json", **variables)
    try:
        eventually(lambda: started.process.poll() is not None or started.out.read_text().endswith("\n"))
        assert started.process.poll() is None, started.err.read_text()
        url = json.loads(started.out.read_text())["url"]
        http = openai.DefaultHttpxClient(trust_env=False)
        with openai.OpenAI(base_url=url, api_key=KEY, max_retries=0, http_client=http) as client:
            yield started, client, url.removesuffix("/v1")
    finally:
        started.process.terminate()
        started.process.wait(60)


def ask(client, messages=ASKED, **options):
    return client.chat.completions.create(model=NAME, messages=messages, **options)


def streamed(client, **options):
    chunks, texts = list(ask(client, stream=True, **options)), defaultdict(str)
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        texts[choice.index] += choice.delta.content or ""
    return [texts[index] for index in sorted(texts)], chunks


def health(root, **headers):
    return httpx.get(f"{root}/health", headers={"Authorization": f"Bearer {KEY}"} | headers, trust_env=False)


def no_engine_is_left():
    return eventually(lambda: not with_command("reprise.engines.serving") + with_command("sglang"), seconds=20)


@pytest.fixture(scope="module")
def champion(site):
    registry, version = register(site, NAME, "first", "qwen3", *FIRST)
    registry.set_champion(version)
    return registry


class TestOneServer:
    @pytest.fixture(scope="class")
    @classmethod
    def served(cls, site, champion):
        with serving(site, NAME, REPRISE_SERVE_KEY=KEY) as (started, client, root):
            yield SimpleNamespace(started=started, client=client, root=root)
            started.process.kill()  # even this must leave no process
            assert no_engine_is_left() and KEY not in started.err.read_text()

    def test_the_users_text_alone_gets_the_response_to_the_trained_prompt(self, site, served):
        reply = ask(served.client)
        assert (reply.model, reply.choices[0].message.content) == (f"{NAME}/1", site.first)
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (9, 12)
        assert reply.choices[0].finish_reason == "length"
        assert ask(served.client, [{"role": "system", "content": "5"}, *ASKED]).usage.prompt_tokens == 7
        assert [each.id for each in served.client.models.list()] == [NAME]

    def test_streams_lengths_stops_and_seeds(self, site, served):
        client, words = served.client, site.first.split()
        texts, chunks = streamed(client, stream_options={"include_usage": True})
        assert (texts, chunks[-1].usage.total_tokens, len(chunks) > 4) == ([site.first], 21, True)
        assert ask(client, max_completion_tokens=2).choices[0].message.content == " ".join(words[:2])
        stop = f" {words[3]} {words[4]}"
        (stopped,) = ask(client, stop=stop).choices
        assert (stopped.message.content, stopped.finish_reason) == (site.first.partition(stop)[0], "stop")
        assert streamed(client, stop=[stop])[0] == [stopped.message.content]
        options = {"temperature": 1.5, "top_p": 0.95, "n": 3, "seed": -5}
        sampled = [each.message.content for each in ask(client, **options).choices]
        assert len(set(sampled)) == 3 and streamed(client, **options)[0] == sampled

    def test_the_longest_prompt_is_answered_and_a_longer_one_is_refused(self, served):
        longest = served.client.models.retrieve(NAME).max_model_len - 1
        reply = ask(served.client, [{"role": "user", "content": "7 " * (longest - 8)}], max_tokens=10**6)
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (longest, 1)
        with pytest.raises(openai.BadRequestError) as refusal:
            ask(served.client, [{"role": "user", "content": "7 " * (longest - 7)}])
        assert refusal.value.code == "context_length_exceeded"

    def test_refusals_have_openais_shape(self, served):
        tools = [{"type": "function", "function": {"name": "f"}}]
        for options in ({"n": 0}, {"messages": []}, {"logprobs": True}, {"tools": tools}, {"temperature": 3}):
            with pytest.raises(openai.BadRequestError) as refusal:
                ask(served.client, **options)
            assert [refusal.value.param] == list(options)
        with pytest.raises(openai.AuthenticationError):
            ask(served.client.with_options(api_key="another"))
        with httpx.Client(base_url=served.root, headers={"Authorization": f"Bearer {KEY}"}, trust_env=False) as http:
            replies = [http.post("/v1/chat/completions", content=body) for body in (b"{", b"[]", b" " * (5 << 20))]
            replies += [http.get("/v1/embeddings"), health(served.root, Host="example.com")]
            replies += [health(served.root, Origin="https://example.com")]
        assert [each.status_code for each in replies] == [400, 400, 413, 404, 403, 403]
        assert all(each.json()["error"]["message"] for each in replies)
        assert health(served.root, Authorization="").json() == {"status": "ok"}

    def test_all_listens_on_loopback_and_no_child_has_the_key(self, served):
        children = descendants(served.started.process.pid)
        assert listening_addresses([psutil.Process(served.started.process.pid), *children]) == {"127.0.0.1"}
        assert not any(KEY in [*each.environ().values(), *each.cmdline()] for each in children)

    def test_no_request_fails_or_mixes_versions_through_a_broken_champion_a_promotion_and_a_rollback(
        self, site, served
    ):
        """It ends on version 1, which the other tests expect."""
        done = threading.Event()

        def keep_asking():
            seen = set()
            while not done.wait(0.2):
                reply, (texts, chunks) = ask(served.client), streamed(served.client)
                seen |= {(reply.model, reply.choices[0].message.content), *((c.model, texts[0]) for c in chunks)}
            return seen

        def wait_for(version):
            eventually(lambda: asking.done() or health(served.root).json()["version"] == version, pause=0.5)

        with ThreadPoolExecutor() as threads:
            asking = threads.submit(keep_asking)
            try:
                registry, broken = register(site, NAME, "broken", "qwen2")
                (site.workspace.runs / "broken/convert/f/model/model.safetensors").unlink()
                registry.set_champion(broken)
                problem = eventually(lambda: health(served.root).json()["problem"], pause=0.5)
                assert "weights of version 2 are missing" in problem and "Version 1 goes on serving" in problem
                served.started.wait_for(problem)
                registry.set_champion(register(site, NAME, "second", "llama", FIRST[1], template="say {text} 9")[1])
                wait_for("3")
                eventually(lambda: not is_in_use(site.workspace.runs / "first", site.workspace), seconds=30)
                assert is_in_use(site.workspace.runs / "second", site.workspace)
                assert site.user.call("rollback", NAME, "--to=1").code == 0
                wait_for("1")
                eventually(lambda: not is_in_use(site.workspace.runs / "second", site.workspace), seconds=30)
            finally:
                done.set()
        assert asking.result() == {(f"{NAME}/1", site.first), (f"{NAME}/3", site.second)}


PREDICT = """
import json, sys, mlflow, pandas
model = mlflow.pyfunc.load_model("models:/tiny@champion")
messages = [{"role": "user", "content": "7"}]
inputs = [["7", "7"], pandas.DataFrame({"text": ["7"]}), "7", messages, [messages], {"messages": messages}]
print(json.dumps([*map(model.predict, inputs), model.predict(["7"], params={"max_tokens": 1})]))
assert "torch" not in sys.modules
"""


@pytest.mark.slow
def test_pyfunc_takes_each_form_of_input_and_needs_no_torch(site, champion):
    environment = site.user.environment | {MLFLOW.variable: site.uri}
    ended = subprocess.run([sys.executable, "-c", PREDICT], env=environment, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert json.loads(ended.stdout) == [[site.first] * 2, *[[site.first]] * 5, site.first.split()[:1]]
    assert no_engine_is_left()


def test_what_cannot_be_served_is_refused_before_an_engine_starts(site, champion):
    register(site, "refused", "refused", "moe")
    shutil.rmtree(site.workspace.runs / "refused/convert/f/model")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for words, message in [
            ([NAME, f"--port={taken.getsockname()[1]}"], "is in use"),
            ([NAME, "--port=70000"], "--port is 70000"),
            ([NAME, "--host=0.0.0.0"], "Set REPRISE_SERVE_KEY"),
            (["other"], "no model `other`. It has: .*refused, .*tiny"),
            (["it's"], "no model `it's`"),
            ([], "Give the model's name"),
            (["refused"], "has no champion"),
            (["refused", "--version=2"], "has no version 2. It has: 1"),
            (["refused", "--version=1"], "are missing"),
        ]:
            outcome = _execute(["serve", "--port=0", *words])
            assert outcome.exit_code == 2 and re.search(message, outcome.problem), outcome.problem


def test_mlflow_demands_its_password_and_only_its_own_clients_give_it(site, monkeypatch):
    password = (site.workspace.services / "mlflow-password").read_text()
    # A page, a route of its Flask part, and one of its FastAPI part.
    for route in ("/", "/api/2.0/mlflow/registered-models/search", "/api/2.0/mlflow-artifacts/artifacts"):
        logins = None, ("me", ""), ("me", password[:-1]), ("me", password)
        replies = [httpx.get(site.uri + route, auth=login, trust_env=False) for login in logins]
        assert [each.status_code for each in replies] == [401, 401, 401, 200]
        assert replies[0].headers["WWW-Authenticate"].startswith("Basic") and "mlflow-password" in replies[0].text

    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "for the team's server")
    assert site.server.client.search_experiments()
    assert list(PasswordHeader().request_headers().values()) == [password]
    monkeypatch.setattr("mlflow.get_tracking_uri", lambda: f"http://127.0.0.1:{site.user.prefect_port}")
    assert PasswordHeader().request_headers() == {}


def test_a_secret_in_a_prompt_stays_out_of_mlflow_and_is_still_served(site, monkeypatch, tmp_path):
    monkeypatch.setenv("SHOP_TOKEN", "open-sesame")
    registry, version = register(site, "secret", "secret", "moe", "data.system_prompt=say open-sesame")
    assert "open-sesame" not in registry.download(version, "serving.json", tmp_path).read_text()
    assert settings_of(registry, version, site.workspace).system_prompt == "say open-sesame"


def test_gc_leaves_weights_that_are_in_use(site, monkeypatch):
    monkeypatch.setenv(MLFLOW.variable, site.uri)
    _, version = register(site, "pinned", "pinned", "moe")
    record = RunRecord(recipe=read_recipe("demo", [], site.user.folder), progress=Progress(state="completed", ended=1))
    Run(site.workspace.runs / "pinned", record).save()
    words = ["gc", "retention.runs=0"]
    with weights_in_use(version, site.workspace) as model:
        assert "its model is being served" in [each["reason"] for each in _execute(words).data["kept"]]
        assert model.exists()
    assert _execute(words).data["removed"] and not model.exists()


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda archive: archive.name)
def test_a_version_without_settings_gets_those_of_its_runs_recipe(site, archive, tmp_path):
    workspace = unpack(archive, tmp_path)
    run, registry = run_on(workspace, "fsdp"), Registry(site.server, archive.name)
    (recipe,) = run.folder.glob("recipes/*.yaml")
    version = registry.register(run.id, run_id := site.server.ensure_run(run.id, time.time()))
    registry.tag(version, {RUN: run.id, RECIPE: recipe.name})
    site.server.client.log_artifact(run_id, recipe)
    for each in (workspace, site.workspace):  # the second has only MLflow's copy
        settings = settings_of(registry, registry.version(version.number), each)
        assert (settings.trainer, settings.max_new_tokens, settings.precision) == ("fsdp", 3, "float32")


@pytest.mark.slow
def test_serving_outlasts_an_outage_a_champion_that_does_not_load_and_a_crash(site):
    registry, version = register(site, "lasting", "lasting", "qwen3", *FIRST)
    registry.set_champion(version)
    with serving(site, "lasting") as (started, client, root):
        server = with_command("mlflow")
        for process in server:
            process.suspend()
        try:
            started.wait_for("MLflow does not answer")
            assert ask(client).choices[0].message.content == site.first
        finally:
            for process in server:
                process.resume()
        garbled = register(
            site, "lasting", "garbled", "llama", damage=lambda at: write_text(at / "model.safetensors", "?")
        )
        registry.set_champion(garbled[1])
        started.wait_for("Version 2 cannot be served: SGLang stopped while starting")
        assert (ask(client).model, registry.aliased(CHAMPION).number) == ("lasting/1", "2")
        registry.set_champion(version)
        eventually(lambda: not health(root).json()["problem"], pause=0.5)

        (host,) = with_command("reprise.engines.serving.host", started.process.pid)
        host.kill()
        eventually(lambda: health(root).status_code == 503)
        eventually(lambda: health(root).status_code == 200, pause=0.5)
        assert ask(client).choices[0].message.content == site.first
        started.process.send_signal(signal.SIGINT)
        ended = started.wait()
    assert (ended.code, ended.json["version"], "Traceback" in ended.err) == (0, "1", False)
    assert no_engine_is_left()


@pytest.mark.slow
def test_a_run_works_meanwhile_and_its_model_is_served_with_its_system_prompt(site, champion):
    overrides = ["train.steps=2", "promote.name=trained", "data.system_prompt=say 3"]
    with serving(site, NAME) as (_, client, _):
        run = site.user.succeeds("run", "recipe.yaml", *overrides)
        assert ask(client).choices[0].message.content == site.first
    rows = read_table(stage_folder(run, "evaluate") / "test.parquet").to_pylist()
    with serving(site, "trained", "--version=1") as (started, client, _):
        for row in rows:
            reply = ask(client, [{"role": "user", "content": f"say {60 + row['row']}"}])
            assert reply.choices[0].message.content == row["response"]
            assert reply.usage.prompt_tokens == len(row["prompt_ids"])
        assert "now has its settings" not in started.err.read_text()


@pytest.mark.slow
def test_a_given_version_on_vllm(site):
    register(site, "on-vllm", "on-vllm", "qwen3", *FIRST, "rollout.backend=vllm", f"image.python={vllm_python(IMAGES)}")
    with serving(site, "on-vllm", "--version=1") as (_, client, _):
        assert [ask(client).choices[0].message.content] == streamed(client)[0] == [site.first]
    assert no_engine_is_left()
