"""Runs the tests of engine code, in the engine environment. Arguments go to pytest."""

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
from reprise.artifacts.recipe.sections.image import Image
from reprise.artifacts.recipe.sections.pool import Pool
from reprise.engines.images.sources import uv_environment
from reprise.engines.images.spec import environment_spec
from reprise.engines.images.virtualenv import ensure_environment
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


def made_once(name, inputs, make):
    """A folder that is kept for as long as the engine environment and the inputs stay the same."""
    folder = IMAGES / f"{name}-{digest_of([engine_python().parts[-3], inputs])[:8]}"
    with locked(IMAGES / f"{name}.lock"):
        if not folder.exists():
            shutil.rmtree(draft := IMAGES / f"{name}.draft", ignore_errors=True)
            make(draft)
            draft.rename(folder)
    return folder


def copy_tiny_models(target):
    def make(folder):
        subprocess.run([engine_python(), "-m", "tests.tiny_models", folder], check=True, env=engine_variables())

    source = (ROOT / "tests/tiny_models.py").read_text()
    shutil.copytree(made_once("models", source, make), target, dirs_exist_ok=True)


def installed_beside(name, *arguments):
    """A folder of packages. They stay out of the engine environment, so that it is what users get."""

    def install(folder):
        command = [find_uv_bin(), "pip", "install", "--quiet", "--python", engine_python(), "--target", folder]
        subprocess.run([*command, *arguments], check=True, env=uv_environment(os.environ))

    return made_once(name, arguments, install)


def tool_folders():
    """pytest, and the libraries that results are compared with."""
    tools = installed_beside("tools", *(f"{name}=={version(name)}" for name in TOOLS))
    return [tools, installed_beside("references", "--no-deps", *REFERENCES)]


if __name__ == "__main__":
    variables = engine_variables(*tool_folders())
    if not variables.get(vllm_builds.VARIABLE):
        variables[vllm_builds.VARIABLE] = str(installed_beside("vllm", "--no-deps", *vllm_builds.more_packages()))
    os.chdir(ROOT)
    os.execve(engine_python(), [engine_python(), "-m", "pytest", *sys.argv[1:]], variables)
