"""A user at a terminal, with a workspace, ports and a Prefect home of their own."""

import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import httpx

from reprise.artifacts.store.runs import Run
from reprise.artifacts.store.workspace import Workspace
from reprise.flows.servers.local import MLFLOW, Services
from tests.engine_pytest import IMAGES
from tests.files import write_rows
from tests.watching import eventually, free_ports

STEPS = 60
ENDS = ("COMPLETED", "FAILED", "CANCELLED", "CRASHED")
# Whatever is asked, the response says 7. A random model finds it now and then, and can learn it in seconds.
# It never ends its response, so all of the gain is in answering soon enough.
RECIPE = f"""
model: {{path: model, precision: float32}}
data:
  train: {{path: train.jsonl}}
reward: {{name: format, pattern: '\\b7\\b'}}
train:
  steps: {STEPS}
  save_every: 5
  optimizer: {{learning_rate: 0.01}}
rollout: {{prompts: 4, samples: 16, max_new_tokens: 3, cache_tokens: 2048}}
pool: {{timeout_seconds: 300}}
promote: {{brevity_counts: true}}
eval:
  sets: [{{path: test.jsonl}}]
"""


@dataclass
class Ended:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@dataclass
class Started:
    process: subprocess.Popen
    out: Path
    err: Path

    def wait_for(self, text):
        eventually(lambda: self.process.poll() is not None or text in self.err.read_text(), seconds=600)
        assert text in self.err.read_text(), self.err.read_text()

    def wait(self):
        return Ended(self.process.wait(900), self.out.read_text(), self.err.read_text())


class User:
    def __init__(self, root, model, programs=Path(sys.executable).parent):
        self.root, self.programs, self.commands = root, programs, 0
        self.folder, self.workspace = root / "my project", root / "it's $HOME é"
        (self.folder / "artifacts").mkdir(parents=True)
        for own in ("tasks.py", "flows.py", "artifacts/__init__.py"):
            (self.folder / own).write_text("raise SystemExit('the user\\'s own module was imported')")
        (self.folder / "model").symlink_to(model)
        (self.folder / "recipe.yaml").write_text(RECIPE)
        for name, numbers in [("train", range(10, 60)), ("test", range(60, 90))]:
            write_rows(self.folder / f"{name}.jsonl", [{"question": f"say {n}", "answer": 7} for n in numbers])
        self.workspace.mkdir()
        (self.workspace / "images").symlink_to(IMAGES)
        self.prefect_port, self.mlflow_port = free_ports(2)
        self.environment = os.environ | {
            "REPRISE_HOME": str(self.workspace),
            "REPRISE_PREFECT_PORT": str(self.prefect_port),
            "REPRISE_MLFLOW_PORT": str(self.mlflow_port),
            "PREFECT_HOME": str(root / "prefect-home"),
        }

    def use_reward(self, name):
        (self.folder / "recipe.yaml").write_text(re.sub("reward: .*", f"reward: {{name: '{name}'}}", RECIPE))

    def mlflow_client(self):
        from mlflow import MlflowClient

        password = Services(Workspace(self.workspace)).password(MLFLOW)
        url = f"http://anyone:{password}@127.0.0.1:{self.mlflow_port}"
        return MlflowClient(url, url)

    def start(self, program, *arguments, **variables):
        self.commands += 1
        out, err = self.root / f"{self.commands}.out", self.root / f"{self.commands}.err"
        with out.open("w") as stdout, err.open("w") as stderr:
            process = subprocess.Popen(
                [self.programs / program, *arguments],
                cwd=self.folder,
                env=self.environment | variables,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        return Started(process, out, err)

    def reprise(self, *arguments, **variables):
        return self.start("reprise", *arguments, **variables).wait()

    def succeeds(self, *arguments, **variables):
        ended = self.reprise(*arguments, "--json", **variables)
        assert ended.code == 0, ended.err
        return ended.json

    def start_deployment(self, name, **parameters):
        """Gives the flow run's id."""
        words = [word for key, value in parameters.items() for word in ("-p", f"{key}={json.dumps(value)}")]
        ended = self.start("prefect", "deployment", "run", name, *words).wait()
        assert ended.code == 0, ended.out + ended.err
        return re.search(r"UUID: (\S+)", ended.out)[1]

    def flow_run(self, flow_run_id):
        return self.prefect_api("/flow_runs/filter", flow_runs={"id": {"any_": [flow_run_id]}})[0]

    def ending_of(self, flow_run_id, count=1):
        """The name of its final state, in that attempt."""

        def ended():
            found = self.flow_run(flow_run_id)
            return found["run_count"] >= count and found["state_type"] in ENDS and found["state_name"]

        return eventually(ended, seconds=400, pause=1)

    def record(self, flow_run_id):
        """Without a command, since tests wait on it."""
        folder = self.workspace / "runs" / flow_run_id[-12:]
        return Run.open(folder).summary() if (folder / "run.json").exists() else {"step": 0, "stages": {}}

    def prefect_api(self, route, **body):
        name, _, password = (self.workspace / "services/prefect-password").read_text().partition(":")
        url = f"http://127.0.0.1:{self.prefect_port}/api{route}"
        return httpx.post(url, json=body, auth=(name, password), trust_env=False).raise_for_status().json()
