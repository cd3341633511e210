"""A server's processes, without an engine in them."""

import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from reprise.engines.inference.base import GeneratorSettings
from reprise.engines.inference.process import ServerProcess
from tests.watching import descendants, eventually

pytestmark = pytest.mark.integration

SERVER = """
import subprocess
from reprise.engines.inference.process import serve_for_owner
def serve():
    rank = subprocess.Popen(["sleep", "60"])
    print(rank.pid, flush=True)
    rank.wait()
serve_for_owner(serve)
"""


class PrintingItsPath(ServerProcess):
    title, variables = "Engine", None

    def _command(self, host, port):
        return ["timeit", "--number=1", "--repeat=1", "import shutil; print(shutil.which('pytest'))"], {}


def test_a_server_finds_the_programs_of_its_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    server = PrintingItsPath(GeneratorSettings(tmp_path, "cpu", "float32", 8, 8, 1, 9, tmp_path / "log"), "127.0.0.1")
    eventually(lambda: "loop" in (tmp_path / "log").read_text())
    server.stop()
    assert (tmp_path / "log").read_text().startswith(str(Path(sys.executable).with_name("pytest")))


@pytest.mark.parametrize("is_killed_first", [False, True], ids=["by itself", "as Ray ends it"])
def test_no_rank_outlives_the_owner(is_killed_first):
    before, pipes = set(descendants()), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", SERVER], start_new_session=True, **pipes) as server:
        assert psutil.Process(int(server.stdout.readline())) in descendants()
        if is_killed_first:
            server.kill()
            server.wait()
        server.stdin.close()
        eventually(lambda: set(descendants()) <= before, seconds=10)
