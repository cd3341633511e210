"""A user at a terminal, with a workspace, ports and a Prefect home of their own."""

import json
import os
import re
import subprocess
import sys
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from unittest.mock import patch

import httpx
import psutil

from reprise.artifacts.store.runs import Run
from reprise.artifacts.store.workspace import Workspace
from reprise.engines.system.processes import end_processes
from reprise.flows.cli import _execute
from reprise.flows.servers.local import MLFLOW, Services
from tests.engine_pytest import IMAGES
from tests.files import write_rows
from tests.flows.records import files_with
from tests.watching import descendants, eventually, free_ports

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
rollout: {{prompts: 4, samples: 16, max_new_tokens: 3, cache_tokens: 2048, max_staleness: 1}}
pool: {{timeout_seconds: 300}}
promote: {{brevity_counts: true}}
eval:
  sets: [{{path: test.jsonl}}]
"""
# SFT teaches the form, with answers that are mostly wrong. Only RL is told which one is right.
# At three times its learning rate, RL now and then overshoots and collapses.
PHASED_STEPS = 20
PHASED_RECIPE = f"""
model: {{path: model, precision: float32}}
data: {{train: {{path: train.jsonl}}}}
reward: {{name: exact}}
rollout: {{prompts: 4, samples: 16, max_new_tokens: 3, cache_tokens: 2048, max_staleness: 1}}
phases:
  - name: sft
    algorithm: {{name: sft}}
    data: {{train: {{path: shown.jsonl}}, conflicts: keep}}
    train: {{epochs: 12, optimizer: {{learning_rate: 0.01}}}}
  - name: rl
    train: {{steps: {PHASED_STEPS}, optimizer: {{learning_rate: 0.001}}}}
    validation: {{sets: [{{path: validation.jsonl}}]}}
pool: {{timeout_seconds: 300}}
eval: {{sets: [{{path: test.jsonl}}]}}
promote: {{name: phased, brevity_counts: true}}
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

    def use_phases(self):
        (self.folder / "recipe.yaml").write_text(PHASED_RECIPE)
        shown = [{"question": f"say {n}", "answer": answer} for n in range(10, 26) for answer in (7, 8, 8, 8)]
        write_rows(self.folder / "shown.jsonl", shown)
        write_rows(self.folder / "validation.jsonl", [{"question": f"say {n}", "answer": 7} for n in range(10)])

    @contextmanager
    def servers(self, *secrets):
        """From `reprise up` to `reprise down`, which must leave no process, no profile and no secret in a file."""
        try:
            self.urls = self.succeeds("up")
            yield self
            self.succeeds("down")
            assert descendants() == []
        finally:
            end_processes(psutil.Process().children(), patience=20)
        assert "reprise" not in (self.root / "prefect-home/profiles.toml").read_text()
        passwords = [self.workspace / f"services/{name}-password" for name in ("prefect", "mlflow")]
        assert [each.stat().st_mode & 0o077 for each in (self.workspace, *passwords)] == [0, 0, 0]
        for secret in (*secrets, *(each.read_text() for each in passwords)):
            assert files_with(secret, self.root, but=passwords) == []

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

    def call(self, *arguments, **variables):
        """As `reprise`, in this process, which saves the imports. Not for commands that use Prefect."""
        with patch.dict(os.environ, self.environment | variables), chdir(self.folder):
            outcome = _execute([str(each) for each in arguments])
        out = json.dumps(outcome.data) if "--json" in arguments else outcome.text
        return Ended(outcome.exit_code, out, outcome.problem or "")

    def runs(self):
        """Their summaries, oldest first."""
        return Workspace(self.workspace).summaries()[0][::-1]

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

    def set_state(self, flow_run_id, kind):
        """As the buttons Cancel (CANCELLING) and Retry (SCHEDULED) do."""
        retry = {"state": {"type": kind, "name": "AwaitingRetry"}, "force": True}
        self.prefect_api(
            f"/flow_runs/{flow_run_id}/set_state", **(retry if kind == "SCHEDULED" else {"state": {"type": kind}})
        )

    def ending_of(self, flow_run_id, count=1):
        """The name of its final state, in that attempt."""

        def ended():
            found = self.flow_run(flow_run_id)
            return found["run_count"] >= count and found["state_type"] in ENDS and found["state_name"]

        return eventually(ended, seconds=600, pause=1)

    def record(self, flow_run_id):
        """Without a command, since tests wait on it."""
        folder = self.workspace / "runs" / flow_run_id[-12:]
        return Run.open(folder).summary() if (folder / "run.json").exists() else {"step": 0, "stages": {}}

    def prefect_api(self, route, **body):
        name, _, password = (self.workspace / "services/prefect-password").read_text().partition(":")
        url = f"http://127.0.0.1:{self.prefect_port}/api{route}"
        return self._http.post(url, json=body, auth=(name, password)).raise_for_status().json()

    @cached_property
    def _http(self):
        return httpx.Client(trust_env=False, timeout=60, limits=httpx.Limits(max_keepalive_connections=0))
