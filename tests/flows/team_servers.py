"""Servers that a team would have, on loopback: PostgreSQL, and SeaweedFS for S3."""

import json
import os
import pwd
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest
from pyarrow import fs

from reprise.engines.system.processes import ProcessId, end_processes, spawn, wait_until_ready
from tests.watching import eventually, free_ports

SECRET_KEY = "hunter2-of-the-bucket"


def find(program, package):
    folders = [Path(sys.prefix, "servers/bin"), *Path("/usr/lib/postgresql").glob("*/bin"), os.environ["PATH"]]
    return shutil.which(program, path=os.pathsep.join(map(str, folders))) or pytest.skip(f"needs {package}")


def answers(url):
    with suppress(httpx.TransportError):
        return not httpx.get(url, trust_env=False).is_server_error
    return False


@contextmanager
def server(command, log, is_ready, environment=os.environ):
    process = ProcessId.of(spawn(list(map(str, command)), log, environment).pid)
    try:
        wait_until_ready(str(command[0]), is_ready, process, log, 180)
        yield
    finally:
        end_processes(list(filter(None, [process.find()])), patience=5)


@contextmanager
def postgres(*databases):
    """Yields USER@HOST:PORT."""
    programs, (port,) = Path(find("initdb", "PostgreSQL")).parent, free_ports(1)
    with tempfile.TemporaryDirectory() as folder:
        as_user = []
        if os.geteuid() == 0:  # which PostgreSQL refuses
            nobody = pwd.getpwnam("nobody")
            os.chown(folder, nobody.pw_uid, nobody.pw_gid)
            as_user = ["setpriv", f"--reuid={nobody.pw_uid}", f"--regid={nobody.pw_gid}", "--clear-groups"]
        subprocess.run([*as_user, programs / "initdb", "-U", "team", "-E", "UTF8", "data"], cwd=folder, check=True)
        address = ["-h", "127.0.0.1", "-p", str(port)]
        with server(
            [*as_user, programs / "postgres", "-D", "data", *address, "-k", folder, "-F"],
            Path(folder, "log"),
            lambda: subprocess.run([programs / "pg_isready", "-q", *address]).returncode == 0,
        ):
            for name in databases:
                subprocess.run([programs / "createdb", *address, "-U", "team", name], check=True)
            yield f"team@127.0.0.1:{port}"


@contextmanager
def seaweed(folder, bucket):
    """Yields the variables for a client, and one of the test's own."""
    program, ports = find("weed", "conda-forge's seaweedfs"), iter(free_ports(8))
    flags = {
        f"-{part}.port{kind}": next(ports) for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    flags |= {"-ip": "127.0.0.1", "-dir": folder, "-s3.config": folder / "s3.json", "-s3.port.iceberg": 0}
    flags |= {"-master.telemetry": "false", "-master.volumeSizeLimitMB": 100, "-volume.max": 20}
    # For an administrator, SeaweedFS would make any bucket that is written to.
    rights = {"admin": ["Admin"], "team": [f"{action}:{bucket}" for action in ("Read", "Write")]}
    identities = [
        {"name": name, "credentials": [{"accessKey": name, "secretKey": SECRET_KEY}], "actions": actions}
        for name, actions in rights.items()
    ]
    folder.mkdir()
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    url = f"http://127.0.0.1:{flags['-s3.port']}"
    command = [program, "server", "-s3", *(f"{name}={value}" for name, value in flags.items())]
    with server(command, folder / "log", lambda: answers(url)):
        own = {"access_key": "admin", "secret_key": SECRET_KEY, "region": "us-east-1", "allow_bucket_creation": True}
        client = fs.S3FileSystem(endpoint_override=url, **own)
        eventually(lambda: client.create_dir(bucket) or True)
        yield {"AWS_ENDPOINT_URL": url, "AWS_ACCESS_KEY_ID": "team", "AWS_SECRET_ACCESS_KEY": SECRET_KEY}, client
