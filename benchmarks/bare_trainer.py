"""Reprise's trainer on one device, with seeded random weights and batches. It needs only torch and Megatron-core.

The recipe's classes need pydantic, so the settings are written out here.
"""

import json
import os
import random
import zlib
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from reprise.engines.accelerators import find_accelerator
from reprise.engines.rl.methods import Method
from reprise.engines.trainers.base import TrainerSettings
from reprise.engines.trainers.shares import Outline

SMOLLM2_135M = {
    "model_type": "llama",
    "num_hidden_layers": 30,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100000,
    "max_position_embeddings": 8192,
}
GRPO = Method(
    advantage="standardised",
    loss="ppo",
    clip_low=0.2,
    clip_high=0.2,
    dual_clip=None,
    loss_average="token",
    entropy_bonus=0.0,
    max_new_tokens=1 << 20,
    overlong_tokens=0,
    overlong_penalty=1.0,
    kl_coefficient=0.0,
    kl_estimator="k3",
    kl_applied_to="loss",
    correction="none",
    correction_level="token",
    correction_low=0.0,
    correction_high=2.0,
    dynamic_sampling=False,
)


@dataclass(frozen=True)
class Sample:
    group: int
    reward: float
    prompt_ids: list[int]
    response_ids: list[int]
    logprobs: list[float]
    masked_positions: list[int] = field(default_factory=list)
    images: tuple[()] = ()
    sequence_starts: tuple[()] = ()
    experts: None = None


def random_batch(vocabulary: int, prompts: int, samples: int, prompt_tokens: int, response_tokens: int) -> list[Sample]:
    """Every group has differing rewards."""
    source = random.Random(0)

    def tokens(count: int) -> list[int]:
        return [source.randrange(vocabulary) for _ in range(count)]

    return [
        Sample(group, float(number % 2), prompt, tokens(response_tokens), [0.0] * response_tokens)
        for group, prompt in enumerate([tokens(prompt_tokens) for _ in range(prompts)])
        for number in range(samples)
    ]


def whole_step(learner: Any, batch: list[Sample]) -> dict[str, float]:
    """On a rank that has the whole batch."""
    updates = learner.plan(Outline.of([(each.reward, each.group, len(each.logprobs), 0) for each in batch]))
    return learner.step(updates, [batch[index] for update in updates for index in update])


def write_config(folder: Path, config: Path | None) -> Path:
    (folder / "config.json").write_text(config.read_text() if config else json.dumps(SMOLLM2_135M))
    return folder


class BareTrainer:
    """One for each process, made before anything imports torch."""

    def __init__(self, model: Path, accelerator: str, precision: str | None, micro_batch_tokens: int) -> None:
        self.accelerator = find_accelerator(accelerator)
        self.precision = precision or self.accelerator.fastest_precision()
        self.train = _train_settings(micro_batch_tokens)
        os.environ.update(self.accelerator.environment(busy_processes=1))
        if accelerator == "cuda" and not find_spec("transformer_engine"):
            _use_plain_layers(type(self.accelerator))
        self.accelerator.take_device(os.environ.get(self.accelerator.visible_devices_variable or "", "0").split(",")[0])
        self.accelerator.prepare_megatron({})

        import torch.distributed as dist

        from reprise.engines.models.config import read_family_config
        from reprise.engines.trainers.megatron.engine import MegatronEngine
        from reprise.engines.trainers.megatron.model import init_parallel
        from reprise.engines.trainers.worker.learner import Learner

        os.environ.update(dict.fromkeys(self.accelerator.interface_variables, "lo"))
        dist.init_process_group(self.accelerator.collective_backend, store=dist.HashStore(), rank=0, world_size=1)
        settings = TrainerSettings(model, accelerator, self.precision, self.train, GRPO, 1.0, 0, 600)
        self.model_config = read_family_config(model)
        self.engine = MegatronEngine(settings, init_parallel(settings), _random_weights(self.model_config))
        self.learner = Learner(self.engine, GRPO, self.train)

    def peak_rate(self) -> float:
        import torch

        from reprise.engines.trainers.ops.peak_rate import peak_rate

        return peak_rate(self.accelerator, getattr(torch, self.precision), seconds=3)


def _train_settings(micro_batch_tokens: int) -> Any:
    optimizer = {"learning_rate": 1e-6, "beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8, "weight_decay": 0.0}
    optimizer |= {"max_grad_norm": 1.0, "warmup_steps": 0, "decay": "constant", "decay_until": None}
    return SimpleNamespace(
        last_step=1,
        updates_per_step=1,
        max_skipped_updates=1,
        micro_batch_tokens=micro_batch_tokens,
        share_prompts=True,
        recompute="none",
        offload_optimizer=False,
        overlap_reduce=True,
        overlap_gather=False,
        raw={},
        replay_experts=False,
        lora=SimpleNamespace(rank=0),
        optimizer=SimpleNamespace(**optimizer),
        parallel=SimpleNamespace(**dict.fromkeys(("tensor", "pipeline", "context", "expert", "copies", "ranks"), 1)),
    )


def _use_plain_layers(kind: type) -> None:
    """Megatron's own, and torch's attention, as on a CPU."""
    plain = {"has_transformer_engine": False, "megatron_settings": {}}
    patch.multiple(kind, **plain, prepare_megatron=lambda *_: None, attention_kernel=lambda *_: None).start()


def _random_weights(model: Any) -> Any:
    import torch

    sizes = {name: size for weight in model.weight_map() for name, size in weight.parts.items()}

    def read(name: str) -> torch.Tensor:
        values = torch.randn(sizes[name], generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
        # Every precision starts from the same values.
        return (0.02 * values + ("norm" in name)).bfloat16().float()

    return read
