import os
import socket
import subprocess
import sys

import pytest

from reprise.engines.system.leases import Lease, end_supervisors
from reprise.engines.system.processes import ProcessId, last_error, reserved_ports
from tests.watching import descendants, eventually, with_command

# It leaves a grandchild that has a session of its own, no parent, and no ear for SIGTERM.
STUBBORN = ["sh", "-c", "(setsid sh -c 'trap \"\" TERM; exec sleep 601' &); exec sleep 602"]


@pytest.fixture
def lease(tmp_path):
    before = set(descendants())
    yield Lease(tmp_path / "lease")
    assert set(descendants()) <= before


def start(lease):
    supervisor = lease.start(STUBBORN, lease.path.with_name("log"), os.environ, grace=0.5)
    eventually(lambda: [each for each in with_command("sleep 601") if each.name() == "sleep"])
    return supervisor


@pytest.mark.integration
def test_ending_a_supervisor_ends_the_orphans_too(lease):
    with lease.held():
        end_supervisors([start(lease)])


@pytest.mark.integration
def test_a_lease_lapses_when_its_holder_is_killed(lease):
    script = f"""
import pathlib, time
from reprise.engines.system.leases import Lease
with Lease(pathlib.Path({str(lease.path)!r})).held():
    time.sleep(600)
"""
    with subprocess.Popen([sys.executable, "-c", script]) as holder:
        eventually(lease.is_wanted)
        supervisor = start(lease)
        holder.kill()
    eventually(lambda: not with_command("sleep 602", supervisor.pid), seconds=60)
    # It still waits for the stubborn one, and must not pass for a supervisor to rely on.
    assert not lease.is_kept_by(supervisor)


@pytest.mark.integration
@pytest.mark.parametrize(("after_exit", "keeps_the_orphan"), [("restart", True), ("restart all", False)])
def test_a_killed_command_is_started_again(lease, after_exit, keeps_the_orphan):
    def sleepers(seconds):
        return [each for each in with_command(f"sleep {seconds}") if each.name() == "sleep"]

    with lease.held():
        command = ["sh", "-c", "sleep 603 & exec sleep 604"]
        supervisor = lease.start(command, lease.path.with_name("log"), os.environ, 0.5, after_exit)
        (orphan,), (first,) = eventually(lambda: sleepers(603)), eventually(lambda: sleepers(604))
        first.kill()
        eventually(lambda: set(sleepers(604)) - {first}, seconds=30)
        assert (orphan in sleepers(603)) == keeps_the_orphan
        end_supervisors([supervisor])


def test_a_pid_that_was_used_again_is_not_ours():
    own = ProcessId.of(os.getpid())
    assert own.find().pid == os.getpid()
    assert ProcessId(pid=own.pid, started=own.started - 1).find() is None


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("Traceback:\n  raise OSError(1)\nValueError: early\n\x1b[31ma.B.Error: late\x1b[0m\nbye\n", "a.B.Error: late"),
        ("RuntimeError: long ago\n" + "fine\n" * 500 + "Killed\n", "Killed"),
        ("error: Failed to download\n  cause: no route\n\nhint: x\n", "error: Failed to download cause: no route"),
        ("", "it wrote nothing"),
    ],
    ids=["last", "recent", "with-cause", "empty"],
)
def test_the_last_error_of_a_log(tmp_path, text, error):
    (tmp_path / "log").write_text(text)
    assert last_error(tmp_path / "log") == error


def test_a_reserved_port_goes_only_to_the_server_that_asks_for_it():
    with reserved_ports(100) as reserved:
        for _ in range(2000):
            with socket.create_server(("127.0.0.1", 0)) as other:
                assert other.getsockname()[1] not in reserved
        with socket.create_server(("127.0.0.1", reserved[0])) as server:
            socket.create_connection(server.getsockname()).close()
