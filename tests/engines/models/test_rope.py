"""At the sizes of real models, which the tiny ones of the trainer's tests do not reach."""

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaRotaryEmbedding

from reprise.engines.models.config import rope_parameters
from reprise.engines.models.rope import Rope

ORIGINAL = {"original_max_position_embeddings": 8192}


@pytest.mark.parametrize(
    "scaling",
    [
        None,
        {"type": "linear", "factor": 2.0},
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
        {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 2.0, "high_freq_factor": 16.0, **ORIGINAL},
        {"rope_type": "yarn", "factor": 4.0, **ORIGINAL},
        {"type": "yarn", "factor": 4.0, "beta_fast": 16.0, "beta_slow": 2.0},
    ],
    ids=str,
)
def test_frequencies_and_attention_factor_equal_transformers(scaling):
    config = {"rope_theta": 5e5, "rope_scaling": scaling, "max_position_embeddings": 32768}
    ours = Rope.of(rope_parameters(config), head_dim=128, max_positions=32768)
    theirs = LlamaRotaryEmbedding(LlamaConfig(**config, head_dim=128))
    frequencies = torch.tensor(
        [ours.base ** (-pair / 64) * stretch for pair, stretch in enumerate(ours.frequency_scales)]
    )
    assert torch.allclose(frequencies, theirs.inv_freq, rtol=1e-5, atol=0)
    assert ours.attention_factor == pytest.approx(theirs.attention_scaling)
