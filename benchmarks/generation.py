"""Generated tokens a second at batch 32 on a CPU: our SGLang, transformers and llama.cpp, in turn.

Run it with the engines' Python, and PYTHONPATH=$PWD/src. Reading the prompts is part of the time.
"""

import argparse
import asyncio
import json
import os
import random
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from engine_variables import restart_as_an_engine

from reprise.artifacts.files.model_files import locate_model
from reprise.engines.accelerators import find_accelerator
from reprise.engines.inference.base import GeneratorSettings, Sampling
from reprise.engines.inference.sglang.client import SglangGenerator
from reprise.engines.inference.sglang.server import SglangServer
from reprise.engines.models.config import read_family_config
from reprise.engines.system.concurrency import together
from reprise.engines.system.processes import LOOPBACK
from reprise.engines.trainers.ops.peak_rate import peak_rate

CPU = find_accelerator("cpu")
GROUPS, SAMPLES, PROMPT_TOKENS = 4, 8, 48
Timed = Callable[[int], float]
"""From the length of each response to the seconds for all."""


def new_prompts() -> list[list[int]]:
    """So that no run finds the one before in its cache."""
    return [random.choices(range(1000, 20000), k=PROMPT_TOKENS) for _ in range(GROUPS)]


def with_sglang(generator: SglangGenerator, loop: asyncio.AbstractEventLoop) -> Timed:
    async def group(prompt: list[int], length: int) -> None:
        await generator.prefill(prompt)
        responses = await together(
            generator.complete(prompt, Sampling(length, 1.0, ()), seed) for seed in range(SAMPLES)
        )
        assert all(len(each.token_ids) == length for each in responses)

    def timed(length: int) -> float:
        start = time.perf_counter()
        loop.run_until_complete(together(group(prompt, length) for prompt in new_prompts()))
        return time.perf_counter() - start

    return timed


def with_transformers(folder: Path, precision: str) -> Timed:
    CPU.prepare_transformers()
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=precision)

    def timed(length: int) -> float:
        prompts, start = torch.tensor(new_prompts()).repeat_interleave(SAMPLES, 0), time.perf_counter()
        model.generate(prompts, do_sample=True, top_k=0, max_new_tokens=length, min_new_tokens=length)
        return time.perf_counter() - start

    return timed


def with_llama_cpp(program: Path, file: Path, flash_attention: str) -> Timed:
    """To its advantage, all 32 share one prompt, and it does not sample."""

    def timed(length: int) -> float:
        batch, threads = GROUPS * SAMPLES, len(os.sched_getaffinity(0))
        options = f"-npp {PROMPT_TOKENS} -ntg {length} -npl {batch} -pps -c {batch * 512} -t {threads} -tb {threads}"
        command = [program, "-m", file, *options.split(), "-fa", flash_attention, "--output-format", "jsonl"]
        done = subprocess.run(command, check=True, capture_output=True, text=True)
        return next(json.loads(line)["t"] for line in done.stdout.splitlines() if line.startswith("{"))

    return timed


def write_gguf(folder: Path, precision: str, file: Path) -> None:
    """For timing alone: it has no tokenizer, and its heads are not in llama.cpp's order."""
    import gguf
    from safetensors.torch import load_file

    shape, writer = read_family_config(folder), gguf.GGUFWriter(file, "llama")
    writer.add_block_count(shape.layers)
    writer.add_context_length(shape.max_positions)
    writer.add_embedding_length(shape.hidden)
    writer.add_feed_forward_length(shape.intermediate)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_layer_norm_rms_eps(shape.norm_epsilon)
    writer.add_vocab_size(shape.vocabulary)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, shape.layers)
    for name, tensor in load_file(folder / "model.safetensors").items():
        kind = gguf.GGMLQuantizationType["BF16" if precision == "bfloat16" and tensor.dim() == 2 else "F32"]
        writer.add_tensor(
            names.get_name(name, [".weight"]), gguf.quantize(tensor.float().numpy(), kind), raw_dtype=kind
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main(arguments: argparse.Namespace, scratch: Path) -> None:
    import torch

    folder, precision = locate_model("HuggingFaceTB/SmolLM2-135M-Instruct"), arguments.precision
    # Without its stop token, every response has the full length.
    (model := scratch / "model").mkdir()
    (model / "model.safetensors").symlink_to(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"eos_token_id": None}))
    settings = GeneratorSettings(model, "cpu", precision, 1024, 16384, 1, 300, scratch / "server.log")
    server = SglangServer(settings, LOOPBACK)
    try:
        generator = SglangGenerator(server.wait_until_ready(), settings)
        ways = {"reprise": with_sglang(generator, asyncio.new_event_loop())}
        if arguments.llama_cpp:
            write_gguf(folder, precision, file := scratch / "model.gguf")
            ways["transformers"] = with_transformers(folder, precision)
            ways |= {f"llama.cpp -fa {fa}": with_llama_cpp(arguments.llama_cpp, file, fa) for fa in ("on", "off")}
        for way in ways.values():
            way(2)
        peak = peak_rate(CPU, getattr(torch, precision), seconds=3)
        for length in arguments.lengths:
            generator.take_work()
            rounds = [{name: way(length) for name, way in ways.items()} for _ in range(arguments.repeats)]
            rates = {name: [round(GROUPS * SAMPLES * length / each[name]) for each in rounds] for name in ways}
            ratios = {name: round(median(rates["reprise"]) / median(each), 2) for name, each in rates.items()}
            operations = generator.take_work().operations(read_family_config(folder))
            rate = operations / sum(each["reprise"] for each in rounds)
            limit = {"peak_gflops": round(peak / 1e9), "utilisation": round(rate / peak, 3)}
            print(json.dumps({"new_tokens": length, "tokens_per_second": rates, "ratios": ratios, **limit}), flush=True)
    finally:
        server.stop()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", type=Path, help="Its llama-batched-bench. Without it, only ours is measured.")
    parser.add_argument("--precision", default=CPU.fastest_precision())
    parser.add_argument("--lengths", type=int, nargs="+", default=[64, 256])
    parser.add_argument("--repeats", type=int, default=3)
    restart_as_an_engine("cpu")
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), Path(scratch))
