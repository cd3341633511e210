import os
from contextlib import contextmanager
from unittest.mock import patch

from reprise.engines.inference.backends import GENERATORS
from tests.vllm_builds import server_variables


@contextmanager
def serving(settings):
    """Starts a server, and gives what waits for it."""
    backend = GENERATORS[settings.backend]
    with patch.dict(os.environ, server_variables(settings.backend)):
        server = backend.server(settings, "127.0.0.1")
    try:
        yield lambda: backend.client(server.wait_until_ready(), settings)
    finally:
        server.stop()
