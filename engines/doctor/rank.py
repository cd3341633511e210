"""The examiner on one device. Its methods are the job's steps, in their order."""

from datetime import timedelta
from pathlib import Path

from reprise.artifacts.errors import InputError
from reprise.artifacts.formats.doctor import Check, DoctorJob, ExaminedDevice
from reprise.engines.accelerators import find_accelerator
from reprise.engines.doctor import machine, storage
from reprise.engines.system.transfer import Rendezvous


class DeviceChecker:
    def __init__(self, job: DoctorJob) -> None:
        self._job = job
        self._accelerator = find_accelerator(job.pool.accelerator)
        self._timeout = timedelta(seconds=job.pool.timeout_seconds)

    def check_node(self, reply: Path) -> tuple[list[Check], dict[str, str | None]]:
        job, installed = self._job, machine.installed_versions(self._job.known_good)
        checks = [
            *machine.check_versions(installed, job.known_good),
            *machine.check_host(job.workspace or job.shared.parent, self._accelerator),
            storage.answer_token(job.shared, job.token, reply),
        ]
        return [*checks, *([storage.check_model(job.model)] if job.model else [])], installed

    def check_device(self, leased: str) -> tuple[list[Check], ExaminedDevice | None]:
        """Before the device is taken, so that its free memory is what the run will find."""
        try:
            devices = {device.id: device for device in self._accelerator.detect()}
        except InputError as error:
            return [Check(name="device", state="failed", detail=str(error))], None
        if leased not in devices:
            detail = f"Ray offers device {leased}, but the node has {', '.join(devices)}. Give Ray the right count."
            return [Check(name="device", state="failed", detail=detail)], None
        device = devices[leased]
        return machine.check_device(device, self._accelerator, self._job.pool.device), machine.describe_device(device)

    def take_device(self, leased: str) -> list[str]:
        """Gives the names of the collective steps."""
        from reprise.engines.doctor.collectives import steps

        self._accelerator.take_device(leased)
        return steps(self._accelerator)

    def host_rendezvous(self, host: str) -> Rendezvous:
        from reprise.engines.system.process_groups import host_store

        self._store, rendezvous = host_store(
            host, self._job.devices, self._accelerator.collective_backend, self._timeout
        )
        return rendezvous

    def join(self, rendezvous: Rendezvous, rank: int) -> None:
        import torch.distributed as dist

        from reprise.engines.system.process_groups import reach_store

        store = reach_store(rendezvous, self._timeout) if rank else self._store
        dist.init_process_group(
            rendezvous.backend, store=store, rank=rank, world_size=rendezvous.size, timeout=self._timeout
        )

    def check_collective(self, name: str) -> tuple[Check, float | None]:
        from reprise.engines.doctor.collectives import check_step

        return check_step(name, self._accelerator)
