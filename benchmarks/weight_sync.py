"""The bytes that each rank moves in a weight sync, as ranks and replicas are added: one line of JSON for each case.

Megatron's ranks and SGLang's replicas run on a Ray cluster of several nodes on this machine, with a random model of
experts. The bytes are the kernel's counts for each TCP connection, which `ss` prints.
"""

import argparse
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

HERE = Path(__file__).resolve().parent

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+", metavar="RANKSxREPLICAS", help="such as 2x1 4x1 4x2")
    parser.add_argument("--tensor", type=int, default=2, help="the ranks of a replica")
    parser.add_argument("--nodes", type=int, default=3)
    parser.add_argument("--python", type=Path, help="of the engine environment, which is otherwise built")
    arguments, workspace = parser.parse_args(), Workspace.from_environment()
    spec, build_log = environment_spec(Pool(), Image()), workspace.logs / "build.log"
    python = arguments.python or ensure_environment(spec, workspace.images, build_log, print).python
    ranks, replicas = map(max, zip(*(map(int, case.split("x")) for case in arguments.cases), strict=True))
    per_node = -(-(ranks + replicas * arguments.tensor) // (arguments.nodes * arguments.tensor)) * arguments.tensor
    with tempfile.TemporaryDirectory() as folder:
        pool = LocalPool(
            Path(folder), python.absolute(), host_accelerator(), per_node * arguments.nodes, arguments.nodes
        )
        with pool.running() as api:
            job, log = [str(HERE / "weight_sync_job.py"), folder, str(arguments.tensor)], Path(folder, "job.log")
            pool.submit("job", [*job, *arguments.cases], HERE.parent / "src", log)
            shown = 0
            while True:
                status, lines = api.status("job"), log.read_text().splitlines() if log.exists() else []
                for line in (results := [each for each in lines if each.startswith('{"')])[shown:]:
                    print(line, flush=True)
                shown = len(results)
                if status.ended:
                    break
                time.sleep(1)
            if status.status != "SUCCEEDED":
                raise SystemExit("\n".join(lines[-40:]))
