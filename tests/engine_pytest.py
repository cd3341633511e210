"""Runs the tests of engine code, in the engine environment. Arguments go to pytest.

With `--install`, it only makes that environment.
"""

import os
import shutil
import subprocess
import sys
from functools import cache
from importlib.metadata import version
from pathlib import Path

from uv import find_uv_bin

from reprise.artifacts.files.digests import digest_of
from reprise.artifacts.files.locks import locked
from reprise.artifacts.recipe.image import Image
from reprise.artifacts.recipe.pool import Pool
from reprise.engines.images.spec import environment_spec
from reprise.engines.images.virtualenv import ensure_environment, uv_environment
from tests import vllm_builds

ROOT = Path(__file__).parent.parent
IMAGES = Path(sys.prefix) / "test-images"
TOOLS = ["pytest", "pytest-randomly", "pytest-timeout", "hypothesis", "joblib"]
REFERENCES = ["peft==0.22.0", "accelerate==1.16.0"]


@cache
def engine_python():
    return ensure_environment(environment_spec(Pool(), Image()), IMAGES, IMAGES / "logs" / "build.log", print).python


def engine_variables(*more_paths):
    paths = [ROOT / "src", ROOT, *more_paths]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths)), "GLOO_SOCKET_IFNAME": "lo"}


def installed_beside(name, *arguments):
    """A folder of packages, made once. They stay out of the environment, so that it is what users get."""
    python = engine_python()
    folder = IMAGES / f"{name}-{digest_of([python.parts[-3], arguments])[:8]}"
    with locked(IMAGES / f"{name}.lock"):
        if not folder.exists():
            shutil.rmtree(draft := IMAGES / f"{name}.draft", ignore_errors=True)
            command = [find_uv_bin(), "pip", "install", "--quiet", "--python", python, "--target", draft, *arguments]
            subprocess.run(command, check=True, env=uv_environment(os.environ))
            draft.rename(folder)
    return folder


def tool_folders():
    """pytest, and the libraries that results are compared with."""
    tools = installed_beside("tools", *(f"{name}=={version(name)}" for name in TOOLS))
    return [tools, installed_beside("references", "--no-deps", *REFERENCES)]


if __name__ == "__main__":
    variables = engine_variables(*tool_folders())
    if not variables.get(vllm_builds.VARIABLE):
        variables[vllm_builds.VARIABLE] = str(installed_beside("vllm", "--no-deps", *vllm_builds.more_packages()))
    if sys.argv[1:] != ["--install"]:
        os.chdir(ROOT)
        os.execve(engine_python(), [engine_python(), "-m", "pytest", *sys.argv[1:]], variables)
