"""Megatron's distributed optimizer, with the repairs that it needs when it runs on torch's own AdamW."""

from typing import Any

import torch
from megatron.core.optimizer import MegatronOptimizer, OptimizerConfig, get_megatron_optimizer

from reprise.artifacts.recipe.schema import Optimizer


def build_optimizer(model: torch.nn.Module, settings: Optimizer, dtype: torch.dtype) -> MegatronOptimizer:
    config = OptimizerConfig(
        optimizer="adam",
        lr=settings.learning_rate,
        weight_decay=settings.weight_decay,
        adam_beta1=settings.beta1,
        adam_beta2=settings.beta2,
        adam_eps=settings.epsilon,
        clip_grad=settings.max_grad_norm,
        bf16=dtype == torch.bfloat16,
        params_dtype=dtype,
        use_distributed_optimizer=True,
    )
    optimizer = get_megatron_optimizer(config, [model])
    for group in optimizer.param_groups:
        # Megatron leaves this to its scheduler. Without it, norms and biases would decay too.
        group["weight_decay"] = settings.weight_decay * group["wd_mult"]
    for part in _on_torch_adam(optimizer):
        _allocate_state(part.optimizer)
        _load_without_step(part)
    return optimizer


def separate_step_counts(optimizer: MegatronOptimizer) -> None:
    """Call after loading. Megatron gives all parameters one step tensor, which AdamW would count up for each."""
    for part in _on_torch_adam(optimizer):
        for state in part.optimizer.state.values():
            state["step"] = state["step"].clone()


def _on_torch_adam(optimizer: MegatronOptimizer) -> list[Any]:
    return [part for part in optimizer.chained_optimizers if isinstance(part.optimizer, torch.optim.AdamW)]


def _allocate_state(adam: torch.optim.AdamW) -> None:
    """Megatron cannot describe, and so cannot load into, an optimizer that has not stepped yet."""
    for group in adam.param_groups:
        group["fused"] = True
        for parameter in group["params"]:
            adam.state[parameter] = {
                "step": parameter.new_zeros(()),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }


def _load_without_step(part: Any) -> None:
    """Megatron saves the step count once, but then looks for it among each parameter's tensors."""
    set_states = part._set_main_param_and_optimizer_states

    def set_states_but_step(parameter: torch.Tensor, tensors: dict[str, torch.Tensor]) -> None:
        set_states(parameter, {"step": part._get_main_param_and_optimizer_states(parameter)["step"], **tensors})

    part._set_main_param_and_optimizer_states = set_states_but_step
