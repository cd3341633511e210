import pytest

from reprise.artifacts.store.workspace import Workspace
from reprise.flows.servers.local import MLFLOW, Services
from tests.watching import free_ports


@pytest.fixture(scope="module")
def mlflow_uri(tmp_path_factory):
    (port,) = free_ports(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(MLFLOW.port_variable, str(port))
        patch.setenv(MLFLOW.variable, "")  # registering a model sets it, and it must not outlast the server
        patch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        services = Services(Workspace(tmp_path_factory.mktemp("workspace")))
        services.workspace.services.mkdir()
        patch.setenv("MLFLOW_TRACKING_USERNAME", "anyone")
        patch.setenv("MLFLOW_TRACKING_PASSWORD", services.password(MLFLOW))
        services.lease.pin()  # as after `reprise up` and a restart of the machine
        with services.running([MLFLOW]):
            yield f"http://127.0.0.1:{port}"
        assert not services.is_running()
