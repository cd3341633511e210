"""What all Ray actors of a job share: where they are put, and how their calls end."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from reprise.artifacts.errors import EngineError, RepriseError
from reprise.engines.accelerators import find_accelerator


def on_devices(accelerator: str, count: int) -> dict[str, Any]:
    """An actor's options, for that many free devices of any one node."""
    resources = {find_accelerator(accelerator).ray_resource: count}
    # Ray wants its two built-in resources by name.
    return {"num_cpus": resources.pop("CPU", 0), "num_gpus": resources.pop("GPU", 0), "resources": resources}


@contextmanager
def reserved(accelerator: str, sizes: Sequence[int], seconds: int) -> Iterator[list[dict[str, Any]]]:
    """The options of one actor for each size. Placed one by one, small ones could leave no node for a large one."""
    group = ray.util.placement_group([{find_accelerator(accelerator).ray_resource: size} for size in sizes])
    try:
        if not group.wait(seconds):
            raise EngineError(f"The pool had no room for actors with {list(sizes)} devices within {seconds} s.")
        yield [
            on_devices(accelerator, size) | {"scheduling_strategy": PlacementGroupSchedulingStrategy(group, bundle)}
            for bundle, size in enumerate(sizes)
        ]
    finally:
        ray.util.remove_placement_group(group)


async def results_of(calls: Sequence[Any], what: str, seconds: float) -> list[Any]:
    try:
        return await asyncio.wait_for(asyncio.gather(*calls), seconds)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, RepriseError):
            raise error.cause from error
        raise EngineError(f"{what} failed: {type(error.cause).__name__}: {error.cause}") from error
    except ray.exceptions.RayError as error:
        raise EngineError(f"{what} failed because its process died. {' '.join(str(error).split())}") from None
    except asyncio.TimeoutError:
        raise EngineError(
            f"{what} took more than {seconds} s. If it needs that, raise `pool.timeout_seconds`."
        ) from None
