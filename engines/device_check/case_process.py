"""Runs one case on a device, and stores each check as soon as it is made.

Usage: python -m reprise.engines.device_check.case_process FOLDER CASE DEVICE OVERRIDE...
"""

import asyncio
import sys
from collections.abc import Sequence
from pathlib import Path

from reprise.artifacts.formats.doctor import Check, Report
from reprise.engines.device_check.cases import DENSE, Expected, settings_of
from reprise.engines.device_check.generator import generator_checks
from reprise.engines.device_check.trainer import TrainerChecks, trainer_settings
from reprise.engines.doctor.attention import check_attention
from reprise.engines.planning.job import Job
from reprise.engines.trainers.backends import prepare_backend


def main(folder: Path, case: str, device: str, overrides: Sequence[str]) -> None:
    job, checks = Job.of(settings_of(case, folder, overrides)[0]), list[Check]()

    def note(check: Check, part: str = case) -> None:
        checks.append(check.model_copy(update={"name": f"{check.name} ({part})" if part else check.name}))
        Report(accelerator=job.accelerator.name, checks=checks).write(folder / f"{case}.json")

    async def check_generator() -> None:
        async for check in generator_checks(job, trainer_checks.trainer, device, folder):
            note(check, job.generator.server.title)

    job.accelerator.take_device(device)
    if case == DENSE:
        note(check_attention(job.accelerator, job.precision), part="")
    prepare_backend(trainer_settings(job))
    trainer_checks = TrainerChecks(job, Expected.read(folder / f"{case}.expected.json"))
    for check in trainer_checks.run():
        note(check)
    if case == DENSE:
        asyncio.run(check_generator())


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3], sys.argv[4:])
