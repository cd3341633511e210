"""Runs the doctor from the control plane: describes its Ray job, submits it, and returns its report."""

import secrets
import shutil
from collections.abc import Callable
from pathlib import Path

from reprise.artifacts.errors import EngineError
from reprise.artifacts.files.model_files import locate_model, read_json, split_revision
from reprise.artifacts.formats.doctor import REPORT, DoctorJob, GeneratorCheck, KnownGood, Report
from reprise.artifacts.formats.jobs import Attempt
from reprise.artifacts.recipe.schema import Recipe
from reprise.engines.accelerators import host_accelerator
from reprise.engines.doctor.storage import check_replies, list_model, write_token
from reprise.engines.images.spec import spec_of
from reprise.engines.pools.jobs_api import JobsApi, JobTimeout
from reprise.engines.system.processes import last_error

_JOB_MODULE = "reprise.engines.jobs.doctor"
_USUAL_ARCHITECTURE = "Qwen3ForCausalLM"
_SPARE_SECONDS = 60


def doctor_job(recipe: Recipe, devices: int, model: Path | None, attempt: Attempt, workspace: Path) -> DoctorJob:
    """With `model`, every node also checks that it sees the files of that folder."""
    spec, is_built_here = spec_of(recipe), recipe.pool.is_local and not recipe.image.python
    return DoctorJob(
        pool=recipe.pool,
        devices=devices,
        known_good=KnownGood(versions=spec.versions, digest=spec.digest, exact=is_built_here),
        shared=attempt.folder / "shared",
        workspace=workspace,
        token=secrets.token_hex(8),
        model=list_model(model) if model else None,
        # Its imports would delay every run on a CPU, which has no kernel that could be wrong.
        precision=None if recipe.pool.accelerator == host_accelerator().name else recipe.model.precision,
    )


def with_engine_checks(job: DoctorJob, recipe: Recipe) -> DoctorJob:
    """For a doctor outside a run. In a run, the generator checks its class as it starts."""
    named = read_json(job.model.folder / "config.json").get("architectures") if job.model else None
    generator = GeneratorCheck(backend=recipe.rollout.backend, architecture=(named or [_USUAL_ARCHITECTURE])[0])
    return job.model_copy(update={"precision": recipe.model.precision, "generator": generator})


def model_on_disk(path: str) -> Path | None:
    """The folder of `model.path`. None for a model of the hub that has not been downloaded."""
    if Path(path).is_absolute():
        return locate_model(path)
    from huggingface_hub import try_to_load_from_cache

    name, revision = split_revision(path)
    try:
        cached = try_to_load_from_cache(name, "config.json", revision=revision)
    except ValueError:
        return None
    return Path(cached).parent if isinstance(cached, str) else None


def run_doctor(
    job: DoctorJob, attempt: Attempt, api: JobsApi, job_id: str, submit: Callable[[str, str, Attempt], None]
) -> Report:
    """Returns the report, and stores it in the attempt's folder. Raises EngineError if the job gives none."""
    job.write(attempt.spec)
    write_token(job.shared, job.token)
    try:
        submit(job_id, _JOB_MODULE, attempt)
        found = _wait(job, attempt, api, job_id)
        report = found.model_copy(update={"checks": [*found.checks, *check_replies(found.replies, job.token)]})
    finally:
        shutil.rmtree(job.shared, ignore_errors=True)
    report.write(attempt.folder / REPORT)
    return report


def _wait(job: DoctorJob, attempt: Attempt, api: JobsApi, job_id: str) -> Report:
    # Each step of the job has its own timeout. This one is for the job as a whole.
    seconds = 3 * job.pool.timeout_seconds + _SPARE_SECONDS
    try:
        status = api.wait(job_id, seconds)
    except JobTimeout:
        api.stop(job_id)
        raise EngineError(f"The health checks of the pool did not end in {seconds} s.", attempt.log) from None

    for event in attempt.events.read_new():
        if event.kind == "result":
            return Report.model_validate(event.values)
        if event.kind == "error":
            raise EngineError(f"The pool could not be checked: {event.message}", event.log or attempt.log)
    ray_says = " ".join(status.message.split())[:500] if status else "Ray has lost the job."
    if not attempt.log.exists():
        raise EngineError(
            f"The pool's head node does not seem to see the workspace: its job wrote nothing in {attempt.folder}. "
            f"Mount the same storage at the same path on every node. {ray_says}"
        )
    raise EngineError(f"The health checks ended without a result. {ray_says} {last_error(attempt.log)}", attempt.log)
