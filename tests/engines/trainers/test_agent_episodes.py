"""An agent's episode of several token sequences gives the gradient of one response, against transformers."""

import random

import pytest
import torch

from reprise.artifacts.formats.rollouts import Sample
from tests import reference
from tests.engines.trainers import papers
from tests.engines.trainers.batches import FSDP, assert_same_gradients, trainers_gradients
from tests.engines.trainers.layouts import slow
from tests.engines.trainers.ranks import TEMPERATURE
from tests.tiny_models import VOCABULARY

PROMPT = [5, 6, 7, 8]


def episode(model, source, group, reward, sequences):
    """Gives the sample, and each sequence's context and reply. All but every third context start with the prompt."""

    def tokens(most):
        return [source.randrange(VOCABULARY) for _ in range(source.randint(1, most))]

    turns = [(PROMPT * (n % 3 != 2) + (tokens(9) if n else []), tokens(2)) for n in range(sequences)]
    flat, starts, masked = [], [], []
    for context, reply in turns:
        starts.append(len(flat))
        masked += [len(flat) + place - len(PROMPT) for place in range(len(context))] if flat else []
        flat += context + reply
    logprobs = [each + source.gauss(0, 0.2) for each in scores(model, turns).tolist()]
    rest = flat[len(PROMPT) :], logprobs, [0] * len(logprobs), masked
    return Sample(group, group, "", "", "", reward, False, PROMPT, *rest, sequence_starts=starts), turns


def scores(model, turns):
    return torch.cat([reference.logprobs(model, context, reply, TEMPERATURE) for context, reply in turns])


@pytest.mark.parametrize("layout", [{}, slow(FSDP | {"data": 2, "micro_batch_tokens": 24})], ids=str)
def test_an_episode_counts_once_in_its_group_however_many_sequences_it_has(tiny_models, layout):
    folder, source = tiny_models / "qwen3", random.Random(0)
    model = reference.load(folder)
    shapes = [(0, 1, 4), (0, 0, 1), (0, 0, 2), (0, 0.5, 1), (1, 1, 1), (1, 0, 3), (1, 1, 2), (1, 0, 1)]
    batch, turns = zip(*(episode(model, source, *shape) for shape in shapes), strict=True)
    expected = papers.over_sequences(
        [
            papers.surrogate((scores(model, own) - papers.sampled(each)).exp(), papers.standard_score(each, batch))
            for each, own in zip(batch, turns, strict=True)
        ]
    )
    # No episode has written enough for the length penalty, though most have read more.
    ours, _ = trainers_gradients(folder, list(batch), algorithm={"overlong_tokens": 1}, **layout)
    assert_same_gradients(ours, reference.gradients(model, expected))
