"""Accelerators, added by entry point, that are the CPU with faults on the second of two nodes."""

import os
import signal
import sys
from pathlib import Path

import ray

from reprise.engines.accelerators.cpu.accelerator import Cpu
from reprise.engines.doctor import storage

HERE = Path(__file__).parent


def on_second_node():
    return ray.get_runtime_context().get_node_id() == max(node["NodeID"] for node in ray.nodes())


def in_second_worker():
    return ray.is_initialized() and ray.get_runtime_context().get_actor_id() and on_second_node()


class Lying(Cpu):
    """Has other storage under the same path, another SGLang, and an all-reduce that is one off in int8."""

    def __init__(self):
        super().__init__()
        storage.WAIT_SECONDS = 0
        os.chdir(HERE / ("own disk" if in_second_worker() else "shared disk"))
        if in_second_worker():
            sys.path.insert(0, str(HERE / "own disk"))

    def take_device(self, device):
        import torch
        import torch.distributed as dist

        def corrupting(tensor, real=dist.all_reduce):
            real(tensor)
            tensor[5] += tensor.dtype == torch.int8

        if on_second_node():
            dist.all_reduce = corrupting


class Freezing(Cpu):
    def take_device(self, device):
        import torch.distributed as dist

        if on_second_node():
            dist.broadcast = lambda *_: signal.pause()


class Unstartable(Cpu):
    def __init__(self):
        if in_second_worker():
            raise ModuleNotFoundError("No module named 'reprise'")
        super().__init__()
