"""Estimates the memory of a Megatron rank, for each stage of the pipeline. Needs no torch."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from reprise.artifacts.formats.checkpoints import BYTES_PER_PARAMETER
from reprise.artifacts.recipe.sections.train import Parallel
from reprise.engines.models.layouts import expert_tensor_ranks, padded_vocabulary
from reprise.engines.models.param_count import ParamCount
from reprise.engines.trainers.megatron.raw import raw_settings, with_layout
from reprise.engines.trainers.memory.activations import Activations, longest_row, scoring
from reprise.engines.trainers.memory.footprint import FLOAT, Footprint, TrainerMemory, Usage, Workload, beside


class MegatronMemory(TrainerMemory):
    def trainer(self) -> list[Footprint]:
        job, layout = self.job, self.job.recipe.train.parallel
        return [_trainer(stage, self._sending()) for stage in _stages(job, job.model, layout)]

    def ref_worker(self, model: ParamCount, layout: Parallel) -> list[Footprint]:
        stages = _stages(self.job, model, layout)
        return [Footprint({"weights": self.job.itemsize * stage.size}, stage.scoring()) for stage in stages]

    def checkpoint(self) -> int:
        return self.job.trained_parameters * BYTES_PER_PARAMETER[self.job.precision]

    def largest_tensor(self) -> int:
        model = self.job.model
        return max(model.embedding, 2 * model.config.intermediate * model.config.hidden)


@dataclass(frozen=True)
class _Activations(Activations):
    """Where Megatron's layers keep other tensors than those of transformers."""

    fused_activation: bool

    @property
    def _values(self) -> int:
        """They are a view of one tensor with the queries and keys."""
        return self._queries + 2 * self._keys

    @property
    def _swiglu_tensors(self) -> int:
        """Unless it is fused, it also adds an offset to the other half."""
        return 2 if self.fused_activation else 4

    @property
    def _swiglu_tensors_at_once(self) -> int:
        return 3 if self.fused_activation else 5

    @property
    def _around_expert(self) -> int:
        """The router's weight is applied to the expert's inner units, and not to its output."""
        return self.model.hidden * self._expert_copies + (not self.fused_activation) * self.model.intermediate

    @property
    def _rotations(self) -> int:
        return 4 * self.model.head_dim * self.layout.tensor

    @property
    def _norm_bytes(self) -> int:
        """Transformer Engine's norm keeps only its input."""
        return self.job.itemsize if self.job.accelerator.has_transformer_engine else super()._norm_bytes


def _stages(job: Workload, param_count: ParamCount, layout: Parallel) -> list["_Stage"]:
    train = job.recipe.train if layout is job.recipe.train.parallel else with_layout(job.recipe.train, layout)
    settings = raw_settings(train, job.accelerator, param_count.config, job.precision)
    raw = settings["model"] | settings["buffers"]
    ends = {0: "num_layers_in_first_pipeline_stage", layout.pipeline - 1: "num_layers_in_last_pipeline_stage"}
    given = {stage: raw[name] for stage, name in ends.items() if name in raw}
    others = (param_count.config.layers - sum(given.values())) // max(1, layout.pipeline - len(given))
    row = longest_row(job, param_count.config, layout)
    kept = _Activations(job, param_count.config, layout, row, fused_activation=bool(raw.get("bias_activation_fusion")))
    return [_Stage(job, param_count, kept, raw, stage, given.get(stage, others)) for stage in range(layout.pipeline)]


@dataclass(frozen=True)
class _Stage:
    job: Workload
    param_count: ParamCount
    kept: Activations
    raw: dict[str, Any]
    number: int
    layers: int

    @property
    def is_last(self) -> bool:
        return self.number == self.kept.layout.pipeline - 1

    @cached_property
    def vocabulary(self) -> int:
        return padded_vocabulary(self.param_count.config, self.kept.layout) // self.kept.layout.tensor

    @property
    def table(self) -> int:
        return self.vocabulary * self.param_count.config.hidden

    @cached_property
    def experts(self) -> float:
        return self.layers * self.param_count.layers[0].experts / self.expert_parts

    @cached_property
    def size(self) -> float:
        """This rank's parameters. In a pipeline, both ends have a tied embedding."""
        param_count, layer = self.param_count, self.param_count.layers[0]
        tables = (self.number == 0) + self.is_last
        cut = (layer.size - layer.experts - layer.rest) / self.kept.layout.tensor
        return (
            self.layers * (cut + layer.rest)
            + self.experts
            + self.table * (min(1, tables) if param_count.config.tied else tables)
        )

    @property
    def expert_parts(self) -> int:
        return self.kept.layout.expert * expert_tensor_ranks(self.kept.layout)

    def scoring(self, backward: bool = False) -> list[Usage]:
        kept, layout = self.kept, self.kept.layout
        in_a_layer: list[Usage] = [] if backward else [{"activations": kept.forward_only()}]
        if not self.is_last:
            return in_a_layer
        # The row's last states are gathered, and the scored ones copied out.
        states = kept.states * layout.tensor * (1 + kept.row.scored / kept.row.tokens)
        scored, gradient = kept.row.scored / layout.context, backward * self.job.itemsize * self.table
        peaks = scoring(self.job, scored, self.vocabulary, gradient, backward)
        return [*in_a_layer, *beside({"activations": states}, peaks)]

    def activations(self) -> tuple[float, float]:
        """The activations of all rows in flight, and those that come on top while layers go backward."""
        kept, layer, recompute = self.kept, self.param_count.layers[0], self.job.recipe.train.recompute
        whole, again = kept.layer(layer), 0.0
        total = self.layers * whole
        if recompute == "selective":
            modules = self.raw.get("recompute_modules", ["core_attn"])
            core = (kept.core(layer) - kept.core_inputs(layer)) * ("core_attn" in modules)
            feed_forward = kept.feed_forward() * bool({"mlp", "moe"} & set(modules))
            # Attention is computed again when the layer's feed-forward has been freed.
            total = self.layers * (whole - core - feed_forward)
            again = max(feed_forward, core + feed_forward - kept.feed_forward())
        elif recompute == "full":
            count = min(self.layers, self.raw.get("recompute_num_layers", 1))
            if self.raw.get("recompute_method") == "block":
                total = count * kept.states + (self.layers - count) * whole
                again = whole * (count == self.layers)
            else:
                total, again = math.ceil(self.layers / count) * kept.states, count * whole
        in_flight = min(kept.row.count, kept.layout.pipeline - self.number)
        # Sequence parallelism gathers a product's input into a buffer that stays.
        gathered = kept.states * kept.layout.tensor * (kept.layout.tensor > 1)
        return in_flight * (total + (kept.norm() if self.is_last else kept.states)) + gathered, again + kept.working()


def _trainer(stage: _Stage, sending: float) -> Footprint:
    job, param_count, layout, itemsize = stage.job, stage.param_count, stage.kept.layout, stage.job.itemsize
    # Each rank with the same parameters has the master weights and moments of one range of them.
    copies, of_experts = layout.copies * layout.context, layout.ranks // layout.pipeline // stage.expert_parts
    own = (stage.size - stage.experts) / copies + stage.experts / of_experts
    gradient_width = FLOAT if stage.raw.get("grad_reduce_in_fp32", True) else itemsize
    offloaded = 2 * FLOAT * own * job.recipe.train.offload_optimizer
    held: Usage = {
        "weights": itemsize * stage.size,
        "gradients": gradient_width * stage.size + FLOAT * own * (gradient_width < FLOAT),
        "optimizer": (2 + (itemsize < FLOAT)) * FLOAT * own - offloaded,
    }
    peaks: list[Usage] = []
    if job.holds_reference:
        reference = _stages(job, job.reference, layout)[stage.number]
        held, peaks = {**held, "reference": itemsize * reference.size}, reference.scoring()

    kept, on_top = stage.activations()
    is_first, table = stage.number == 0, itemsize * stage.table
    # A tied table's gradient waits for the embedding's, and their sum is a third tensor. Others are added at once.
    waits = param_count.config.tied and layout.pipeline == 1
    matrix = 2 * param_count.config.intermediate * param_count.config.hidden / layout.tensor
    peaks += beside({"activations": kept}, stage.scoring(backward=True))
    peaks += [{"activations": kept + on_top, "buffers": table * waits + itemsize * matrix}]
    peaks += [{"buffers": table * (3 if waits else is_first)}]
    if job.copies_to_reduce:
        reduced = (stage.size - stage.experts) * (copies > 1) + stage.experts * (of_experts > 1)
        peaks += [{"buffers": gradient_width * reduced + table * is_first}]
    if offloaded:
        largest = max(matrix, stage.table * (is_first or stage.is_last))
        peaks += [{"optimizer": 2 * FLOAT * min(own, 2 * largest)}]  # two parameters' moments are under way
    return Footprint(held, [*peaks, {"sync": sending}], {"optimizer": offloaded})
