"""One rank of a real trainer, which makes the calls that it is sent."""

import gc
import json
import os
import sys

from reprise.engines.accelerators import find_accelerator

if "MINDSPEED_SETTINGS" in os.environ:
    os.environ.update(find_accelerator("cpu").environment(busy_processes=1024))
    from tests.engines.accelerators.without_ascend import make_the_cpu_an_npu

    make_the_cpu_an_npu(json.loads(os.environ["MINDSPEED_SETTINGS"]))
elif "megatron.core" not in sys.modules:  # else a device's rank has prepared it
    gc.set_threshold(50_000)  # the default takes a quarter of the time of the imports
    os.environ.update(find_accelerator("cpu").environment(busy_processes=1024))
    find_accelerator("cpu").prepare_megatron({})

import math
import pickle
import traceback
import warnings
from datetime import timedelta
from importlib import import_module
from unittest.mock import patch

import psutil
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from torch.utils._python_dispatch import TorchDispatchMode

from reprise.artifacts.errors import RepriseError
from reprise.artifacts.files.tensor_files import TensorType
from reprise.engines.models.hugging_face import write_model
from reprise.engines.trainers.backends import start_rank
from reprise.engines.trainers.megatron.model import forward_packed
from reprise.engines.trainers.micro_batches import PromptGroup, Response
from reprise.engines.trainers.ops import logprobs
from reprise.engines.trainers.ops.collectives import from_all_ranks
from reprise.engines.trainers.ops.packing import pack
from reprise.engines.trainers.worker import checkpointing
from reprise.engines.trainers.worker.ranks import RefWorkerRank, TrainerRank

# Once for all ranks, rather than in each after the fork.
for module in ("megatron.ranks", "fsdp.ranks"):
    import_module(f"reprise.engines.trainers.{module}")
for module in ("auto", "llama", "qwen3_5", "qwen3_5_moe"):
    import_module(f"transformers.models.{module}.modeling_{module}")
gc.freeze()
# So that tiny models have several chunks too.
type(find_accelerator("cpu")).logits_per_chunk = 2048


def _on_rank_0(sharded):
    return {name: each.cpu() for weight in sharded.weights for name, each in sharded.gather({0: [weight]}).items()}


class InspectedRefWorker(RefWorkerRank):
    def weights(self):
        return _on_rank_0(self._weights)


class Inspected(TrainerRank):
    def weights(self):
        return _on_rank_0(self.engine.weights)

    def export(self, folder):
        if weights := self.weights():
            types = {name: TensorType(tuple(each.shape), self._settings.precision) for name, each in weights.items()}
            write_model(types, iter(weights.values()), self._settings.model, folder)

    def bytes_held(self):
        """By every tensor of this process, but for random states and a kernel's mask. Copies on the host are none."""
        gc.collect()
        others = (torch.uint8, torch.bool)
        tensors = [each for each in gc.get_objects() if isinstance(each, torch.Tensor) and each.dtype not in others]
        tensors = [getattr(each, "_local_tensor", each) for each in tensors if not each.is_meta]
        on_the_host = {id(piece) for _, pieces in self.engine.offloader._freed for piece in pieces}
        tensors = [each for each in tensors if id(each) not in on_the_host]
        return sum({each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}.values())

    def group_timeouts(self):
        groups = dist.distributed_c10d._world.pg_map
        return [group._get_backend(torch.device("cpu")).options._timeout.total_seconds() for group in groups]

    def record_collectives(self):
        self._profile = torch.autograd.profiler.profile(record_shapes=True).__enter__()

    def collectives(self):
        """The type and the size of each tensor that any rank has put into one since `record_collectives`."""
        self._profile.__exit__(None, None, None)
        events = [each for each in self._profile.kineto_results.events() if each.name().startswith("gloo:")]
        own = {pair for each in events for pair in zip(each.dtypes(), map(math.prod, each.shapes()), strict=True)}
        return set().union(*from_all_ranks(own))

    def configs(self):
        chosen = self.engine.policy.config, self.engine._model.ddp_config
        return {name: value for each in chosen for name, value in vars(each).items() if not callable(value)}

    def child_processes(self):
        return [each.cmdline() for each in psutil.Process().children()]

    def save_on_a_full_host(self, folder):
        with (
            patch.multiple(checkpointing, available_memory=lambda: 1000, _FILE_BYTES=20_000),
            patch.object(checkpointing, "_copy_on_host", side_effect=AssertionError),
        ):
            self.begin_save(folder)

    def count_tokens(self):
        self._seen = []
        self.engine.policy.register_forward_pre_hook(
            lambda _, inputs: self._seen.append(getattr(inputs[0], "token_ids", inputs[0]).numel())
        )

    def tokens_seen(self):
        return sum(self._seen)

    def package_of_model(self):
        return type(self.engine.policy.model).__module__.partition(".")[0]

    def has_reference(self):
        return self.engine.reference is not None

    def first_choices(self, token_ids):
        """The most likely next token at each place, from the whole vocabulary."""
        policy, packed = self.engine.policy, pack([PromptGroup(token_ids[:1], [Response(token_ids[1:], 0)])], 1, "cpu")
        return (forward_packed(policy, packed)[:, 0] @ policy.output_weight.T).argmax(dim=1).tolist()

    def load_as_megatron_does(self, folder):
        policy, group = self.engine.policy, parallel_state.get_data_parallel_group(with_context_parallel=True)
        for parameter in policy.parameters():
            parameter.data.fill_(torch.nan)
        wanted = policy.sharded_state_dict(metadata={"dp_cp_group": group})
        policy.load_state_dict(dist_checkpointing.load(wanted, str(folder), strict="log_unexpected"), strict=False)

    def measured_scoring(self, tokens):
        """The shapes of the matrices that scoring makes, both ways, and of those kept for the backward pass."""
        hidden, weight = torch.randn(tokens, 7, requires_grad=True), torch.randn(128, 7, requires_grad=True)
        made, kept = set(), []

        class RecordingShapes(TorchDispatchMode):
            def __torch_dispatch__(self, function, _, arguments=(), options=None):
                result = function(*arguments, **options or {})
                made.add(tuple(getattr(result, "shape", ())))
                return result

        def keep(tensor):
            kept.append(tuple(tensor.shape))
            return tensor

        with RecordingShapes(), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            sum(logprobs.score_targets(hidden, weight, torch.arange(tokens) % 101, 101, 0.7, 2048)).sum().backward()
        return [[shape for shape in shapes if len(shape) == 2] for shapes in (made, kept)]


def _start(settings, role):
    worker = start_rank(settings, trains=role != "reference worker")
    worker.__class__ = Inspected if isinstance(worker, TrainerRank) else InspectedRefWorker
    return worker


def serve(connection, settings, store, rank, role):
    os.setsid()
    warnings.simplefilter("ignore")
    accelerator, timeout = find_accelerator(settings.accelerator), timedelta(seconds=settings.timeout_seconds)
    dist.init_process_group(
        accelerator.collective_backend, f"file://{store}", timeout, settings.train.parallel.ranks, rank
    )
    if role.startswith("MindSpeed-MM"):
        import_module("tests.engines.accelerators.without_ascend_mm").build_as_an_npu_does(fused="fused" in role)
    # A restart keeps the process groups.
    backend = import_module(f"reprise.engines.trainers.{settings.train.backend}.ranks")
    parallel = backend.init_parallel(settings)
    backend.init_parallel = lambda _: parallel
    worker = _start(settings, role)
    while True:
        method, arguments = pickle.loads(connection.recv_bytes())
        try:
            if method == "restart":
                worker, result = _start(*arguments, role), None
            else:
                result = getattr(worker, method)(*arguments)
        except RepriseError as error:
            result = error
        except Exception:
            result = AssertionError(traceback.format_exc(limit=-6))
        connection.send_bytes(pickle.dumps(result))
