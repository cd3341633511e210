"""Runs the tests of engine code, in the engine environment. Arguments go to pytest."""

import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from uv import find_uv_bin

from reprise.artifacts.recipe.image import Image
from reprise.artifacts.recipe.pool import Pool
from reprise.engines.images.spec import environment_spec
from reprise.engines.images.virtualenv import ensure_environment, uv_environment
from tests import vllm_builds

ROOT = Path(__file__).parent.parent
IMAGES = Path(sys.prefix) / "test-images"
REFERENCES = ["peft==0.22.0", "accelerate==1.16.0"]


def engine_python():
    return ensure_environment(environment_spec(Pool(), Image()), IMAGES, IMAGES / "logs" / "build.log", print).python


def engine_variables(*more_paths):
    paths = [ROOT / "src", ROOT, *more_paths]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths)), "GLOO_SOCKET_IFNAME": "lo"}


if __name__ == "__main__":
    python, tools = engine_python(), IMAGES / "tools"
    # Beside the environment, not in it, so that it stays what users get.
    install = [find_uv_bin(), "pip", "install", "--quiet", "--python", python]
    wanted = [f"{name}=={version(name)}" for name in ("pytest", "hypothesis", "joblib")]
    subprocess.run([*install, "--target", tools, *wanted], check=True, env=uv_environment(os.environ))
    subprocess.run([*install, "--target", tools, "--no-deps", *REFERENCES], check=True, env=uv_environment(os.environ))
    if not os.environ.get(vllm_builds.VARIABLE):
        vllm_builds.install_beside(install, IMAGES / "vllm", uv_environment(os.environ))
        os.environ[vllm_builds.VARIABLE] = str(IMAGES / "vllm")
    sys.exit(subprocess.run([python, "-m", "pytest", *sys.argv[1:]], cwd=ROOT, env=engine_variables(tools)).returncode)
