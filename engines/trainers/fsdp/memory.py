"""Estimates the memory of an FSDP rank. All ranks hold as much. Needs no torch."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from reprise.artifacts.formats.checkpoints import BYTES_PER_PARAMETER
from reprise.artifacts.recipe.sections.train import Parallel
from reprise.engines.models.param_count import Layer, ParamCount
from reprise.engines.trainers.memory.activations import Activations, longest_row, scoring, scoring_at_once
from reprise.engines.trainers.memory.footprint import FLOAT, Footprint, TrainerMemory, Usage, Workload, beside


class FsdpMemory(TrainerMemory):
    def trainer(self) -> list[Footprint]:
        job = self.job
        train, layout, trained = job.recipe.train, job.recipe.train.parallel, job.trained_parameters
        frozen = job.model.parameters - (0 if train.lora.rank else trained)
        # Under adapters, the model itself is the reference.
        has_reference = job.holds_reference and bool(job.recipe.algorithm.teacher.path or not train.lora.rank)
        state: Usage = {
            "weights": (FLOAT * trained + job.itemsize * frozen) / layout.ranks,
            "optimizer": 2 * FLOAT * trained / layout.ranks,
            "reference": job.itemsize * job.reference.parameters / layout.ranks * has_reference,
        }
        gradients = FLOAT * trained / layout.ranks
        peaks = _ForwardBackward(job, job.model, layout).both_ways(gradients * (not train.offload_weights))
        peaks += _ForwardBackward(job, job.reference, layout).forward_only() if has_reference else []
        peaks += [{"sync": self._sync()}]
        if train.offload_weights:
            return [Footprint({}, peaks, {**state, "gradients": gradients})]
        if train.offload_optimizer:
            under_way = min(trained, 2 * self.largest_tensor())  # the moments of two parameters
            peaks += [{"gradients": gradients, "optimizer": 2 * FLOAT * under_way / layout.ranks}]
            return [Footprint({**state, "optimizer": 0}, peaks, {"optimizer": state["optimizer"]})]
        return [Footprint(state, peaks)]

    def ref_worker(self, model: ParamCount, layout: Parallel) -> list[Footprint]:
        job = self.job
        weights: Usage = {"weights": job.itemsize * model.parameters / layout.ranks}
        held, offloaded = ({}, weights) if job.recipe.train.offload_weights else (weights, {})
        return [Footprint(held, _ForwardBackward(job, model, layout).forward_only(), offloaded)]

    def checkpoint(self) -> int:
        """It stores only the master weights and the moments of what is trained."""
        return self.job.trained_parameters * BYTES_PER_PARAMETER["float32"]

    def largest_tensor(self) -> int:
        """transformers stacks a layer's experts, with the gate and the other half in one tensor."""
        model = self.job.model.config
        stacked = model.experts.count if model.experts else 1
        return max(self.job.model.embedding, stacked * 2 * model.intermediate * model.hidden)

    def _sync(self) -> float:
        job = self.job
        if job.sync and job.recipe.train.lora.rank:  # an adapter is merged in float32
            shapes = (shape for layer in set(job.model.layers) for shape in layer.linears.values())
            return self._sending() + 2 * FLOAT * max(map(math.prod, shapes))
        return self._sending()


@dataclass(frozen=True)
class _ForwardBackward:
    """What lies outside the layers is whole during all of a pass. Each layer is whole while it works."""

    job: Workload
    param_count: ParamCount
    layout: Parallel

    @cached_property
    def _kept(self) -> Activations:
        model = self.param_count.config
        return Activations(self.job, model, self.layout, longest_row(self.job, model, self.layout))

    @cached_property
    def _layers(self) -> Counter[Layer]:
        return Counter(self.param_count.layers)

    @cached_property
    def _layer_size(self) -> float:
        return max(each.size - each.experts + each.experts / self.layout.expert for each in self._layers)

    @property
    def _outside(self) -> int:
        return self.job.itemsize * self.param_count.outside_layers

    @property
    def _is_sharded(self) -> bool:
        return self.layout.ranks > 1

    @cached_property
    def _gathered(self) -> float:
        """The layer at work, and those on their way."""
        ahead = min(max(1, self.job.recipe.train.prefetch_layers), len(self.param_count.layers) - 1)
        return self.job.itemsize * self._layer_size * (1 + ahead * self._is_sharded)

    def forward_only(self) -> list[Usage]:
        # A gathered message is copied out, and stays until the next has arrived.
        arrived = self.job.itemsize * self._layer_size * self._is_sharded
        peaks: list[Usage] = [
            {"buffers": self._outside if self._is_sharded else 0},
            {"buffers": self._gathered + arrived, "activations": self._kept.forward_only()},
            *beside({"activations": 2 * self._kept.states}, self._scoring(0, backward=False)),
        ]
        return beside({"buffers": self._outside}, peaks)

    def both_ways(self, gradients: float) -> list[Usage]:
        job, param_count, kept, lora = self.job, self.param_count, self._kept, self.job.recipe.train.lora
        table = 0 if lora.rank else job.itemsize * param_count.embedding
        layer = max(each.adapters(lora) for each in self._layers) if lora.rank else self._layer_size
        frozen = param_count.tower * job.recipe.train.freeze_vision
        outside = 0 if lora.rank else param_count.outside_layers - frozen
        # During an update's first row, the gradients come as the activations go.
        earlier = gradients * (kept.row.count > 1)
        of_layers = earlier or max(0, gradients - FLOAT * outside / self.layout.ranks)
        total, again = self._activations()
        at_work = self._gathered + table + (job.itemsize + FLOAT) * layer
        peaks: list[Usage] = [
            *beside({"gradients": earlier, "activations": total}, self._scoring(table, backward=True)),
            {"gradients": earlier, "activations": total + again + kept.working(), "buffers": at_work},
            {"gradients": of_layers, "activations": total / len(param_count.layers) + again, "buffers": at_work},
            {
                "gradients": of_layers,
                "buffers": table + self._gathered - job.itemsize * self._layer_size + self._sum(layer),
            },
            # The sum of a tied table's two gradients is a third tensor.
            {"gradients": of_layers, "buffers": table * (3 if param_count.config.tied else 2) + FLOAT * layer},
        ]
        # Only a device has a kernel that pads the tables' gradients without copying them.
        is_padded = job.on_host and param_count.config.vocabulary % self.layout.ranks > 0
        padding = (job.itemsize + FLOAT) * outside + table * (2 - param_count.config.tied) if is_padded else 0
        last: Usage = {"gradients": of_layers, "buffers": max(self._sum(outside), padding)}
        return [*beside({"buffers": self._outside}, peaks), last]

    def _sum(self, parameters: float) -> float:
        """Gradients are copied into one float32 message, of which a part comes back. A rank alone copies it again."""
        is_copied = self.job.copies_to_reduce or not self._is_sharded
        return parameters * (FLOAT + max(self.job.itemsize, FLOAT / self.layout.ranks + FLOAT * is_copied))

    def _activations(self) -> tuple[float, float]:
        """Those that a row keeps, and those of the layer that is computed again."""
        kept, recompute = self._kept, self.job.recipe.train.recompute
        spared = dict.fromkeys(self._layers, 0.0)
        if recompute == "full":
            spared = {layer: kept.layer(layer) - kept.states for layer in self._layers}
        elif recompute == "selective":
            spared = {layer: kept.core(layer) - kept.core_inputs(layer) for layer in self._layers}
        total = sum(count * (kept.layer(layer) - spared[layer]) for layer, count in self._layers.items())
        # Attention alone is computed again when the layer's feed-forward has been freed.
        again = max(0, max(spared.values()) - kept.feed_forward() * (recompute == "selective"))
        return total + kept.norm() + kept.states + kept.tower(), again

    def _scoring(self, gradient: float, backward: bool) -> list[Usage]:
        model, row = self.param_count.config, self._kept.row
        if model.unpackable:
            return scoring_at_once(self.job, row.tokens, row.scored, model.vocabulary)
        return scoring(self.job, row.scored / self.layout.context, model.vocabulary, gradient, backward)
