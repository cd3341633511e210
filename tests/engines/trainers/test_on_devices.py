"""The trainer on real devices, against transformers on the host. Run it with the engines' own Python.

The CPU's cases take the same way, and so keep these tests working where there is no device.
"""

import pytest
import torch

from reprise.artifacts.errors import InputError
from reprise.engines.accelerators import find_accelerator
from tests import reference
from tests.engines.trainers import papers
from tests.engines.trainers.batches import FSDP, TEXT, make_batches
from tests.engines.trainers.ranks import Ranks

pytestmark = pytest.mark.device
LAYOUTS = [
    ("qwen3", {}),
    ("moe", {"recompute": "full", "offload_optimizer": True}),
    ("qwen3", {"tensor": 2}),
    ("qwen3", {"context": 2}),
    ("llama", {"pipeline": 2}),
    ("moe", {"expert": 2}),
    ("qwen3", FSDP | {"offload_optimizer": True}),
    ("moe", FSDP | {"recompute": "full", "offload_weights": True}),
    ("moe", FSDP | {"context": 2, "expert": 2}),
]


@pytest.mark.parametrize(("model", "options"), LAYOUTS, ids=str)
@pytest.mark.parametrize("accelerator", ["cuda", "npu", pytest.param("cpu", marks=pytest.mark.slow)])
def test_bfloat16_follows_transformers_and_resumes(tiny_models, tmp_path, accelerator, model, options):
    try:
        find_accelerator(accelerator).local_devices(2 if 2 in options.values() else 1)
    except InputError as error:
        pytest.skip(str(error))
    folder = tiny_models / model
    (batch,), plain = make_batches(folder, 1), reference.load(folder)
    logprobs = reference.logprobs(plain, TEXT[:1], TEXT[1:])
    gradients = reference.gradients(plain, papers.grpo(plain, batch))

    with Ranks(folder, "bfloat16", accelerator=accelerator, **options) as ranks:
        assert (torch.tensor(ranks("logprobs", TEXT)) - logprobs).abs().mean() < 0.05
        (metrics,) = ranks.train([batch])
        ranks("begin_save", tmp_path)
        ranks("finish_save", True)
        saved = ranks("checksums")
        ranks("release_memory", False)
        ranks("restore_memory")
        ranks.train([batch])
        assert ranks("checksums") != saved
        ranks("load", tmp_path)
        assert ranks("checksums") == saved
    norm = torch.stack([each.norm() for each in gradients.values()]).norm()
    assert metrics["grad_norm"] == pytest.approx(float(norm), rel=0.1)
