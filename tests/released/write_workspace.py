"""Stores a small workspace in today's format. Only a new version of the format needs another."""

import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from reprise.artifacts.files.documents import FORMAT
from tests.engine_pytest import engine_python, engine_variables
from tests.flows.user import User
from tests.released.workspaces import BACKENDS, FOLDER, STEPS, WRITTEN_IN

SAVE_MODEL = """
import pathlib, sys
from tests.tiny_models import SHAPE, save_all, transformers
sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, head_dim=8)
config = transformers.Qwen3Config(**SHAPE | sizes, tie_word_embeddings=True)
save_all(pathlib.Path(sys.argv[1]), {"model": config})
"""
# Caches, servers' databases, and what names the machine.
LEFT_OUT = ("images", "code", "services", "digests", "job.json", "*.log", "pool")


def stored(member):
    if any(Path(member.name).match(pattern) for pattern in LEFT_OUT):
        return None
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


def write(archive):
    subprocess.run([engine_python(), "-c", SAVE_MODEL, WRITTEN_IN], check=True, env=engine_variables())
    user = User(WRITTEN_IN, WRITTEN_IN / "model")
    user.environment["REPRISE_HOME"] = str(user.workspace.rename(WRITTEN_IN / "workspace"))
    for backend in BACKENDS:
        overrides = [f"train.backend={backend}", f"train.steps={STEPS}", f"eval.every={STEPS}", "model.path=../model"]
        user.succeeds("run", "recipe.yaml", "reward.pattern=[0-4]$", *overrides)
    with tarfile.open(archive, "x:xz") as tar:
        for name in ("model", "my project/train.jsonl", "my project/test.jsonl", "workspace"):
            tar.add(WRITTEN_IN / name, name, filter=stored)


if __name__ == "__main__":
    if (archive := FOLDER / f"format-{FORMAT}.tar.xz").exists():
        sys.exit(f"{archive} is what users have stored, and must stay.")
    WRITTEN_IN.mkdir()
    try:
        write(archive)
    finally:
        shutil.rmtree(WRITTEN_IN)
