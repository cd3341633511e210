"""What a team's MLflow must offer, tried on real servers, and weights that are kept there."""

import base64
import os
import shutil
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler

import pytest

from reprise.artifacts.errors import InputError, TransientError
from reprise.artifacts.files.documents import DamagedError
from reprise.artifacts.formats.manifests import MANIFEST, Manifest, output_digests
from reprise.artifacts.store.workspace import Workspace
from reprise.artifacts.tracking.registry import PATH, URI, Registry, model_names, weights_of
from reprise.artifacts.tracking.requirements import require_usable
from reprise.artifacts.tracking.run_artifacts import RunArtifacts
from reprise.artifacts.tracking.server import MlflowServer
from reprise.flows.servers.local import QUIET
from tests.engines.images.fixtures import serving
from tests.flows.team_servers import answers, server
from tests.mlflow_server import mlflow_uri as mlflow_uri
from tests.watching import free_ports


def test_a_server_that_works_passes_and_shows_no_model_for_it(mlflow_uri):
    assert require_usable(MlflowServer(mlflow_uri), "tutor") == require_usable(MlflowServer(mlflow_uri), "tutor") == []
    assert "tutor" not in model_names(MlflowServer(mlflow_uri))


def test_a_wrong_password_is_refused_with_the_variables(mlflow_uri, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", "hunter2")
    with pytest.raises(InputError, match=r"401.*Set MLFLOW_TRACKING_TOKEN, or MLFLOW_TRACKING_USERNAME"):
        require_usable(MlflowServer(mlflow_uri), "tutor")


@pytest.mark.parametrize(
    ("status", "kind", "body"), [(401, "application/json", '{"message": "no"}'), (200, "text/html", "<form>")]
)
def test_a_gateways_refusal_is_not_taken_for_an_outage(status, kind, body):
    class Gateway(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.end_headers()
            self.wfile.write(body.encode())

    with serving(Gateway) as address, pytest.raises(InputError, match="Set MLFLOW_TRACKING_TOKEN"):
        require_usable(MlflowServer(f"http://{address}"), "tutor")


@pytest.fixture
def gated_uri(mlflow_uri, company, monkeypatch):
    """The same server, behind a gateway that wants a token."""
    login = base64.b64encode(f"anyone:{os.environ['MLFLOW_TRACKING_PASSWORD']}".encode()).decode()
    for name in ("TRACKING_USERNAME", "TRACKING_PASSWORD", "HTTP_REQUEST_MAX_RETRIES"):
        monkeypatch.delenv(f"MLFLOW_{name}")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER", "0")
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "of-the-team")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "gated")  # the client remembers the address of a run's artifacts
    return company.publish("mlflow", mlflow_uri, token="of-the-team", login=f"Basic {login}")


def test_a_token_works_though_a_fifth_of_the_requests_fail_and_an_outage_is_no_refusal(gated_uri, company, monkeypatch):
    company.failing = 0.2
    assert [require_usable(MlflowServer(gated_uri), f"gated-{number}") for number in range(3)] == [[]] * 3
    assert company.count("mlflow", "failed") > 3
    company.failing = 0
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "another")
    with pytest.raises(InputError, match="Set MLFLOW_TRACKING_TOKEN"):
        require_usable(MlflowServer(gated_uri), "tutor")
    company.cut_off("mlflow", 60)
    with pytest.raises(TransientError):
        require_usable(MlflowServer(gated_uri), "tutor")


@pytest.mark.parametrize("is_own", [False, True])
def test_a_deleted_experiment_is_refused_with_the_way_back(mlflow_uri, monkeypatch, is_own):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", f"deleted {is_own}")
    (first := MlflowServer(mlflow_uri)).client.delete_experiment(first.experiment)
    (second := MlflowServer(mlflow_uri)).is_own = is_own
    with pytest.raises(InputError, match=f"has been deleted.*experiments restore -x {first.experiment}`"):
        require_usable(second, "tutor")


def test_a_name_that_the_registry_does_not_take_is_refused(mlflow_uri):
    with pytest.raises(InputError, match=r"take the model `team/tutor` \(`promote.name`\)"):
        require_usable(MlflowServer(mlflow_uri), "team/tutor")


def test_artifacts_that_stay_on_this_machine_get_a_warning(mlflow_uri, monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "on a disk")
    MlflowServer(mlflow_uri).client.create_experiment("on a disk", artifact_location=str(tmp_path))
    (warning,) = require_usable(MlflowServer(mlflow_uri), "tutor")
    assert "--artifacts-destination" in warning


@pytest.mark.parametrize("uri", ["databricks", "databricks://team", "https://absent.cloud.databricks.com"])
def test_databricks_is_refused_before_any_request(uri):
    (unreachable := MlflowServer(uri)).client = None
    with pytest.raises(InputError, match="names Databricks"):
        require_usable(unreachable, "main.team.tutor")


@pytest.mark.slow
def test_a_server_of_mlflow_2_is_refused(tmp_path):
    uv, python, (port,) = [sys.executable, "-m", "uv"], tmp_path / "old/bin/python", free_ports(1)
    index = ["--default-index", url] if (url := os.environ.get("PIP_INDEX_URL")) else []
    subprocess.run([*uv, "venv", "--python", sys.executable, tmp_path / "old"], check=True)
    subprocess.run([*uv, "pip", "install", "--python", python, *index, "mlflow==2.22.1", "setuptools<80"], check=True)
    command = [python, "-m", "mlflow", "server", "--workers=1", "--host=127.0.0.1", f"--port={port}"]
    uri, variables = f"http://127.0.0.1:{port}", os.environ | QUIET | {"PATH": str(python.parent)}
    old = server(command, tmp_path / "log", lambda: answers(f"{uri}/health"), variables)
    with old, pytest.raises(InputError, match="came with MLflow 3"):
        require_usable(MlflowServer(uri), "tutor")


def test_another_machine_gets_the_weights_from_mlflow_and_only_as_they_were(mlflow_uri, tmp_path):
    export, server = tmp_path / "first/convert", MlflowServer(mlflow_uri)
    (export / "model").mkdir(parents=True)
    (export / "model/model.safetensors").write_bytes(weights := os.urandom(1000))
    files = output_digests(export, Workspace(tmp_path).digests)
    facts = {"stage": "convert", "fingerprint": "", "reads": {}, "output": {}, "metrics": {}, "code": "", "finished": 0}
    (manifest := Manifest(files=files, **facts)).write(export / MANIFEST)
    run = server.ensure_run("with weights", time.time())
    kept, registry = RunArtifacts(server, f"runs:/{run}/export"), Registry(server, "kept")
    for name in (*files, MANIFEST):
        kept.put(export / name, name)
    version = registry.register(manifest.digest, run)
    registry.tag(version, {PATH: export / "model", URI: f"{kept.uri}/model"})
    version = registry.version(version.number)

    (altered := tmp_path / "model.safetensors").write_bytes(weights[::-1])
    shutil.rmtree(export)
    assert (weights_of(version, Workspace(tmp_path / "second")) / altered.name).read_bytes() == weights
    kept.put(altered, "model/model.safetensors")
    with pytest.raises(DamagedError, match="were altered"):
        weights_of(version, Workspace(tmp_path / "third"))
