"""What transformers and plain autograd compute, in a process that no adaptor has touched."""

import statistics

import torch
from transformers import AutoModelForCausalLM


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def logprobs(model, prompt, response, temperature=1.0):
    logits = model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(response)), response]


def greedy(model, prompt, tokens):
    return model.generate(torch.tensor([prompt]), max_new_tokens=tokens, do_sample=False)[0, len(prompt) :].tolist()


def largest_difference(ours, theirs):
    return float((torch.as_tensor(ours) - torch.as_tensor(theirs).detach()).abs().max())


def grpo_loss(model, samples, temperature, by_token=False):
    """Equation 3 of the DeepSeekMath paper without its KL term, one whole sequence at a time."""
    objectives = []
    for sample in samples:
        rewards = [other.reward for other in samples if other.group == sample.group]
        advantage = (sample.reward - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-6)
        now = logprobs(model, sample.prompt_ids, sample.response_ids, temperature)
        ratio = (now - torch.tensor(sample.logprobs)).exp()
        objectives.append(torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage))
    return -(torch.cat(objectives) if by_token else torch.stack([each.mean() for each in objectives])).mean()


def train(model, batches, settings, temperature, by_token=False):
    """Gives each step's loss and gradient norm."""
    matrices, vectors = ([p for p in model.parameters() if p.dim() == dim] for dim in (2, 1))
    groups = [{"params": matrices, "weight_decay": settings.weight_decay}, {"params": vectors, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, settings.learning_rate, (settings.beta1, settings.beta2), settings.epsilon)
    steps = []
    for samples in batches:
        optimizer.zero_grad()
        loss = grpo_loss(model, samples, temperature, by_token)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), settings.max_grad_norm)
        optimizer.step()
        steps.append({"loss": loss.item(), "grad_norm": norm.item()})
    return steps
