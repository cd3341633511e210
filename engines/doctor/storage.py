"""Checks of shared storage: whether every node and the flow see the same workspace and the same model files.

The flow writes a random token to the workspace. Each node reads it and writes it back, for the flow to read.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

from reprise.artifacts.files.atomic import write_text
from reprise.artifacts.formats.doctor import Check, ModelFiles

WAIT_SECONDS = 10
_FLOWS_FILE = "from-flow"
_MOUNT_ADVICE = "Mount the same storage at the same path on every node, and where the flow runs."


def write_token(shared: Path, token: str) -> None:
    write_text(shared / _FLOWS_FILE, token)


def echo_token(shared: Path, token: str, reply: Path) -> Check:
    """Runs on a node: reads the flow's token, and writes it to `reply`."""
    if not _wait_for_token(shared / _FLOWS_FILE, token, time.monotonic() + WAIT_SECONDS):
        return _failed("workspace", f"it does not see what the flow wrote in {shared}. {_MOUNT_ADVICE}")
    try:
        write_text(reply, token)
    except OSError as error:
        return _failed("workspace", f"it cannot write in {shared}: {error.strerror}. Let the node's user write there.")
    return Check(name="workspace", state="passed", detail="it reads what the flow wrote")


def check_replies(replies: dict[str, Path], token: str) -> list[Check]:
    """Runs in the flow: reads the file that each node has written."""
    deadline = time.monotonic() + WAIT_SECONDS
    return [
        Check(name="workspace", state="passed", detail="the flow reads what it wrote").at(node)
        if _wait_for_token(reply, token, deadline)
        else _failed("workspace", f"the flow does not see what it wrote in {reply.parent}. {_MOUNT_ADVICE}").at(node)
        for node, reply in replies.items()
    ]


def _wait_for_token(file: Path, token: str, deadline: float) -> bool:
    while True:
        with suppress(OSError):
            os.scandir(file.parent).close()  # makes NFS forget that the file was missing
            if file.read_bytes() == token.encode():
                return True
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)


def list_model(folder: Path) -> ModelFiles:
    """The sizes of the files that the engines read, for `check_model` to compare on each node."""
    files = [file for kind in ("json", "safetensors") for file in sorted(folder.glob(f"*.{kind}")) if file.is_file()]
    return ModelFiles(folder=folder, sizes={file.name: file.stat().st_size for file in files})


def check_model(model: ModelFiles) -> Check:
    for name, size in model.sizes.items():
        try:
            with (model.folder / name).open("rb") as file:
                found = file.seek(0, os.SEEK_END)
        except OSError as error:
            return _failed("model", f"it cannot read {model.folder / name}: {error.strerror}. {_MOUNT_ADVICE}")
        if found != size:
            problem = f"its {model.folder / name} has {found} bytes, and the flow's {size}."
            return _failed("model", f"{problem} {_MOUNT_ADVICE}")
    return Check(name="model", state="passed", detail=f"it sees the {len(model.sizes)} files of {model.folder}")


def _failed(name: str, detail: str) -> Check:
    return Check(name=name, state="failed", detail=detail)
