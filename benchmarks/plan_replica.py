"""Holds the plan of one replica against the memory that its processes take, with the demo's model on the CPU.

Run it with the engines' Python, and PYTHONPATH=$PWD/src. Prints a line of JSON.
"""

import argparse
import asyncio
import json
import tempfile
from pathlib import Path

import psutil
from tensor_memory import recipe_for

from reprise.artifacts.files.model_files import locate_model
from reprise.engines.inference.backends import GENERATORS
from reprise.engines.inference.base import GeneratorSettings, Sampling
from reprise.engines.planning.generator import generator_footprint
from reprise.engines.planning.job import Job
from reprise.engines.planning.plan import PROCESS_BYTES
from reprise.engines.system.concurrency import together
from reprise.engines.system.processes import LOOPBACK

CACHE_TOKENS = 65536

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=GENERATORS)
    name, model = parser.parse_args().backend, locate_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    job = Job.of(recipe_for(model, f"rollout.backend={name} rollout.cache_tokens={CACHE_TOKENS}"))
    with tempfile.TemporaryDirectory() as scratch:
        log = Path(scratch, "server.log")
        settings = GeneratorSettings(model, "cpu", "float32", 1024, CACHE_TOKENS, 1, 240, log, backend=name)
        server = GENERATORS[name].server(settings, LOOPBACK)
        try:
            generator, sampling = GENERATORS[name].client(server.wait_until_ready(), settings), Sampling(8, 1.0, ())
            prompts = [list(range(first, first + 24)) for first in range(1000, 1032)]
            asyncio.run(together(generator.complete(prompt, sampling, prompt[0]) for prompt in prompts))
            process = psutil.Process(server.process.pid)
            measured = sum(each.memory_full_info().pss for each in [process, *process.children(recursive=True)])
        finally:
            server.stop()
    tensors = generator_footprint(job, 1).peak
    sizes = {"tensors_mib": tensors, "with_processes_mib": tensors + 2 * PROCESS_BYTES, "measured_mib": measured}
    print(json.dumps({name: size >> 20 for name, size in sizes.items()}))
