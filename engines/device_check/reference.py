"""Writes each case's random model, and what transformers and torch's AdamW make of it on the host.

Usage: python -m reprise.engines.device_check.reference FOLDER OVERRIDE...
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from reprise.artifacts.data.tokens.prompts import Prompt
from reprise.artifacts.recipe.schema import Recipe
from reprise.engines.accelerators import find_accelerator
from reprise.engines.device_check.cases import CASES, Expected, examples_for, settings_of
from reprise.engines.planning.rules import precision_of


def _random_model(config: dict[str, Any]) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=torch.bfloat16)
    for parameter in model.parameters():
        # Each product keeps the size of its input, so that every layer shows in the log-probabilities.
        if parameter.ndim > 1:
            parameter.data.normal_(std=parameter.shape[-1] ** -0.5)
    model.get_input_embeddings().weight.data.normal_()
    return model


def _logprobs(model: Any, example: Prompt) -> torch.Tensor:
    ids = torch.tensor([*example.token_ids, *example.response_ids])
    return model(ids[None], use_cache=False).logits[0, :-1].log_softmax(dim=1).gather(1, ids[1:, None])[:, 0]


def _loss(model: Any, examples: Sequence[Prompt]) -> torch.Tensor:
    return -torch.cat([_logprobs(model, each)[-len(each.response_ids) :] for each in examples]).mean()


def _expected(folder: Path, recipe: Recipe) -> Expected:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    examples, settings = examples_for(folder), recipe.train.optimizer
    logprobs = _logprobs(model, examples[0]).tolist()
    (loss := _loss(model, examples)).backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), settings.max_grad_norm)
    betas = settings.beta1, settings.beta2
    torch.optim.AdamW(model.parameters(), settings.learning_rate, betas, settings.epsilon, weight_decay=0).step()
    dtype = getattr(torch, precision_of(recipe, find_accelerator(recipe.pool.accelerator)))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(parameter.to(dtype))  # as the trainer rounds its master weights
        after = _loss(model, examples)
    return Expected(logprobs=logprobs, loss=loss.item(), grad_norm=norm.item(), loss_after=after.item())


def main(folder: Path, overrides: Sequence[str]) -> None:
    for case in CASES:
        recipe, config = settings_of(case, folder, overrides)
        find_accelerator(recipe.pool.accelerator).prepare_driver()
        _random_model(config).save_pretrained(folder / case)
        _expected(folder / case, recipe).write(folder / f"{case}.expected.json")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
