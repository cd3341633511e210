"""A plug-in accelerator for a whole run. Its chips compute as a CPU does, but Ray counts and numbers them."""

import os
from dataclasses import replace

from reprise.engines.accelerators.base import Accelerator
from reprise.engines.accelerators.cpu.accelerator import Cpu


class Chip(Cpu):
    name = "chip"
    ray_resource = "NPU"
    visible_devices_variable = "CHIP_VISIBLE_DEVICES"
    local_devices = Accelerator.local_devices

    def detect(self):
        (cpu,) = super().detect()
        return [replace(cpu, id=str(number)) for number in range(4)]

    def take_device(self, device):
        self._note(f"rank {self.ordinal_of(device)}")

    def sglang_environment(self, ranks):
        self._note(f"generator {os.environ[self.visible_devices_variable]}")
        return super().sglang_environment(ranks)

    def _note(self, line):
        with open(os.environ["CHIP_NOTES"], "a") as notes:  # noqa: PTH123
            print(line, file=notes)
