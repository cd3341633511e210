"""A server's processes, without an engine in them."""

import subprocess
import sys

import psutil
import pytest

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
