"""What a program can reach in bubblewrap. Each test aims only at files and listeners that it has made itself."""

import json
import socket
import subprocess
import sys
import sysconfig
import threading
import time
from contextlib import suppress
from pathlib import Path
from textwrap import indent

import psutil
import pytest

from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.sections.reward import Reward
from reprise.engines.rewards.base import Submission
from reprise.engines.rewards.code.bubblewrap import DISK_BYTES, PROCESSES
from reprise.engines.rewards.composite import CompositeReward

SLEEPS = "import os, time\nif not os.fork(): os.setsid()\ntime.sleep(30)"


def run(code, output="done", **options):
    reward = CompositeReward(Reward(name="code", **options))
    return reward.grade(Submission(code, json.dumps({"inputs": [""], "outputs": [output]})))


def is_refused(action, error="OSError", **options):
    """The program passes only by catching the error, so a program that is merely broken does not count."""
    code = f"import os, socket\ntry:\n{indent(action, '    ')}\nexcept {error}:\n    print('done')"
    return run(code, **options).right


def sandboxed():
    found = []
    for each in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):  # a zombie raises this too
            found += [each] * ("/harness/main.pyc" in each.cmdline())
    return found


def test_it_neither_reads_nor_writes_the_users_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "notes").write_text("mine")
    assert is_refused(f"open({str(tmp_path / 'notes')!r})", "FileNotFoundError")
    assert is_refused(f"open({str(tmp_path / 'new')!r}, 'w')", "FileNotFoundError")
    assert run("open('new', 'w').write('done')\nprint(open('new').read())").right
    assert is_refused("open('new')", "FileNotFoundError")
    assert [each.name for each in tmp_path.iterdir()] == ["notes"]


def test_it_sees_no_variable_process_project_or_installed_package(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "secret")
    hidden = ["/proc", __file__, pytest.__file__]
    installed = sysconfig.get_path("purelib", vars={"base": sys.base_prefix})
    code = (
        f"import glob, os\nprint(os.getenv('MY_TOKEN'), any(map(os.path.exists, {hidden})), glob.glob('{installed}/*'))"
    )
    assert run(code, "None False []").right


def test_it_has_no_network():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert is_refused(f"socket.create_connection({listener.getsockname()}, 2)")
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_libraries_can_be_imported_and_not_changed(tmp_path):
    tmp_path.chmod(0o777)
    (tmp_path / "mine.py").write_text("word = 'done'")
    assert run("import mine\nprint(mine.word)", libraries=str(tmp_path)).right
    assert is_refused("open('/libraries/new', 'w')", libraries=str(tmp_path))


def test_memory_is_limited():
    assert is_refused("bytes(200 << 20)", "MemoryError", program_memory_mib=128)
    assert not is_refused("bytes(200 << 20)", "MemoryError")


def test_processes_are_limited_for_root_too():
    forks = "import time\nfor _ in range({}):\n    if not os.fork():\n        time.sleep(5)\n        os._exit(0)"
    assert is_refused(forks.format(PROCESSES), "BlockingIOError")
    assert not is_refused(forks.format(PROCESSES - 1))


def test_disk_and_output_are_limited():
    assert is_refused(f"for n in range(9): open(str(n), 'wb').write(bytes({DISK_BYTES // 8}))")
    assert is_refused("open('/new', 'w')")
    assert [run(f"print('done', ' ' * ({mib} << 20))").reward for mib in (1, 17)] == [1, 0]


def test_it_cannot_lift_its_limits_or_touch_the_harness():
    assert is_refused("import resource\nresource.setrlimit(resource.RLIMIT_NPROC, (99, 99))", "ValueError")
    assert is_refused("import resource\nresource.prlimit(os.getppid(), resource.RLIMIT_NOFILE, (0, 0))")
    assert is_refused("os.setuid(0)")
    assert run("import ctypes\nprint(ctypes.CDLL(None).unshare(0x10000000))", "-1").right
    assert run("import os\nos.kill(os.getppid(), 9)")[:2] == (0, None)


@pytest.mark.parametrize("is_killed", [False, True])
def test_no_process_outlives_a_trial_and_a_kill_from_outside_is_no_zero(is_killed):
    grades, found = [], []
    trial = threading.Thread(target=lambda: grades.append(run(SLEEPS, program_seconds=3)))
    trial.start()
    while trial.is_alive() and len(found) < 4:  # bubblewrap, the harness, the program and its child
        time.sleep(0.05)
        found = sandboxed()
    if is_killed:
        found[0].kill()
    trial.join()
    assert (len(found), grades[0].reward) == (4, None if is_killed else 0)
    _, left = psutil.wait_procs(found, timeout=5)
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in left)


@pytest.mark.integration
def test_no_process_outlives_a_killed_grader(tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"inputs": [""], "outputs": ["1"], "response": SLEEPS}))
    command = [Path(sys.executable).with_name("reprise"), "grade", "rows.jsonl", "--reward", "code"]
    with subprocess.Popen(command, cwd=tmp_path) as grader:
        while grader.poll() is None and len(found := sandboxed()) < 4:
            time.sleep(0.05)
        grader.kill()
    _, left = psutil.wait_procs(found, timeout=5)
    assert len(found) == 4 and all(each.status() == psutil.STATUS_ZOMBIE for each in left)


def test_without_a_working_sandbox_it_refuses(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=r"apt install bubblewrap.*SandboxFusion"):
        run("print('done')")
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2\nexit 1")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(InputError, match=r"No permissions.*user namespaces.*SandboxFusion"):
        run("print('done')")
