"""Batches for tiny models, and how weights are compared after training on them."""

import math
import random

from safetensors.torch import load_file

from reprise.artifacts.formats.rollouts import Sample
from reprise.artifacts.recipe.sections.train import Optimizer
from tests import reference
from tests.engines.trainers.ranks import MAX_NEW_TOKENS, TEMPERATURE, Ranks
from tests.tiny_models import VOCABULARY

FSDP = {"backend": "fsdp"}
TEXT = list(range(3, 40, 2))
EQUAL_REWARDS = 1
# With so large an epsilon, AdamW's first update is the gradient times a constant.
READS_GRADIENTS = Optimizer(learning_rate=1e12, epsilon=1e8, max_grad_norm=1e8)
_REWARDS = [[1, 0, 0, 0], [1, 1, 1, 1], [0, 1, 1, 0], [1, 1, 0, 1]]


def make_batches(folder, count):
    """Uneven lengths, a group with equal rewards, a one-token prompt, and ratios on both sides of the clip."""
    model, source = reference.load(folder), random.Random(0)

    def tokens(length):
        return [source.randrange(VOCABULARY) for _ in range(length)]

    def sample(group, prompt, reward):
        response = tokens(source.randint(1, MAX_NEW_TOKENS))
        exact = reference.logprobs(model, prompt, response, TEMPERATURE).tolist()
        noisy = [logprob + source.gauss(0, 0.2) for logprob in exact]
        return Sample(group, group, "", "", "", reward, False, prompt, response, noisy, [0] * len(response))

    return [
        [
            sample(group, prompt, reward)
            for group, prompt in enumerate(map(tokens, (9, 5, 1, 16)))
            for reward in _REWARDS[group]
        ]
        for _ in range(count)
    ]


def gradients_of(ranks, folder, batch):
    """Read off the first update of ranks that have the optimizer READS_GRADIENTS. Also gives the step's metrics."""
    (metrics,) = ranks.train([batch])
    before, after = load_file(folder / "model.safetensors"), ranks("weights")
    return {name: (before[name] - after[name]) / 1e4 for name in after}, metrics


def trainers_gradients(folder, batch, **options):
    with Ranks(folder, optimizer=READS_GRADIENTS, **options) as ranks:
        return gradients_of(ranks, folder, batch)


def worst_error(ours, theirs):
    """The largest relative error of any tensor, and that tensor."""
    assert ours.keys() == theirs.keys()
    errors = {name: (ours[name] - theirs[name]).norm() / theirs[name].norm() for name in theirs}
    return max((float(error.nan_to_num(math.inf)), name) for name, error in errors.items())


def assert_same_gradients(ours, theirs):
    error, name = worst_error(ours, theirs)
    print(f"gradient error {error:.1e}")
    assert error < 1e-4, name


def assert_same_update(ours, theirs, folder):
    before = load_file(folder / "model.safetensors")
    error, name = worst_error(*({name: each[name] - before[name] for name in each} for each in (ours, theirs)))
    print(f"update error {error:.1e}")
    assert error < 1e-3, name
