"""Replayed experts and their balance, on both back ends, against transformers with its routers overruled."""

from contextlib import ExitStack, contextmanager
from dataclasses import replace

import pytest
import torch

from tests import reference
from tests.engines.trainers import papers
from tests.engines.trainers.batches import (
    EQUAL_REWARDS,
    FSDP,
    assert_same_gradients,
    make_batches,
    trainers_gradients,
)
from tests.engines.trainers.layouts import slow

LAYERS, EXPERTS, CHOSEN = 2, 4, 2


def choices_for(sample):
    """Unlike the model's own. They follow from the tokens so far, so the responses to a prompt agree on it."""
    sums = torch.tensor(sample.prompt_ids + sample.response_ids).cumsum(0)
    first = (sums[:, None] % 7 + torch.arange(LAYERS)) % EXPERTS
    return torch.stack([first, (first + 1) % EXPERTS], dim=2)


@contextmanager
def overruled(model, choices):
    def choose(router, inputs, output):
        chosen = choices[:, routers.index(router)]
        shares = (inputs[0].view(len(chosen), -1) @ router.weight.T).softmax(1).gather(1, chosen)
        return output[0], shares / shares.sum(1, keepdim=True) if model.config.norm_topk_prob else shares, chosen

    routers = [layer.mlp.gate for layer in model.model.layers]
    with ExitStack() as hooks:
        for router in routers:
            hooks.enter_context(router.register_forward_hook(choose))
        yield


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("moe", {"tensor": 2, "pipeline": 2, "recompute": "full", "micro_batch_tokens": 30}),
        ("moe-raw", {"share_prompts": False}),
        ("moe", FSDP | {"context": 2, "expert": 2, "recompute": "full", "micro_batch_tokens": 20}),
        slow("moe-raw", FSDP | {"share_prompts": False}),
    ],
    ids=str,
)
def test_tokens_go_to_the_generators_experts_and_their_balance_is_reported(tiny_models, name, options):
    folder, terms = tiny_models / name, []
    (batch,), model = make_batches(folder, 1), reference.load(folder)
    for each in batch:
        with overruled(model, choices_for(each)):
            terms.append(papers.surrogate(papers.ratio(model, each), papers.standard_score(each, batch)))
    recorded = [replace(each, experts=choices_for(each)[:-1].short().numpy().tobytes()) for each in batch]
    ours, metrics = trainers_gradients(folder, recorded, replay_experts=True, **options)
    assert_same_gradients(ours, reference.gradients(model, papers.over_sequences(terms)))

    if not options.get("share_prompts", True):
        chosen = torch.cat([choices_for(each)[:-1] for each in batch if each.group != EQUAL_REWARDS])
        loads = torch.nn.functional.one_hot(chosen, EXPERTS).sum(dim=(0, 2))
        expected = (loads.amax(dim=1) / (len(chosen) * CHOSEN / EXPERTS)).mean()
        assert (metrics["experts/imbalance"], metrics["experts/unused"]) == (pytest.approx(float(expected)), 0)
