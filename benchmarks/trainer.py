"""The trainer alone, on any host with torch and Megatron-core: PYTHONPATH=src python benchmarks/trainer.py

Prints a line of JSON for its agreement with the CPU in float32, and one for the speed of each way to make a step.
"""

import argparse
import json
import multiprocessing
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median
from typing import Any

from bare_trainer import GRPO, BareTrainer, Sample, random_batch, whole_step, write_config
from engine_variables import restart_as_an_engine

from reprise.engines.rl.methods import Method
from reprise.engines.trainers.micro_batches import prompt_groups

# For a log-probability on average, and for the gradient's norm, relatively.
TOLERANCES = {"float32": (1e-4, 1e-3), "bfloat16": (0.05, 0.1)}
GAINS = ("no_prompt_logits", "shared_prompts", "no_idle_responses", "no_old_pass")


class _EveryResponse(Method):
    needs_every_response = True


def step(trainer: BareTrainer, batch: list[Sample], gains: set[str]) -> dict[str, float]:
    """Without a gain, the trainer is made to do the work that the gain saves."""
    from reprise.engines.trainers.worker.learner import Learner

    trainer.train.share_prompts = "shared_prompts" in gains
    if "no_prompt_logits" not in gains:
        batch = list(map(_all_as_response, batch))
    if "no_old_pass" not in gains:
        trainer.engine.score(prompt_groups(batch, range(len(batch))), sum(len(each.logprobs) for each in batch))
    method = GRPO if "no_idle_responses" in gains else _EveryResponse(**vars(GRPO))
    return whole_step(Learner(trainer.engine, method, trainer.train), batch)


def _all_as_response(sample: Sample) -> Sample:
    first, *rest = sample.prompt_ids + sample.response_ids
    return replace(sample, prompt_ids=[first], response_ids=rest, logprobs=[0.0] * len(rest))


def results_of(trainer: BareTrainer, shared: bool) -> tuple[list[float], float]:
    """Log-probabilities and the gradient's norm, on a small batch. The weights stay as they are."""
    batch, optimizer = random_batch(trainer.model_config.vocabulary, 2, 4, 24, 8), trainer.train.optimizer
    trainer.train.share_prompts, rate, optimizer.learning_rate = shared, optimizer.learning_rate, 0.0
    logprobs = trainer.engine.score(prompt_groups(batch, range(len(batch))), sum(len(each.logprobs) for each in batch))
    norm = whole_step(trainer.learner, batch)["grad_norm"]
    optimizer.learning_rate = rate
    return logprobs.tolist(), norm


def on_the_cpu(model: Path) -> tuple[list[float], float]:
    return results_of(BareTrainer(model, "cpu", "float32", 1024), shared=False)


def parity(trainer: BareTrainer, expected: tuple[list[float], float], shared: bool) -> dict[str, Any]:
    logprobs, norm = results_of(trainer, shared)
    errors = fmean(abs(a - b) for a, b in zip(logprobs, expected[0], strict=True)), abs(norm / expected[1] - 1)
    agrees = all(error < most for error, most in zip(errors, TOLERANCES[trainer.precision], strict=True))
    return {"shared_prompts": shared, "logprob_error": errors[0], "grad_norm_error": errors[1], "agrees": agrees}


def timed(trainer: BareTrainer, work: Callable[[], object]) -> tuple[float, int]:
    before, start = trainer.engine.operations, time.perf_counter()
    work()
    trainer.accelerator.synchronize()
    return time.perf_counter() - start, trainer.engine.operations - before


def profile_of(work: Callable[[], object]) -> dict[str, float]:
    """The shares of the host's time in torch, of the operators that take most."""
    import torch

    with torch.autograd.profiler.profile() as profile:
        work()
    times = Counter({each.key: each.self_cpu_time_total for each in profile.key_averages()})
    return {name: round(spent / times.total(), 3) for name, spent in times.most_common(12)}


def ways_of(arguments: argparse.Namespace) -> dict[str, set[str]]:
    if not arguments.each_gain:
        return {"unshared": set(GAINS) - {"shared_prompts"}, "all": set(GAINS)}
    alone = {gain: {gain} for gain in GAINS}
    alone["shared_prompts"].add("no_prompt_logits")  # a shared prompt has no logits of each response's own
    return {"plain": set(), **alone, "all": set(GAINS)}


def main(arguments: argparse.Namespace, model: Path) -> bool:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other_process:
        expected = other_process.submit(on_the_cpu, model).result()
    trainer = BareTrainer(model, arguments.accelerator, arguments.precision, arguments.micro_batch_tokens)
    parities = [parity(trainer, expected, shared) for shared in (False, True)]
    layers = "the vendor's" if trainer.accelerator.has_transformer_engine else "Megatron's own"
    print(json.dumps({"precision": trainer.precision, "layers": layers, "parity": parities}), flush=True)

    sizes = arguments.prompts, arguments.samples, arguments.prompt_tokens, arguments.response_tokens
    batch = [
        replace(each, reward=0.0) if arguments.each_gain and each.group % 2 else each
        for each in random_batch(trainer.model_config.vocabulary, *sizes)
    ]
    ways, peak = ways_of(arguments), trainer.peak_rate()
    step(trainer, batch, set(GAINS))
    rounds = [
        {name: timed(trainer, lambda gains=gains: step(trainer, batch, gains)) for name, gains in ways.items()}
        for _ in range(arguments.repeats)
    ]
    peak, tokens = max(peak, trainer.peak_rate()), sum(len(each.prompt_ids + each.response_ids) for each in batch)
    seconds = {name: [each[name][0] for each in rounds] for name in ways}
    for name, times in seconds.items():
        figures = {
            "seconds": [round(each, 3) for each in times],
            "tokens_per_second": round(tokens / median(times)),
            "gain": round(median(seconds[next(iter(ways))]) / median(times), 2),
            "utilisation": round(rounds[0][name][1] / median(times) / peak, 3),
            "peak_gflops": round(peak / 1e9),
        }
        print(json.dumps({"way": name, **figures}))
    if arguments.profile:
        print(json.dumps({"profile": profile_of(lambda: step(trainer, batch, set(GAINS)))}))
    return all(each["agrees"] for each in parities)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accelerator", default="cpu")
    parser.add_argument("--precision", choices=TOLERANCES, help="The default is the accelerator's fastest.")
    parser.add_argument("--config", type=Path, help="A model's config.json. The default is SmolLM2-135M's shape.")
    parser.add_argument("--prompts", type=int, default=4)
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--response-tokens", type=int, default=48)
    parser.add_argument("--micro-batch-tokens", type=int, default=2048)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--each-gain", action="store_true", help="Each saving alone. Half the groups get equal rewards."
    )
    parser.add_argument("--profile", action="store_true")
    arguments = parser.parse_args()
    restart_as_an_engine(arguments.accelerator)
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(0 if main(arguments, write_config(Path(folder), arguments.config)) else "It differs from the CPU.")
