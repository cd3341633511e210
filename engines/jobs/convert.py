"""The convert job: writes a checkpoint as a Hugging Face folder, and proves it with transformers."""

import shutil

from reprise.artifacts.checkpoints import Checkpoint
from reprise.artifacts.jobs import Attempt, ConvertJob
from reprise.artifacts.model_files import stored_shapes, weight_files
from reprise.artifacts.outputs import Exported
from reprise.engines.accelerators import find_accelerator
from reprise.engines.jobs.entry import run_job
from reprise.engines.models.hugging_face import transformers_logprobs, write_model
from reprise.engines.models.probes import require_agreement
from reprise.engines.models.shape import ModelShape
from reprise.engines.trainers.megatron.export import read_tensors


def convert(job: ConvertJob, attempt: Attempt) -> Exported:
    # A checkpoint's metadata holds Megatron's classes.
    find_accelerator(job.pool.accelerator).prepare_megatron()
    state = Checkpoint.open(job.checkpoint).state
    folder = job.output / "model"
    shutil.rmtree(folder, ignore_errors=True)
    # Rounding to the starting model's precision could undo small updates, so the trained one stays.
    write_model(
        read_tensors(job.checkpoint, ModelShape.read(job.model.folder)), job.model.folder, folder, state.precision
    )

    attempt.events.progress("checking the export with transformers")
    logprobs = transformers_logprobs(folder, state.probe.token_ids)
    return Exported(
        folder=folder.name,
        tensors=len(stored_shapes(folder)),
        bytes=sum(file.stat().st_size for file in weight_files(folder)),
        logprob_error=require_agreement(state.probe, logprobs, state.precision, "The export"),
    )


if __name__ == "__main__":
    run_job(ConvertJob, convert)
