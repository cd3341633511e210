"""Holds `reprise plan` against real ranks on the CPU, and its parameter counts against transformers.

Run it with the engines' Python, and PYTHONPATH=$PWD/src. Prints a line of JSON for each case, and fails if one is off.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

from plan_cases import DERIVED_ON, FSDP, HELD_OUT, MODELS
from tensor_memory import estimated_and_measured, recipe_for

from reprise.engines.accelerators import host_accelerator
from reprise.engines.planning.census import take_census
from reprise.engines.planning.plan import MARGIN

SETS = {"derived-on": DERIVED_ON, "held-out": HELD_OUT}


def built(config: Any) -> Any:
    from reprise.engines.models.hugging_face import model_class

    return model_class(config).from_config(config)


def counts(folder: Path) -> Iterator[dict[str, Any]]:
    import torch
    from transformers import AutoConfig

    for model in sorted(file.parent for file in folder.glob("*/config.json")):
        with torch.device("meta"):
            expected = sum(each.numel() for each in built(AutoConfig.from_pretrained(model)).parameters())
        counted = take_census(model).parameters
        yield {"model": model.name, "counted": counted, "transformers": expected, "agrees": counted == expected}


def peaks(cases: list[tuple[str, str]], scratch: Path) -> Iterator[dict[str, Any]]:
    """Of a pipeline's stages, the one with the largest error is given."""
    import torch
    from transformers import AutoConfig

    for backend in ("megatron", "fsdp"):  # once, for all the ranks that are forked
        import_module(f"reprise.engines.trainers.{backend}.ranks")
    for name, overrides in cases:
        if not (scratch / name).exists():
            torch.manual_seed(0)
            built(AutoConfig.for_model(MODELS[name][0], **MODELS[name][1])).save_pretrained(scratch / name)
        pairs = estimated_and_measured(recipe_for(scratch / name, overrides), multiprocessing.get_context("fork"))
        estimated, measured = max(pairs, key=lambda pair: abs(pair[0] / pair[1] - 1))
        sizes = {"estimated_mib": round(estimated / 2**20, 1), "measured_mib": round(measured / 2**20, 1)}
        error = round(estimated / measured - 1, 3)
        yield {"model": name, "overrides": overrides, **sizes, "error": error, "agrees": abs(error) <= MARGIN}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", choices=SETS, nargs="*", default=list(SETS))
    parser.add_argument("--backend", choices=["megatron", "fsdp"], help="The default is both.")
    parser.add_argument("--configs", type=Path, help="A folder of models' folders, whose parameters are counted.")
    arguments, host = parser.parse_args(), host_accelerator()
    os.environ.update(host.environment(busy_processes=os.cpu_count() or 1), GLOO_SOCKET_IFNAME="lo")
    host.prepare_megatron({})
    agreements = []
    with tempfile.TemporaryDirectory() as scratch:
        results = {"parameters": counts(arguments.configs)} if arguments.configs else {}
        for name in arguments.cases:
            cases = [each for each in SETS[name] if arguments.backend != ("megatron" if FSDP in each[1] else "fsdp")]
            results[name] = peaks(cases, Path(scratch))
        for name, result in ((name, result) for name, each in results.items() for result in each):
            print(json.dumps({"set": name, **result}), flush=True)
            agreements.append(result["agrees"])
    sys.exit(0 if agreements and all(agreements) else "The plan is off, or nothing was compared.")
