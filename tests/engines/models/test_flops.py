"""Counted operations against those that torch sees transformers make."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from reprise.engines.models.config import read_family_config
from reprise.engines.models.flops import Work
from reprise.engines.trainers.micro_batches import PromptGroup, Response


@pytest.mark.parametrize("name", ["llama", "qwen3", "moe"])
def test_a_groups_operations_are_those_of_reading_it_token_by_token(tiny_models, name):
    """One token at a time, no product is masked away."""
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = AutoModelForCausalLM.from_pretrained(tiny_models / name, **options).requires_grad_(False)
    group = PromptGroup([3, 4, 5, 6], [Response([7, 8, 9], 0), Response([10, 11, 12, 13], 3, masked_positions=[1])])

    def read(token, cache, scored):
        output = model.model(torch.tensor([[token]]), past_key_values=cache, use_cache=True)
        if scored:
            model.lm_head(output.last_hidden_state)
        return output.past_key_values

    with FlopCounterMode(display=False) as counter:
        cache = None
        for token in group.prompt[:-1]:
            cache = read(token, cache, scored=False)
        for response in group.responses:
            for place, token in enumerate(group.prompt[-1:] + response.token_ids[:-1]):
                read(token, cache, scored=place not in response.masked_positions)
            cache.crop(len(group.prompt) - 1)

    # transformers finds a token's rotary angles with a product too.
    shape = read_family_config(tiny_models / name)
    assert group.work.operations(shape) == counter.get_total_flops() - group.tokens * shape.head_dim
    assert sum((each.work for each in group.unshared()), Work()).tokens == 6 + 7
