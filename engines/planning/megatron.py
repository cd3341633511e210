"""What a rank of Megatron holds, for each stage of the pipeline."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from reprise.artifacts.recipe.schema import Parallel
from reprise.engines.models.config import ModelShape
from reprise.engines.models.layouts import expert_tensor_ranks, padded_vocabulary
from reprise.engines.models.param_count import ParamCount
from reprise.engines.planning.activations import Activations, longest_row, scoring
from reprise.engines.planning.footprint import FLOAT, Footprint, Moment, beside
from reprise.engines.planning.generator import sending
from reprise.engines.planning.job import Job
from reprise.engines.trainers.megatron.raw import raw_settings, under_layout


def trainer_footprints(job: Job) -> list[Footprint]:
    return [_trainer(stage) for stage in _stages(job, job.model, job.recipe.train.parallel)]


def scorer_footprints(job: Job, param_count: ParamCount, layout: Parallel) -> list[Footprint]:
    return [Footprint({"weights": job.width * each.size}, each.scoring()) for each in _stages(job, param_count, layout)]


def _stages(job: Job, param_count: ParamCount, layout: Parallel) -> list["_Stage"]:
    assert isinstance(param_count.model_config, ModelShape)
    train = job.recipe.train if layout is job.recipe.train.parallel else under_layout(job.recipe.train, layout)
    settings = raw_settings(train, job.accelerator, param_count.model_config, job.precision)
    raw = settings["model"] | settings["buffers"]
    ends = {0: "num_layers_in_first_pipeline_stage", layout.pipeline - 1: "num_layers_in_last_pipeline_stage"}
    given = {stage: raw[name] for stage, name in ends.items() if name in raw}
    others = (param_count.model_config.layers - sum(given.values())) // max(1, layout.pipeline - len(given))
    row = longest_row(job, param_count.model_config, layout)
    kept = Activations(job, param_count, layout, row, fused_activation=bool(raw.get("bias_activation_fusion")))
    return [_Stage(job, kept, raw, stage, given.get(stage, others)) for stage in range(layout.pipeline)]


@dataclass(frozen=True)
class _Stage:
    job: Job
    kept: Activations
    raw: dict[str, Any]
    number: int
    layers: int

    @property
    def is_last(self) -> bool:
        return self.number == self.kept.layout.pipeline - 1

    @cached_property
    def vocabulary(self) -> int:
        return padded_vocabulary(self.kept.param_count.model_config, self.kept.layout) // self.kept.layout.tensor

    @property
    def table(self) -> int:
        return self.vocabulary * self.kept.param_count.model_config.hidden

    @cached_property
    def experts(self) -> float:
        return self.layers * self.kept.param_count.layers[0].experts / self.expert_parts

    @cached_property
    def size(self) -> float:
        """This rank's parameters. In a pipeline, both ends have a tied embedding."""
        param_count, layer = self.kept.param_count, self.kept.param_count.layers[0]
        tables = (self.number == 0) + self.is_last
        cut = (layer.size - layer.experts - layer.rest) / self.kept.layout.tensor
        return (
            self.layers * (cut + layer.rest)
            + self.experts
            + self.table * (min(1, tables) if param_count.tied else tables)
        )

    @property
    def expert_parts(self) -> int:
        return self.kept.layout.expert * expert_tensor_ranks(self.kept.layout)

    def scoring(self, backward: bool = False) -> list[Moment]:
        kept, layout = self.kept, self.kept.layout
        in_a_layer: list[Moment] = [] if backward else [{"activations": kept.forward_only()}]
        if not self.is_last:
            return in_a_layer
        # The row's last states are gathered, and the scored ones copied out.
        states = kept.states * layout.tensor * (1 + kept.row.scored / kept.row.tokens)
        scored, gradient = kept.row.scored / layout.context, backward * self.job.width * self.table
        moments = scoring(self.job, scored, self.vocabulary, gradient, backward)
        return [*in_a_layer, *beside({"activations": states}, moments)]

    def activations(self) -> tuple[float, float]:
        """Those that all rows in flight keep, and those that come on top while layers go backward."""
        kept, layer, recompute = self.kept, self.kept.param_count.layers[0], self.job.recipe.train.recompute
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


def _trainer(stage: _Stage) -> Footprint:
    job, param_count, layout, width = stage.job, stage.kept.param_count, stage.kept.layout, stage.job.width
    # Each rank with the same parameters has the master weights and moments of one range of them.
    copies, of_experts = layout.copies * layout.context, layout.ranks // layout.pipeline // stage.expert_parts
    own = (stage.size - stage.experts) / copies + stage.experts / of_experts
    gradient_width = FLOAT if stage.raw.get("grad_reduce_in_fp32", True) else width
    offloaded = 2 * FLOAT * own * job.recipe.train.offload_optimizer
    held: Moment = {
        "weights": width * stage.size,
        "gradients": gradient_width * stage.size + FLOAT * own * (gradient_width < FLOAT),
        "optimizer": (2 + (width < FLOAT)) * FLOAT * own - offloaded,
    }
    moments: list[Moment] = []
    if job.holds_reference:
        reference = _stages(job, job.reference, layout)[stage.number]
        held, moments = {**held, "reference": width * reference.size}, reference.scoring()

    kept, on_top = stage.activations()
    is_first, table = stage.number == 0, width * stage.table
    # A tied table's gradient waits for the embedding's, and their sum is a third tensor. Others are added at once.
    waits = param_count.tied and layout.pipeline == 1
    matrix = 2 * param_count.model_config.intermediate * param_count.model_config.hidden / layout.tensor
    moments += beside({"activations": kept}, stage.scoring(backward=True))
    moments += [{"activations": kept + on_top, "buffers": table * waits + width * matrix}]
    moments += [{"buffers": table * (3 if waits else is_first)}]
    if job.copies_to_reduce:
        reduced = (stage.size - stage.experts) * (copies > 1) + stage.experts * (of_experts > 1)
        moments += [{"buffers": gradient_width * reduced + table * is_first}]
    if offloaded:
        moments += [{"optimizer": 2 * FLOAT * min(own, max(matrix, stage.table * (is_first or stage.is_last)))}]
    return Footprint(held, [*moments, {"sync": sending(job) * is_first}], {"optimizer": offloaded})
