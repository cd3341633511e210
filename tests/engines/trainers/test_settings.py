"""Raw settings, timeouts and the types that collectives carry, on real ranks."""

import pytest
import torch

from tests import reference
from tests.engines.trainers import papers
from tests.engines.trainers.batches import (
    READS_GRADIENTS,
    assert_same_gradients,
    gradients_of,
    make_batches,
)
from tests.engines.trainers.ranks import DEADLINE_SECONDS, Ranks

RAW = [
    (
        "qwen2",
        {"pipeline": 2, "recompute": "full", "micro_batch_tokens": 24},
        {
            "num-layers-in-first-pipeline-stage": 3,
            "num_layers_in_last_pipeline_stage": 1,
            "recompute_method": "block",
            "recompute_num_layers": 2,
            "batch_p2p_comm": False,
            "batch_p2p_sync": False,
            "bias_activation_fusion": True,
            "bias_dropout_fusion": True,
        },
    ),
    (
        "moe",
        {"tensor": 2, "recompute": "selective"},
        {"recompute_modules": ["core_attn", "moe"], "clone_scatter_output_in_embedding": False, "bucket_size": 999},
    ),
]


@pytest.mark.parametrize(("model", "options", "raw"), RAW, ids=["pipeline", "tensor"])
def test_raw_settings_reach_megatron_and_leave_the_gradients_right(tiny_models, model, options, raw):
    folder = tiny_models / model
    texts = {name: value if isinstance(value, list) else str(value).lower() for name, value in raw.items()}
    (batch,), plain = make_batches(folder, 1), reference.load(folder)
    expected = reference.gradients(plain, papers.grpo(plain, batch))
    with Ranks(folder, optimizer=READS_GRADIENTS, raw=texts, **options) as ranks:
        assert_same_gradients(gradients_of(ranks, folder, batch)[0], expected)
        held = ranks("configs")
    assert {name: held[name.replace("-", "_")] for name in raw} == raw


def test_every_group_has_the_pools_timeout_and_no_collective_carries_float64(tiny_models, tmp_path):
    """Under MindSpeed, an all-reduce of float64 does nothing and says nothing."""
    folder = tiny_models / "moe"
    (batch,) = make_batches(folder, 1)
    with Ranks(folder, "bfloat16", {"kl": {"coefficient": 0.1}}, tensor=2, expert=2, pipeline=2) as ranks:
        timeouts = ranks("group_timeouts")
        ranks("record_collectives")
        ranks.train([batch])
        for call in [("checksums",), ("begin_save", tmp_path), ("finish_save", True), ("load", tmp_path), ("weights",)]:
            ranks(*call)
        carried = {dtype for dtype, _ in ranks("collectives")}
    assert torch.distributed.default_pg_timeout.total_seconds() != DEADLINE_SECONDS
    assert len(timeouts) > 10
    assert set(timeouts) == {DEADLINE_SECONDS}
    assert {"float", "c10::BFloat16"} <= carried
    assert "double" not in carried
