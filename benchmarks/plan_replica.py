"""Holds the plan of one SGLang replica against the memory that its processes take, with the demo's model on the CPU.

Run it with the engines' Python, and PYTHONPATH=$PWD/src. Prints a line of JSON.
"""

import asyncio
import json
import tempfile
from pathlib import Path

import psutil
from tensor_memory import recipe_for

from reprise.artifacts.model_files import locate_model
from reprise.engines.concurrency import together
from reprise.engines.generators.base import GeneratorSettings, Sampling
from reprise.engines.generators.sglang.client import SglangGenerator
from reprise.engines.generators.sglang.server import SglangServer
from reprise.engines.planning.generator import generator_footprint
from reprise.engines.planning.job import Job
from reprise.engines.planning.plan import PROCESS_BYTES
from reprise.engines.processes import LOOPBACK

if __name__ == "__main__":
    model = locate_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    job = Job.of(recipe_for(model, "rollout.cache_tokens=65536"))
    with tempfile.TemporaryDirectory() as scratch:
        cache, log = job.recipe.rollout.cache_tokens, Path(scratch, "server.log")
        server = SglangServer(
            settings := GeneratorSettings(model, "cpu", "float32", 1024, cache, 1, 240, log), LOOPBACK
        )
        try:
            generator, sampling = SglangGenerator(server.wait_until_ready(), settings), Sampling(8, 1.0, ())
            prompts = [list(range(first, first + 24)) for first in range(1000, 1032)]
            asyncio.run(together(generator.complete(prompt, sampling, prompt[0]) for prompt in prompts))
            process = psutil.Process(server.process.pid)
            measured = sum(each.memory_full_info().pss for each in [process, *process.children(recursive=True)])
        finally:
            server.stop()
    tensors = generator_footprint(job, 1).peak
    sizes = {"tensors_mib": tensors, "with_processes_mib": tensors + 2 * PROCESS_BYTES, "measured_mib": measured}
    print(json.dumps({name: size >> 20 for name, size in sizes.items()}))
