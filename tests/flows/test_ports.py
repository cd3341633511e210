"""The local servers, where somebody else wants the same port."""

from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlsplit

import pytest

from reprise.artifacts.errors import InputError
from reprise.artifacts.store.workspace import Workspace
from reprise.flows.servers import local as module
from reprise.flows.servers.local import MLFLOW, PREFECT, Services
from tests.engines.images.fixtures import serving


class AnotherWorkspaces(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if urlsplit(self.path).path.endswith("/health") else 401)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.mark.parametrize("server", [PREFECT, MLFLOW], ids=lambda server: server.name)
@pytest.mark.parametrize("is_late", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["before", "meanwhile"])
def test_a_port_that_is_taken_is_named_with_the_fix(tmp_path, monkeypatch, server, is_late):
    with serving(AnotherWorkspaces) as address, ExitStack() as stack:
        port = address.partition(":")[2]
        monkeypatch.setenv(server.port_variable, port)
        monkeypatch.setenv(MLFLOW.variable, "")
        if is_late:  # it seems free at the first look
            looks = iter([lambda *_: None, module._port_problem])
            monkeypatch.setattr(module, "_port_problem", lambda *given: next(looks)(*given))
        services = Services(Workspace(tmp_path))
        with pytest.raises(InputError, match=f"Port {port}, .*is in use. Set {server.port_variable} to a free port"):
            stack.enter_context(services.running([server]))
        assert not services.is_running()
