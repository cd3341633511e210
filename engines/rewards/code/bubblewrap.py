"""The local sandbox: bubblewrap, with an empty file system that has only Python and the system's libraries."""

import json
import marshal
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from importlib.util import MAGIC_NUMBER
from pathlib import Path
from typing import IO

from reprise.artifacts.errors import InputError
from reprise.engines.rewards.code.protocol import GRACE_SECONDS, Trial, harness_source, has_passed
from reprise.engines.rewards.code.seccomp import MACHINES, seccomp_filter
from reprise.engines.rewards.errors import GradingError

OTHER_SANDBOX = "Or set `reward.url` to a SandboxFusion server."
PROCESSES = 8
"""How many processes and threads a program may have at once."""
DISK_BYTES = 64 << 20

_NOBODY = 65534
_HARNESS, _LIBRARIES = "/harness/main.pyc", "/libraries"
_SYSTEM = ("/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc/ld.so.cache")  # not all of /usr: projects live there too
_DEVICES = ("/dev/null", "/dev/zero", "/dev/urandom")
_VARIABLES = {"HOME": "/tmp", "PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "MALLOC_ARENA_MAX": "1", "OMP_NUM_THREADS": "1"}
_KILLED_FROM_OUTSIDE = 128 + 9


class Bubblewrap:
    """Each trial gets a sandbox of its own. Raises InputError if this machine has no bubblewrap."""

    def __init__(self, libraries: str | None) -> None:
        bwrap = shutil.which("bwrap")
        if not bwrap or platform.machine() not in MACHINES:
            raise InputError(
                "The `code` reward runs programs only in a sandbox, and this machine has none. Install bubblewrap "
                f"(`apt install bubblewrap`), on Linux for {' or '.join(MACHINES)}. {OTHER_SANDBOX}"
            )
        if libraries and not Path(libraries).is_dir():
            raise InputError(f"`libraries` is {libraries}, which is no folder. Make it with `pip install --target`.")
        # Not the virtual environment's, which may lie within the user's project.
        python = (Path(sys.base_prefix) / "bin" / "python{}.{}".format(*sys.version_info)).resolve()
        self._is_root = os.geteuid() == 0
        self._options = [
            bwrap,
            *("--unshare-all", "--unshare-user", "--as-pid-1", "--new-session", "--die-with-parent"),
            *("--hostname", "sandbox", "--cap-drop", "ALL"),
            *("--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID") * self._is_root,
            *_scratch_folder(bwrap),
            *_mounts(python, libraries),
        ]
        self._command = ["--remount-ro", "/", "--chdir", "/tmp", str(python), "-S", "-B", _HARNESS]
        self._settings = {
            "user": _NOBODY if self._is_root else None,
            "processes": PROCESSES + 1,  # the harness counts too
            "libraries": [_LIBRARIES] if libraries else [],
        }
        # Compiled once, since that would be a quarter of a short program's time.
        self._harness = MAGIC_NUMBER + bytes(12) + marshal.dumps(compile(harness_source(), "harness.py", "exec"))
        self._filter = seccomp_filter(platform.machine())

    def passes(self, trial: Trial) -> bool:
        """Raises GradingError if the sandbox itself fails."""
        with ExitStack() as stack:
            process = self._start(stack)
            try:
                given = trial.as_input(**self._settings).encode()
                output, errors = process.communicate(given, trial.settings["wall_seconds"] + GRACE_SECONDS)
            except subprocess.TimeoutExpired as late:
                return has_passed((late.output or b"").decode(errors="replace"), None, "it took too long")
        if process.returncode < 0 or process.returncode == _KILLED_FROM_OUTSIDE:  # no program can signal process 1
            raise GradingError("The sandbox was killed from outside, perhaps for lack of memory.")
        return has_passed(output.decode(errors="replace"), process.returncode, errors.decode(errors="replace"))

    def _start(self, stack: ExitStack) -> "subprocess.Popen[bytes]":
        def file_with(content: bytes) -> int:
            file = stack.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
            os.pwrite(file.fileno(), content, 0)
            return file.fileno()

        def pipe() -> tuple[IO[bytes], IO[bytes]]:
            reading, writing = os.pipe()
            return stack.enter_context(os.fdopen(reading, "rb")), stack.enter_context(os.fdopen(writing, "wb"))

        passed = {"--seccomp": file_with(self._filter)}
        if self._is_root:
            (info, their_info), (their_block, block) = pipe(), pipe()
            passed |= {"--info-fd": their_info.fileno(), "--userns-block-fd": their_block.fileno()}
        options = [str(word) for pair in passed.items() for word in pair]
        harness = file_with(self._harness)
        process = subprocess.Popen(
            [*self._options, *options, "--file", str(harness), _HARNESS, *self._command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[harness, *passed.values()],
            env=_VARIABLES,
        )
        stack.enter_context(process)
        stack.callback(process.kill)
        if self._is_root:
            their_info.close()
            with block, suppress(ValueError):  # if bubblewrap has failed, it says why
                _map_all_users(json.load(info)["child-pid"])
        return process


def _map_all_users(process: int) -> None:
    """Bubblewrap would map root alone, and the harness could not become another user."""
    for name in ("uid_map", "gid_map"):
        ranges = (line.split() for line in Path("/proc/self", name).read_text().splitlines())
        Path(f"/proc/{process}", name).write_text("".join(f"{first} {first} {count}\n" for first, _, count in ranges))


def _scratch_folder(bwrap: str) -> list[str]:
    """Before release 0.7, bubblewrap cannot limit a folder's size, so programs get none to write in."""
    usage = subprocess.run([bwrap, "--help"], capture_output=True, text=True, check=False).stdout
    return ["--size", str(DISK_BYTES), "--perms", "1777", "--tmpfs", "/tmp"] if "--size" in usage else ["--dir", "/tmp"]


def _mounts(python: Path, libraries: str | None) -> list[str]:
    # The standard library's parent has the shared libraries that it needs.
    shared = Path(os.__file__).resolve().parents[1]
    # Left to itself, bubblewrap makes the folders above a mount for their owner alone.
    above = {Path(each).parent for each in (*_SYSTEM, *_DEVICES, _HARNESS, python, shared)}
    options = [word for each in sorted(above) for word in ("--dir", str(each))]
    options += [word for each in _SYSTEM for word in ("--ro-bind-try", each, each)]
    options += [word for each in _DEVICES for word in ("--dev-bind", each, each)]
    options += [word for each in (str(python), str(shared)) for word in ("--ro-bind", each, each)]
    for installed in {each.resolve() for each in shared.glob("python*/*-packages")}:
        options += ["--tmpfs", str(installed), "--remount-ro", str(installed)]
    return [*options, "--symlink", "/tmp", "/dev/shm", *(["--ro-bind", libraries, _LIBRARIES] if libraries else [])]
