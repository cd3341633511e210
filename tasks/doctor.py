"""The pool stage's examination of the leased devices, before any job uses them."""

import secrets
from typing import TYPE_CHECKING

from reprise.artifacts.errors import EngineError
from reprise.artifacts.jobs import Attempt
from reprise.engines.doctor.examination import REPORT, doctor_job, examine, model_on_disk
from reprise.tasks.progress import warn

if TYPE_CHECKING:
    from reprise.tasks.pool import Pool


def examine_pool(stage: "Pool") -> None:
    """Raises EngineError if a check fails."""
    run, recipe = stage.context.run.id, stage.recipe
    live = stage.api.live_jobs()  # of a flow that crashed
    if any(not job_id.startswith(f"{run}-doctor-") for job_id in live):
        stage.say("not examined again, since a job of this run still holds the devices")
        return
    stage.api.end(live)

    attempt = Attempt.numbered(stage.logs, Attempt.count(stage.logs) + 1)
    job = doctor_job(recipe, stage.devices, model_on_disk(recipe.model.path), attempt)
    job.workspace = stage.context.workspace.root
    report = examine(job, attempt, stage.api, f"{run}-doctor-{secrets.token_hex(4)}", stage.submit)

    stage.tracked.log_file(attempt.folder / REPORT)
    speeds = {f"bandwidth/{name.replace('(', '').rstrip(')')}": speed for name, speed in report.bandwidth.items()}
    stage.tracked.log_metrics(speeds)
    for finding in report.findings("warning"):
        warn(stage.name, finding)
    if failures := report.findings("failed"):
        raise EngineError("\n  ".join(["The pool failed its examination:", *failures]), attempt.folder / REPORT)
    nodes = len({device.node for device in report.devices})
    speed = f", all-reduce at {report.bandwidth['all-reduce']} GB/s" if report.bandwidth else ""
    stage.say(f"no check failed on {len(report.devices)} device(s) of {nodes} node(s){speed}")
