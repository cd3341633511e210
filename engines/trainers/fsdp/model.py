"""A model of transformers, fed with packed rows and sharded layer by layer."""

from functools import partial
from typing import Any

import torch
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from transformers import AttentionInterface

from reprise.artifacts.data.tokens.image_processor import image_marks
from reprise.artifacts.errors import InputError
from reprise.artifacts.files.tensor_files import stored_tensors
from reprise.artifacts.recipe.sections.train import Lora
from reprise.engines.accelerators import find_accelerator
from reprise.engines.models.config import read_model_config
from reprise.engines.models.lora import Adapters
from reprise.engines.models.state_dict_adapter import StateDictAdapter, build_skeleton
from reprise.engines.trainers.base import TrainerSettings
from reprise.engines.trainers.fsdp.layers import PackedLayers, connect_router, recomputed, shard_experts, stacks_of
from reprise.engines.trainers.fsdp.vision import Vision
from reprise.engines.trainers.fsdp.world import World
from reprise.engines.trainers.ops.attention import Segments
from reprise.engines.trainers.ops.logprobs import score_logits, score_targets
from reprise.engines.trainers.ops.packing import Packed
from reprise.engines.trainers.worker.forward_backward import Routing, Scores, own_part, score_row


class Policy(torch.nn.Module):
    """The output layer is used within `forward`, since FSDP has it whole only there."""

    def __init__(self, settings: TrainerSettings, world: World, trains: bool) -> None:
        super().__init__()
        train, self._context = settings.train, world.context
        model_config = read_model_config(settings.model)
        self._packs = not model_config.unpackable
        self.routing = Routing(model_config, world.device)
        accelerator = find_accelerator(settings.accelerator)
        self._logits_per_chunk = accelerator.logits_per_chunk
        self._packed_layers = PackedLayers(accelerator, world.context, train.recompute == "selective")
        self.model = accelerator.vendors_skeleton(settings.model, settings.precision) or build_skeleton(settings.model)
        self.state_dict_adapter = StateDictAdapter(
            self.model, {name: each.shape for name, each in stored_tensors(settings.model).items()}
        )
        self._vision = Vision(self.model, settings.model) if image_marks(settings.model) else None
        self._freeze(settings, everything=not trains or bool(train.lora.rank))
        self.adapters = Adapters(self.model, train.lora if trains else Lora())
        self.stacks = stacks_of(self.model) if train.parallel.expert > 1 else []
        if train.parallel.expert > 1 and not self.stacks:
            raise InputError("transformers does not stack this model's experts. Set train.parallel.expert=1.")
        for stack in self.stacks:
            shard_experts(stack, world.experts.get_group("divided"))
        if self._packs:
            self._use_packed_layers()
        for number, layer in enumerate(self._layers()):
            if self._packs and model_config.experts:
                connect_router(layer, number, self.routing, model_config.experts)
            if train.recompute == "full":
                layer.forward = recomputed(layer.forward)
        self._shard(settings, world)

    def forward(self, packed: Packed, temperature: float) -> Scores:
        if not self._packs:
            logits = self.model(packed.token_ids[None], use_cache=False).logits[0]
            return score_logits(logits[packed.scored], packed.targets, temperature)
        self._packed_layers.segments = Segments(packed.lengths, packed.prefixes, packed.token_ids.device)
        part, head = own_part(packed, self._context), self.model.get_output_embeddings().weight
        self.routing.replayed = None if packed.experts is None else packed.experts[part]
        inputs = {"input_ids": packed.token_ids[None, part], "position_ids": packed.positions[None, part]}
        inputs = self._vision.inputs(packed, part) if self._vision else inputs
        states = self.model.get_decoder()(**inputs, use_cache=False).last_hidden_state[0]

        def score(states: torch.Tensor, targets: torch.Tensor) -> Scores:
            return score_targets(states, head, targets, len(head), temperature, self._logits_per_chunk)

        return score_row(packed, states, score, self._context)

    def reshard(self) -> None:
        """After a pass without gradients, FSDP would keep some weights whole, and so miss the next update."""
        for module in self.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def _freeze(self, settings: TrainerSettings, everything: bool) -> None:
        """What is frozen needs no master copy."""
        trained = {*self.model.get_decoder().parameters(), *self.model.get_output_embeddings().parameters()}
        only_text = hasattr(self.model.config, "vision_config") and settings.train.freeze_vision
        for parameter in self.model.parameters():
            if everything or (only_text and parameter not in trained):
                parameter.requires_grad_(False)
                parameter.data = parameter.data.to(getattr(torch, settings.precision))

    def _use_packed_layers(self) -> None:
        AttentionInterface.register(name := f"reprise_{id(self)}", self._packed_layers.attend)
        self.model.get_decoder().config._attn_implementation = name
        for layer in self._layers():
            if mixer := getattr(layer, "linear_attn", None):
                mixer.forward = partial(self._packed_layers.separately, mixer.forward)

    def _layers(self) -> list[Any]:
        kinds = self.model._no_split_modules or ()
        return [each for each in self.model.get_decoder().modules() if type(each).__name__ in kinds]

    def _shard(self, settings: TrainerSettings, world: World) -> None:
        train, layers = settings.train, self._layers()
        offload = CPUOffloadPolicy(pin_memory=world.device.type != "cpu") if train.offload_weights else OffloadPolicy()
        # Rounding a layer's inputs would also round the rotations and the router's weights.
        precision = MixedPrecisionPolicy(getattr(torch, settings.precision), torch.float32, cast_forward_inputs=False)
        shard = partial(fully_shard, mp_policy=precision, offload_policy=offload)
        for stack in self.stacks:
            shard(stack, mesh=world.experts["sharded"])
        for module in [*layers, self]:
            shard(module, mesh=world.all_ranks)
        for module in [*self.stacks, *layers, self]:
            # The loss carries its own weights, so gradients are summed.
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)
        units = [[each for each in layer.modules() if isinstance(each, FSDPModule)] for layer in layers]
        for place, layer in enumerate(layers if train.prefetch_layers else ()):
            ahead, behind = units[place + 1 :][: train.prefetch_layers], units[:place][::-1][: train.prefetch_layers]
            layer.set_modules_to_forward_prefetch([each for unit in ahead for each in unit])
            layer.set_modules_to_backward_prefetch([each for unit in behind for each in unit])

        buffers = [(module, *named) for module in self.modules() for named in module.named_buffers(recurse=False)]
        self.to_empty(device="cpu" if train.offload_weights else world.device)
        for module, name, values in buffers:
            setattr(module, name, values.to(world.device))
