"""The convert job: writes a checkpoint as a Hugging Face folder, and verifies it."""

import shutil
from pathlib import Path

from reprise.artifacts.errors import EngineError
from reprise.artifacts.files.disk import describe_room
from reprise.artifacts.files.tensor_files import TensorType, stored_tensors
from reprise.artifacts.formats.checkpoints import Checkpoint, CheckpointState
from reprise.artifacts.formats.jobs import Attempt, ConvertJob
from reprise.artifacts.formats.outputs import Exported
from reprise.engines.accelerators import find_accelerator
from reprise.engines.conversion.directions import to_hugging_face
from reprise.engines.conversion.proof import fits_in_memory, transformers_logprobs
from reprise.engines.inference.base import GeneratorSettings
from reprise.engines.jobs.entry import run_job
from reprise.engines.models.probes import require_agreement
from reprise.engines.trainers.backends import backend_that_wrote

_CACHE_TOKENS = 1024


async def convert(job: ConvertJob, attempt: Attempt) -> Exported:
    state, folder = Checkpoint.open(job.checkpoint).state, job.output / "model"
    tensors = stored_tensors(job.model.folder).values()
    size = sum(TensorType(tensor.shape, state.precision).bytes for tensor in tensors)
    shutil.rmtree(folder, ignore_errors=True)
    find_accelerator(job.pool.accelerator).prepare_transformers()
    try:
        # Rounding to the starting model's precision could undo small updates, so the trained one stays.
        to_hugging_face(job.checkpoint, folder, job.model.folder)
    except OSError as error:
        shutil.rmtree(folder, ignore_errors=True)
        raise EngineError(f"The export could not be written: {error.strerror}. {describe_room(folder, size)}") from None

    checker = job.convert.check_with
    if checker == "auto":
        checker = "transformers" if fits_in_memory(size) else "generator"
    attempt.events.progress(f"checking the export with {'the generator' if checker == 'generator' else checker}")
    backend_that_wrote(job.checkpoint).verify_export(folder, state)
    if checker == "transformers":
        logprobs = transformers_logprobs(folder, state.probe.token_ids)
    else:
        logprobs = await _generator_logprobs(job, attempt, folder, state)
    written = stored_tensors(folder)
    return Exported(
        folder=folder.name,
        tensors=len(written),
        bytes=sum(tensor.bytes for tensor in written.values()),
        checked_with=checker,
        logprob_error=require_agreement(state.probe, logprobs, state.precision, "The export"),
    )


async def _generator_logprobs(job: ConvertJob, attempt: Attempt, folder: Path, state: CheckpointState) -> list[float]:
    from reprise.engines.jobs.actors import on_devices
    from reprise.engines.jobs.replicas import running_generator

    settings = GeneratorSettings(
        model=folder,
        accelerator=job.pool.accelerator,
        precision=state.precision,
        context_tokens=len(state.probe.token_ids),
        cache_tokens=_CACHE_TOKENS,
        busy_processes=job.generator_devices,
        timeout_seconds=job.pool.timeout_seconds,
        log=attempt.folder / "generator.log",
        tensor=job.generator_devices,
        backend=job.generator,
    )
    async with running_generator(settings, on_devices(job.pool, settings.tensor)) as generator:
        return await generator.logprobs(state.probe.token_ids)


if __name__ == "__main__":
    run_job(ConvertJob, convert)
