"""Holds `reprise plan` against real ranks on the CPU, and its parameter counts against transformers.

Run it with the engines' Python, and PYTHONPATH=$PWD/src. Prints a line of JSON for each case, and fails if one is off.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

from plan_cases import Model, drawn, fixed
from tensor_memory import estimated_and_measured, recipe_for

from reprise.engines.accelerators import host_accelerator
from reprise.engines.models.param_count import count_parameters
from reprise.engines.planning.plan import MARGIN


def built(config: Any) -> Any:
    from reprise.engines.models.hugging_face import model_class

    return model_class(config).from_config(config)


def counts(folder: Path) -> Iterator[dict[str, Any]]:
    import torch
    from transformers import AutoConfig

    for model in sorted(file.parent for file in folder.glob("*/config.json")):
        with torch.device("meta"):
            expected = sum(each.numel() for each in built(AutoConfig.from_pretrained(model)).parameters())
        counted = count_parameters(model).parameters
        yield {"model": model.name, "counted": counted, "transformers": expected, "agrees": counted == expected}


def peaks(cases: Iterable[tuple[Model, str]]) -> Iterator[dict[str, Any]]:
    """Of a pipeline's stages, the one with the largest error is given."""
    import torch
    from transformers import AutoConfig

    for backend in ("megatron", "fsdp"):  # once, for all the ranks that are forked
        import_module(f"reprise.engines.trainers.{backend}.ranks")
    for (kind, config), overrides in cases:
        with tempfile.TemporaryDirectory() as scratch:
            torch.manual_seed(0)
            built(AutoConfig.for_model(kind, **config)).save_pretrained(folder := Path(scratch))
            case = {"model": kind, "parameters": count_parameters(folder).parameters, "overrides": overrides}
            pairs = estimated_and_measured(recipe_for(folder, overrides), multiprocessing.get_context("fork"))
        estimated, measured = max(pairs, key=lambda pair: abs(pair[0] / pair[1] - 1))
        sizes = {"estimated_mib": round(estimated / 2**20, 1), "measured_mib": round(measured / 2**20, 1)}
        error = estimated / measured - 1
        yield {**case, **sizes, "error": round(error, 3), "agrees": abs(error) <= MARGIN}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("--configs", type=Path, help="A folder of models' folders, whose parameters are counted.")
    what.add_argument("--fixed", action="store_true", help="The cases that shaped the formulas.")
    what.add_argument("--seed", type=int, help="Draws models, layouts and settings.")
    parser.add_argument("--count", type=int, default=16, help="Of drawn cases.")
    arguments, host = parser.parse_args(), host_accelerator()
    os.environ.update(host.environment(busy_processes=os.cpu_count() or 1), GLOO_SOCKET_IFNAME="lo")
    host.prepare_megatron({})
    cases = fixed() if arguments.fixed else drawn(arguments.seed, arguments.count)
    agreements = []
    for result in counts(arguments.configs) if arguments.configs else peaks(cases):
        print(json.dumps(result), flush=True)
        agreements.append(result["agrees"])
    sys.exit(0 if agreements and all(agreements) else "The plan is off, or nothing was compared.")
