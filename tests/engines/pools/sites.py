"""A workspace with an awkward name, its runs, and a job that reports what its processes were given."""

import json
from pathlib import Path

from reprise.artifacts.store.runs import Run, RunRecord
from reprise.flows.recipe_files import read_recipe
from tests.watching import eventually

AWKWARD = 'it\'s "a" $HOME ${USER} $(id) é'
REPORTER = """
import json, os, sys, time
import ray

def seen():
    return {"variables": dict(os.environ), "labels": ray.get_runtime_context().get_node_labels()}

@ray.remote
class Actor:
    def seen(self):
        import reporter  # only the job's path has it
        return reporter.seen()

if __name__ == "__main__":
    ray.init()
    options = {"runtime_env": {"env_vars": {"OWN": "the actor's"}}, **json.loads(sys.argv[2])}
    report = {"driver": seen(), "actor": ray.get(Actor.options(**options).remote().seen.remote())}
    with open(sys.argv[1], "w") as file:
        json.dump(report, file)
"""
UNTIL_TOLD = "import os, sys, time\nwhile not os.path.exists(sys.argv[1]): time.sleep(0.1)"


def new_run(workspace, name, *overrides):
    run = Run(workspace / "runs" / name, RunRecord(recipe=read_recipe("demo", overrides, Path.cwd())))
    run.save()
    return run


def report_of(pool, api, workspace, actor_options):
    code, log, report = workspace / "code", workspace / "job.log", workspace / "report.json"
    code.mkdir()
    (code / "reporter.py").write_text(REPORTER)
    pool.submit("report", ["-m", "reporter", str(report), json.dumps(actor_options)], code, log)
    eventually(lambda: api.status("report").ended)
    assert api.status("report").status == "SUCCEEDED", (api.status("report"), log.read_text())
    return json.loads(report.read_text())
