"""What every test can rely on: a clean environment, the right Python, and the models that many tests share."""

import ctypes
import gc
import os
import signal
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import settings

IN_ENGINE_ENVIRONMENT = find_spec("torch") is not None
PR_SET_CHILD_SUBREAPER = 36
SECONDS_FOR_A_SLOW_TEST = 3600
# These need a download, the engine environment or a server.
INTEGRATION_FIXTURES = {"smollm", "tiny_models", "mlflow_uri"}

gc.set_threshold(50_000)  # the default takes a quarter of the time of imports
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


def pytest_itemcollected(item):
    if INTEGRATION_FIXTURES & set(item.fixturenames):
        item.add_marker(pytest.mark.integration)
    if item.get_closest_marker("slow"):
        item.add_marker(pytest.mark.timeout(SECONDS_FOR_A_SLOW_TEST))


@pytest.fixture(scope="module", autouse=True)
def _environment_is_restored():
    """Commands that are called in process set variables, which the next file's tests must not see."""
    before = dict(os.environ)
    yield
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before)


@pytest.fixture(scope="session")
def smollm():
    from reprise.artifacts.files.model_files import locate_model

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
        from tests.engine_pytest import copy_tiny_models

        copy_tiny_models(folder)
    return folder


@pytest.fixture
def company(tmp_path, monkeypatch):
    """This process is inside a company's network, as after the start of a command."""
    from reprise.artifacts.certificates import share_certificates
    from tests.company import company_network

    with company_network(tmp_path) as company:
        for name, value in company.variables.items():
            monkeypatch.setenv(name, value)
        share_certificates()
        yield company
