import ctypes
import os
import signal
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import settings

from reprise.artifacts.files.model_files import locate_model

IN_ENGINE_ENVIRONMENT = find_spec("torch") is not None
PR_SET_CHILD_SUBREAPER = 36

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")

# A developer's own servers and workspace must stay out of reach.
for name in [name for name in os.environ if name.startswith(("PREFECT_", "MLFLOW_", "REPRISE_", "AWS_"))]:
    del os.environ[name]
os.environ.update(DO_NOT_TRACK="true", MLFLOW_DISABLE_TELEMETRY="true", HF_HUB_DISABLE_TELEMETRY="1")
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# By default, a thread that waits for another spins, which is several times slower on a busy machine.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
# A shell's background job ignores Ctrl-C, and the commands that the tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Orphans become children of the tests, which can then tell whether anything was left behind.
ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def pytest_ignore_collect(collection_path: Path):
    """A test file that imports torch runs in the engine environment, and any other in the control plane's."""
    if not collection_path.match("test_*.py"):
        return None
    needs_engines = "import torch" in collection_path.read_text().splitlines()
    return True if needs_engines != IN_ENGINE_ENVIRONMENT else None


@pytest.fixture(scope="session")
def smollm():
    return locate_model("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def unmapped_models(tmp_path_factory):
    """Of architectures that only FSDP trains. For the engine environment."""
    from tests.tiny_models import WITHOUT_A_WEIGHT_MAP, save_all

    save_all(folder := tmp_path_factory.mktemp("unmapped"), WITHOUT_A_WEIGHT_MAP)
    return folder


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory):
    """A folder with a small random model of each architecture, as transformers saves them."""
    folder = tmp_path_factory.mktemp("models")
    if IN_ENGINE_ENVIRONMENT:
        from tests.tiny_models import save_all

        save_all(folder)
    else:
        from tests.engine_pytest import engine_python, engine_variables

        subprocess.run([engine_python(), "-m", "tests.tiny_models", folder], check=True, env=engine_variables())
    return folder
