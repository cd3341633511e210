"""Whatever the layout, the rehearsal's is one that the checks accept, and has every kind of parallelism that it has."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.schema import Recipe
from reprise.artifacts.recipe.sections.rollout import Rollout
from reprise.engines.models.config import parse_model_config
from reprise.engines.models.layouts import require_layout, require_replicas
from reprise.engines.rehearsal.layout import Layout, Room
from reprise.engines.rehearsal.tiny_model import tiny_config
from tests.tasks.test_shipped_recipes import MODELS

KINDS = ("tensor", "pipeline", "context", "expert")
DEGREE = st.sampled_from([1, 1, 2, 3, 4, 6, 8, 16])


def recipe_with(replica=1, placement=None, **parallel):
    return Recipe(
        model={"path": "model"},
        data={"train": {"path": "train.jsonl"}},
        eval={"sets": [{"path": "test.jsonl"}]},
        train={"parallel": parallel},
        rollout={"tensor": replica, "replicas": 4},
        placement=placement or {},
    )


@given(st.fixed_dictionaries(dict.fromkeys(KINDS, DEGREE)), DEGREE, DEGREE, st.booleans())
def test_every_kind_stays_and_divides_the_tiny_model(degrees, copies, replica, colocate):
    data = copies * degrees["expert"] // math.gcd(degrees["expert"], degrees["tensor"] * degrees["context"])
    recipe = recipe_with(replica, {"colocate": colocate}, data=data, **degrees)

    layout = Layout.within(Room(64), recipe)

    for kind, degree in degrees.items():
        assert min(2, degree) <= getattr(layout.trainer, kind) <= degree
    assert layout.trainer.copies >= min(2, copies)
    assert min(2, replica, *[layout.trainer.ranks] * colocate) <= layout.replica <= replica
    assert layout.gib <= 16 or all(getattr(layout.trainer, kind) <= 2 for kind in KINDS)
    tiny = parse_model_config(tiny_config(MODELS["qwen3-30b-a3b-grpo"], [layout]))
    require_layout(tiny, layout.trainer)
    require_replicas(tiny, Rollout(tensor=layout.replica))
    assert tiny.heads > tiny.kv_heads


def test_degrees_are_lowered_only_for_want_of_memory_or_cores():
    recipe = recipe_with(replica=4, tensor=4, expert=8)
    whole = Layout.within(Room(64), recipe)
    assert (whole.trainer.tensor, whole.trainer.expert, whole.replica) == (4, 8, 4)
    assert Layout.within(Room(whole.gib), recipe) == whole
    lowered = Layout.within(Room(whole.gib - 0.1), recipe)
    assert (lowered.trainer.tensor, lowered.trainer.expert, lowered.replica) == (4, 4, 4)
    assert Layout.within(Room(64, ranks=8), recipe) == lowered
    with pytest.raises(InputError, match=r"needs about \d+ GiB, and 3\.0 are free"):
        Layout.within(Room(3), recipe)


def test_reference_workers_keep_devices_of_their_own():
    placement = {"reference": {"devices": 8, "tensor": 2}, "old_policy": {"devices": 1}}
    placed = Layout.within(Room(64), recipe_with(placement=placement)).placement
    assert (placed.reference.devices, placed.reference.tensor, placed.old_policy.devices) == (4, 2, 1)
