"""What Prefect and MLflow cost a run of the demo, and how fast a retry and `status` are. Prints one JSON object."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from reprise.artifacts.formats.manifests import MANIFEST, Manifest
from reprise.artifacts.store.runs import RECORD
from reprise.artifacts.store.workspace import HOME_VARIABLE, Workspace
from reprise.engines.system.processes import ProcessId

REPRISE = str(Path(sys.executable).with_name("reprise"))
RUNS = 1000


def timed(*words: str) -> tuple[float, dict[str, Any]]:
    start = time.monotonic()
    result = json.loads(subprocess.check_output([REPRISE, *words, "--json"]))
    return round(time.monotonic() - start, 2), result


def busy_seconds(root: psutil.Process, *, with_children: bool) -> float:
    total = 0.0
    for process in [root, *(root.children(recursive=True) if with_children else [])]:
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:2])
    return total


def measured_training(workspace: Workspace, overrides: list[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """No step waits for a server, so what they can cost a step is their share of the cores."""
    supervisors = {
        file.stem: ProcessId(**json.loads(file.read_text())["keeper"]) for file in workspace.services.glob("*.json")
    }
    servers = {name: psutil.Process(supervisor.pid) for name, supervisor in supervisors.items()}
    start, readings = time.monotonic(), []
    flow = psutil.Popen([REPRISE, "run", "demo", *overrides, "--json"], stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    for line in flow.stderr:
        if b": reward" in line:
            busy = {name: busy_seconds(process, with_children=True) for name, process in servers.items()}
            readings.append({"wall": time.monotonic(), "flow": busy_seconds(flow, with_children=False), **busy})
    result = json.loads(flow.communicate()[0])
    seconds, spent = time.monotonic() - start, {name: readings[-1][name] - readings[0][name] for name in readings[0]}
    wall = spent.pop("wall")
    shares = {name: round(100 * busy / wall / len(os.sched_getaffinity(0)), 2) for name, busy in spent.items()}
    work = sum(Manifest.read(file).metrics["seconds/stage"] for file in Path(result["dir"]).glob(f"*/*/{MANIFEST}"))
    figures = {"run": round(seconds, 1), "outside_the_stages": round(seconds - work, 1), "eval": result["eval"]}
    return result, figures | {"step": round(wall / (len(readings) - 1), 2), "percent_of_the_cores_in_a_step": shares}


def measure(workspace: Workspace, overrides: list[str]) -> dict[str, Any]:
    up, _ = timed("up")
    try:
        result, figures = measured_training(workspace, overrides)
        figures |= {"first_up": up, "retry": timed("retry", result["run"])[0]}
    finally:
        timed("down")
    figures["retry_with_starting_the_servers"] = timed("retry", result["run"])[0]
    for number in range(1, RUNS):
        (workspace.runs / f"{number:012}").mkdir()
        (workspace.runs / f"{number:012}" / RECORD).write_bytes(Path(result["dir"], RECORD).read_bytes())
    return figures | {f"status_of_{RUNS}_runs": [timed("status")[0] for _ in range(3)]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    images = Workspace.from_environment().images
    images.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as home:
        os.environ |= {HOME_VARIABLE: home, "PREFECT_HOME": f"{home}/own-prefect"}
        Workspace(Path(home)).images.symlink_to(images)
        print(json.dumps(measure(Workspace(Path(home)), parser.parse_args().overrides)))
