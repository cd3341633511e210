"""The settings that save memory without more devices, and the fewest of them that make a job fit."""

import math
from collections.abc import Callable
from itertools import combinations

from reprise.engines.planning.job import Change, Job
from reprise.engines.planning.rules import longest_answer

Goal = Callable[[Job], bool]
Saving = list[Change]
"""One setting's values, from the mildest to the strongest."""

# Below this, a pass is too small to be worth its overhead.
_FEWEST_TOKENS = 256


def generator_savings(job: Job) -> list[Saving]:
    rollout, longest = job.recipe.rollout, longest_answer(job.recipe, job.held_out_tokens)
    savings = [
        _halvings("rollout.cache_tokens", rollout.cache_tokens, longest),
        _halvings("rollout.concurrency", rollout.concurrency, rollout.samples),
    ]
    return list(filter(None, savings))


def host_savings(job: Job) -> list[Saving]:
    """Where all roles share one memory, fewer of them at a time need less."""
    taking_turns: Saving = [] if job.colocates or job.is_supervised else [{"placement.colocate": True}]
    savings = [_halvings("rollout.replicas", job.recipe.rollout.replicas, 1), taking_turns]
    return list(filter(None, savings)) if job.on_host else []


def trainer_savings(job: Job) -> list[Saving]:
    """The cheapest comes first."""
    train, longest = job.recipe.train, job.example_tokens
    levels = ["none", "selective", "full"]
    # Megatron's raw settings belong to one level.
    stronger = [] if any("recompute" in name for name in train.raw) else levels[levels.index(train.recompute) + 1 :]
    offloads: Saving = [{"train.offload_optimizer": True}]
    offloads += [] if job.is_megatron else [{"train.offload_weights": True, "train.offload_optimizer": False}]
    savings: list[Saving] = [
        _halvings(
            "train.micro_batch_tokens", train.micro_batch_tokens, max(_FEWEST_TOKENS, longest // train.parallel.context)
        ),
        [{"train.recompute": level} for level in stronger if level == "full" or not job.model.outline.unpackable],
        [] if job.on_host or train.offload_weights else list(filter(None, map(job.differing, offloads))),
    ]
    return list(filter(None, savings)) if job.trains else []


def strongest(savings: list[Saving]) -> Change:
    return {key: value for saving in savings for key, value in saving[-1].items()}


def fewest_savings(job: Job, savings: list[Saving], goal: Goal, fewer_than: float = math.inf) -> Change | None:
    """Of those that are used, each is as mild as the others allow."""
    for count in range(int(min(len(savings) + 1, fewer_than))):
        for chosen in map(list, combinations(savings, count)):
            if goal(job.changed(strongest(chosen))):
                for place, saving in reversed(list(enumerate(chosen))):
                    for value in saving:
                        chosen[place] = [value]
                        if goal(job.changed(strongest(chosen))):
                            break
                return strongest(chosen)
    return None


def _halvings(key: str, value: int, least: int) -> Saving:
    saving: Saving = []
    while value > least:
        saving.append({key: (value := max(least, value // 2))})
    return saving
