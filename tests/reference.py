"""What transformers and plain autograd compute, in a process that no adaptor has touched."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText


def load(folder):
    sees = hasattr(AutoConfig.from_pretrained(folder), "vision_config")
    kind = AutoModelForImageTextToText if sees else AutoModelForCausalLM
    return kind.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")


def distributions(model, prompt, response, temperature=1.0):
    logits = model(torch.tensor([[*prompt, *response]])).logits[0, len(prompt) - 1 : -1]
    return torch.distributions.Categorical(logits=logits / temperature)


def logprobs(model, prompt, response, temperature=1.0):
    return distributions(model, prompt, response, temperature).log_prob(torch.tensor([*response]))


def greedy(model, prompt, tokens):
    return model.generate(torch.tensor([prompt]), max_new_tokens=tokens, do_sample=False)[0, len(prompt) :].tolist()


def largest_difference(ours, theirs):
    return float((torch.as_tensor(ours) - torch.as_tensor(theirs).detach()).abs().max())


def as_stored(tensors):
    """transformers stacks the experts in memory, and keeps them apart in files."""
    stored = {}
    for name, tensor in tensors:
        layer, _, stack = name.partition(".experts.")
        if not stack:
            stored[name] = tensor.detach().clone()
            continue
        parts = ["gate", "up"] if stack == "gate_up_proj" else ["down"]
        for expert, matrix in enumerate(tensor.detach().clone()):
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                stored[f"{layer}.experts.{expert}.{part}_proj.weight"] = rows
    return stored


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return as_stored((name, parameter.grad) for name, parameter in model.named_parameters())


def train(model, losses, settings, rates=None):
    """One AdamW update for each function in `losses`. Gives each one's loss and gradient norm."""
    matrices, vectors = ([p for p in model.parameters() if (p.dim() == 1) == flat] for flat in (False, True))
    groups = [{"params": matrices, "weight_decay": settings.weight_decay}, {"params": vectors, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, settings.learning_rate, (settings.beta1, settings.beta2), settings.epsilon)
    updates = []
    for number, loss_of in enumerate(losses):
        optimizer.zero_grad()
        loss = loss_of(model)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), settings.max_grad_norm)
        for group in optimizer.param_groups if rates else []:
            group["lr"] = rates[number]
        optimizer.step()
        updates.append({"loss": loss.item(), "grad_norm": norm.item()})
    return updates
