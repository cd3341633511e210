"""Real ranks over gloo. They are forked from a process that has imported the engines, so they start at once."""

import asyncio
import multiprocessing
import os
import pickle
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from multiprocessing.connection import wait
from pathlib import Path

from reprise.artifacts.data.tokens.prompts import Prompt
from reprise.artifacts.recipe.sections.algorithm import Algorithm
from reprise.artifacts.recipe.sections.rollout import Rollout
from reprise.artifacts.recipe.sections.train import Optimizer, Parallel, Train
from reprise.engines.accelerators import find_accelerator
from reprise.engines.orchestrator.batches import fine_tune, score_all, train_step
from reprise.engines.orchestrator.ranks import Started
from reprise.engines.rl.methods import Method
from reprise.engines.rollout.groups import in_groups
from reprise.engines.trainers.backends import prepare_backend
from reprise.engines.trainers.base import RefWorker, TrainerSettings

TEMPERATURE = 0.7
MAX_NEW_TOKENS = 15
SFT = {"name": "sft"}
# A large epsilon keeps rounding in tiny gradients from deciding their updates. The norm is low enough to clip.
OPTIMIZER = Optimizer(learning_rate=1e-2, epsilon=1e-3, weight_decay=0.1, max_grad_norm=0.2)
DEADLINE_SECONDS = 240

_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["tests.engines.trainers.rank"])


def _serve(*arguments, on=None):
    if on:
        _, settings, _, rank, _ = arguments
        accelerator = find_accelerator(settings.accelerator)
        os.environ.update(accelerator.environment(settings.train.parallel.ranks))
        accelerator.take_device(on[rank % len(on)].id)
        prepare_backend(settings)
    from tests.engines.trainers.rank import serve

    serve(*arguments)


def pickled(value):
    """A stored value that travels with its handle, since these ranks have no Ray."""
    return partial(pickle.loads, pickle.dumps(value))


def finished(work):
    """Also from within an event loop."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, work).result()


class Ranks:
    """Options are keys of `train` or of `train.parallel`. The block ends with kill -9."""

    def __init__(self, model, precision="float32", algorithm=None, optimizer=OPTIMIZER, role="trainer", **options):
        accelerator = options.pop("accelerator", None)
        self._sync_seconds = options.pop("sync_seconds", DEADLINE_SECONDS)
        # A device cannot be used after a fork.
        processes = multiprocessing.get_context("spawn") if accelerator else _PROCESSES
        devices = {"on": find_accelerator(accelerator).detect()} if accelerator else {}
        layout = Parallel(**{key: options.pop(key) for key in list(options) if key in Parallel.model_fields})
        if options.get("overlap_reduce", True) and "backend" not in options:
            options["raw"] = {"bucket_size": "5000", **options.get("raw", {})}  # so that there are several buckets
        self._fixed, self._options = (model, accelerator or "cpu", precision), {"parallel": layout, **options}
        self._holds_reference = role != "trainer without reference"
        self.size, self.hosts = layout.ranks, ["127.0.0.1"] * layout.ranks
        settings = self._settings(algorithm, optimizer)
        self._scratch = tempfile.TemporaryDirectory()
        self._pipes, self.processes = [], []
        for rank in range(layout.ranks):
            ours, theirs = _PROCESSES.Pipe()
            process = processes.Process(
                target=_serve, args=(theirs, settings, f"{self._scratch.name}/store", rank, role), kwargs=devices
            )
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self.processes.append(process)

    def restart(self, algorithm=None, optimizer=OPTIMIZER):
        """A new trainer, from the starting model, in the same processes. That is far quicker than new ranks."""
        self("restart", self._settings(algorithm, optimizer))

    def _settings(self, algorithm, optimizer):
        train = self.settings = Train(optimizer=optimizer, **self._options)
        method = Method.of(Algorithm(**algorithm or {}), Rollout(max_new_tokens=MAX_NEW_TOKENS))
        temperature = 1.0 if algorithm == SFT else TEMPERATURE
        settings = TrainerSettings(*self._fixed, train, method, temperature, 0, DEADLINE_SECONDS, self._sync_seconds)
        teacher = (algorithm or {}).get("teacher", {}).get("path")
        return replace(settings, holds_reference=self._holds_reference, teacher=teacher and Path(teacher))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()
        self._scratch.cleanup()

    def __call__(self, method, *arguments):
        return self.each(method, [arguments] * len(self._pipes))[0]

    def each(self, method, arguments_of_each):
        for pipe, arguments in zip(self._pipes, arguments_of_each, strict=True):
            pipe.send_bytes(pickle.dumps((method, arguments)))
        results = {}
        while waiting := [pipe for pipe in self._pipes if pipe not in results]:
            ready = wait(waiting, DEADLINE_SECONDS)
            assert ready, f"`{method}` hangs"
            results[ready[0]] = result = pickle.loads(ready[0].recv_bytes())
            if isinstance(result, Exception):
                raise result  # at once, as Ray does, since the others may be waiting for that rank
        return [results[pipe] for pipe in self._pipes]

    async def call(self, method, *arguments):
        return await asyncio.to_thread(self, method.__name__, *arguments)

    @cached_property
    def data_ranks(self):
        return self.each("data_rank", [()] * len(self._pipes))

    async def call_each(self, method, shares, *arguments):
        return self._of_each_copy(method, shares, arguments)

    def start_each(self, method, shares, *arguments):
        return Started(list(map(pickled, self._of_each_copy(method, shares, arguments))), asyncio.sleep(0))

    def _of_each_copy(self, method, shares, arguments):
        results = self.each(method.__name__, [(shares[rank.copy], *arguments) for rank in self.data_ranks])
        found = {rank.copy: result for rank, result in zip(self.data_ranks, results, strict=True) if rank.reports}
        return [found[copy] for copy in range(len(shares))]

    def train(self, batches):
        return [
            finished(
                fine_tune(self, each) if isinstance(each[0], Prompt) else train_step(self, in_groups(each, pickled))
            )
            for each in batches
        ]

    def score(self, batch):
        """As a reference worker."""
        scores = finished(score_all(self, RefWorker.score, in_groups(batch, pickled), False))
        return [logprob for response in scores for logprob in response]
