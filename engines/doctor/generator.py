"""Checks that the generator can load its own class for a model, in a process that is set up as its server is."""

import os
import sys
from importlib import import_module
from pathlib import Path

from reprise.artifacts.errors import EngineError
from reprise.artifacts.formats.doctor import Check, GeneratorCheck
from reprise.engines.accelerators import find_accelerator
from reprise.engines.accelerators.base import Accelerator
from reprise.engines.inference.backends import GENERATORS
from reprise.engines.system.processes import last_error, run_to_end, unless_fixed

_NO_OWN_CLASS = 3


def check_generator(wanted: GeneratorCheck, accelerator: Accelerator, log: Path, seconds: int) -> Check:
    server, architecture = GENERATORS[wanted.backend].server, wanted.architecture
    variables = {**os.environ, **unless_fixed(server.variables(accelerator)), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", __name__, wanted.backend, accelerator.name, architecture]
    try:
        code = run_to_end(command, log, variables, seconds)
    except EngineError as error:
        return Check(name="generator", state="failed", detail=str(error))
    if code == _NO_OWN_CLASS:
        detail = f"{server.title} has no class for {architecture}, and will try transformers', which is slower."
        return Check(name="generator", state="warning", detail=detail)
    if code:
        return Check(name="generator", state="failed", detail=f"{server.title} does not load. {last_error(log)}")
    return Check(name="generator", state="passed", detail=f"{server.title} loads its own {architecture}")


if __name__ == "__main__":
    backend, accelerator_name, name = sys.argv[1:]
    classes = import_module(f"reprise.engines.inference.{backend}.model_classes")
    sys.exit(0 if classes.load_own_class(find_accelerator(accelerator_name), name) else _NO_OWN_CLASS)
