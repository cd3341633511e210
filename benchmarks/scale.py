"""What the driver, a rollout worker and a trainer's rank each handle as a run grows: a line of JSON for each load.

It starts a Ray cluster of several nodes on this machine, and runs scale_job.py on it.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

from reprise.artifacts.files.model_files import locate_model
from reprise.artifacts.recipe.sections.image import Image
from reprise.artifacts.recipe.sections.pool import Pool
from reprise.artifacts.store.workspace import Workspace
from reprise.engines.accelerators import find_accelerator
from reprise.engines.images.spec import environment_spec
from reprise.engines.images.virtualenv import ensure_environment
from reprise.engines.pools.launch import JobVariables
from reprise.engines.pools.local import LocalPool

LOADS = ["3x96x200", "3x96x8000", "42x336x200", "678x678x200"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loads", nargs="*", default=LOADS, metavar="REPLICASxPROMPTSxTOKENS")
    parser.add_argument("--plans", nargs="*", default=["22x512", "346x6875"], metavar="RANKSxPROMPTS")
    parser.add_argument("--model", type=Path, help="A tiny model's folder. With it, real ranks train, and count bytes.")
    parser.add_argument("--ranks", nargs="*", type=int, default=[1, 2, 4, 8])
    parser.add_argument("--nodes", type=int, default=3)
    parser.add_argument("--python", type=Path, help="The engine environment's. The default is the workspace's.")
    arguments, workspace, here = parser.parse_args(), Workspace.from_environment(), Path(__file__).absolute().parent
    spec, logs = environment_spec(Pool(), Image()), workspace.logs / "build.log"
    python = arguments.python or ensure_environment(spec, workspace.images, logs, print).python
    settings = {"loads": arguments.loads, "plans": arguments.plans, "ranks": arguments.ranks if arguments.model else []}
    settings["tokenizer"] = str(locate_model("HuggingFaceTB/SmolLM2-135M-Instruct"))
    settings["model"] = arguments.model and str(arguments.model.absolute())
    devices = arguments.nodes * -(-max(arguments.ranks) // arguments.nodes)
    with tempfile.TemporaryDirectory() as name:
        folder, cpu = Path(name), find_accelerator("cpu")
        pool = LocalPool(folder, python.absolute(), cpu, devices, arguments.nodes, variables=JobVariables.of(Pool()))
        with pool.running() as api:
            log = folder / "job.log"
            pool.submit("scale", [str(here / "scale_job.py"), name, json.dumps(settings)], here.parent / "src", log)
            try:
                while not api.status("scale").ended:
                    time.sleep(1)
            finally:
                print(*(line for line in log.read_text().splitlines() if line.startswith("{")), sep="\n")
            if api.status("scale").status != "SUCCEEDED":
                sys.exit(log.read_text()[-4000:])
