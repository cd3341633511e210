"""Each paper's objective as it is written there, one whole sequence at a time, negated to make a loss."""

from statistics import mean, stdev

import torch

from tests import reference
from tests.engines.trainers.ranks import MAX_NEW_TOKENS, TEMPERATURE


def scores(model, sample):
    return reference.logprobs(model, sample.prompt_ids, sample.response_ids, TEMPERATURE)


def entropy(model, sample):
    return reference.distributions(model, sample.prompt_ids, sample.response_ids, TEMPERATURE).entropy()


def sampled(sample):
    return torch.tensor(sample.logprobs)


def others(sample, batch):
    return [other for other in batch if other.group == sample.group and other is not sample]


def standard_score(sample, batch, reward=lambda sample: sample.reward):
    rewards = [reward(each) for each in [sample, *others(sample, batch)]]
    return (reward(sample) - mean(rewards)) / (stdev(rewards) + 1e-6)


def surrogate(ratio, advantage, low=0.2, high=0.2):
    return torch.minimum(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)


def ratio(model, sample):
    return (scores(model, sample) - sampled(sample)).exp()


def over_sequences(terms):
    return -torch.stack([each.mean() for each in terms]).mean()


def over_tokens(terms):
    return -torch.cat(terms).mean()


def over_the_limit(terms):
    return -torch.cat(terms).sum() / (len(terms) * MAX_NEW_TOKENS)


def grpo(model, batch):
    return over_sequences([surrogate(ratio(model, each), standard_score(each, batch)) for each in batch])


def dapo(model, batch, part=slice(None)):
    def reward(sample):
        cache, length = 3, len(sample.response_ids)
        return sample.reward + (0 if length <= MAX_NEW_TOKENS - cache else (MAX_NEW_TOKENS - cache - length) / cache)

    terms = [surrogate(ratio(model, each), standard_score(each, batch, reward), high=0.28) for each in batch[part]]
    return over_tokens(terms)


def dr_grpo(model, batch):
    baselines = [mean(other.reward for other in [each, *others(each, batch)]) for each in batch]
    return over_the_limit(
        [surrogate(ratio(model, each), each.reward - b) for each, b in zip(batch, baselines, strict=True)]
    )


def gspo(model, batch, low, high):
    ratios = [(scores(model, each) - sampled(each)).mean().exp() for each in batch]
    return over_sequences(
        [surrogate(s, standard_score(each, batch), low, high) for each, s in zip(batch, ratios, strict=True)]
    )


def cispo(model, batch, high):
    return over_tokens(
        [
            ratio(model, each).clamp(max=1 + high).detach() * standard_score(each, batch) * scores(model, each)
            for each in batch
        ]
    )


def rloo(model, batch, start, beta):
    """With no ratio: the paper is strictly on-policy."""

    def reward(sample):
        return sample.reward - beta * (sampled(sample) - scores(start, sample)).sum().item()

    return over_the_limit(
        [(reward(each) - mean(map(reward, others(each, batch)))) * scores(model, each) for each in batch]
    )


def reinforce_pp(model, batch, start, beta):
    returns = []
    for each in batch:
        kl = (sampled(each) - scores(start, each)).tolist()
        returns.append(torch.tensor([each.reward - beta * sum(kl[t:]) for t in range(len(kl))]))
    centre, spread = torch.cat(returns).mean(), torch.cat(returns).std()
    return over_sequences(
        [surrogate(ratio(model, each), (own - centre) / spread) for each, own in zip(batch, returns, strict=True)]
    )
