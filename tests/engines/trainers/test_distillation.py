"""Learning from a teacher's log-probabilities, on both back ends."""

import pytest
import torch

from tests import reference
from tests.engines.trainers import papers
from tests.engines.trainers.batches import (
    FSDP,
    assert_same_gradients,
    make_batches,
    trainers_gradients,
)


@pytest.mark.parametrize(("name", "backend"), [("distil", {"pipeline": 2}), ("grpo", FSDP | {"data": 2})], ids=str)
def test_a_tokens_advantage_gains_the_teachers_lead(tiny_models, backend, name):
    """Lu and Thinking Machines Lab, 2025. The teacher has another architecture, and more layers."""
    folder, teacher = tiny_models / "llama", reference.load(tiny_models / "qwen2")
    (batch,), model, terms = make_batches(folder, 1), reference.load(folder), []
    for each in batch:
        lead = papers.scores(teacher, each).detach() - papers.sampled(each)
        advantage, ratio = 0.5 * lead + (name == "grpo") * papers.standard_score(each, batch), papers.ratio(model, each)
        terms.append(torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage))
    loss = papers.over_sequences(terms) if name == "grpo" else -torch.cat(terms).mean()
    algorithm = {"name": name, "teacher": {"path": str(tiny_models / "qwen2"), "coefficient": 0.5}}
    ours, metrics = trainers_gradients(folder, batch, algorithm=algorithm, **backend)
    assert_same_gradients(ours, reference.gradients(model, loss))
    assert metrics["kl"] > 0
