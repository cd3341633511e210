"""Seconds until the local pool takes jobs, and until it has gone: one line of JSON for each start."""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

from reprise.artifacts.recipe.sections.image import Image
from reprise.artifacts.recipe.sections.pool import Pool
from reprise.artifacts.store.workspace import Workspace
from reprise.engines.accelerators import host_accelerator
from reprise.engines.images.spec import environment_spec
from reprise.engines.images.virtualenv import ensure_environment
from reprise.engines.pools.local import LocalPool

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--starts", type=int, default=3)
    arguments, workspace = parser.parse_args(), Workspace.from_environment()
    spec = environment_spec(Pool(), Image())
    python = ensure_environment(spec, workspace.images, workspace.logs / "build.log", print).python
    for _ in range(arguments.starts):
        with tempfile.TemporaryDirectory() as folder:
            start = time.monotonic()
            with LocalPool(Path(folder), python, host_accelerator(), 2 * arguments.nodes, arguments.nodes).running():
                ready = time.monotonic()
            figures = {"ready": ready - start, "released": time.monotonic() - ready, "load": os.getloadavg()[0]}
        print(json.dumps({name: round(value, 1) for name, value in figures.items()}), flush=True)
