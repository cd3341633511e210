"""The devices that the recipe is for, which of them train and which generate, and whether a model fits."""

from dataclasses import dataclass, replace
from pathlib import Path

from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.draft import RecipeDraft
from reprise.artifacts.recipe.schema import Recipe
from reprise.engines.accelerators import accelerator_names, find_accelerator, host_accelerator
from reprise.engines.accelerators.base import Accelerator
from reprise.engines.accelerators.vendor_tools import ToolError, VisibilityError
from reprise.engines.planning.job import Job
from reprise.engines.planning.options import SearchSpace
from reprise.engines.planning.plan import MARGIN
from reprise.engines.trainers.memory.footprint import GIB
from reprise.flows.init.training import Phases, first_phase
from reprise.flows.recipe_files import SITE_ONLY, read_recipe

_LAYOUT = ("train.parallel.", "placement.", "rollout.replicas", "rollout.tensor")


@dataclass(frozen=True)
class Hardware:
    accelerator: Accelerator
    device: str | None = None
    count: int = 0
    """0 on a CPU, and on a cluster, whose size the user chooses."""
    memory_gib: float | None = None

    @property
    def is_host(self) -> bool:
        return self.accelerator.name == host_accelerator().name

    def fits(self, recipe: Recipe) -> bool:
        """Whether every phase fits in memory, by the estimate of `reprise plan`."""
        pool = recipe.pool.model_copy(update={"accelerator": self.accelerator.name, "device": self.device})
        for phase in recipe.each_phase().values():
            job = Job.of(phase.model_copy(update={"pool": pool}))
            if self.memory_gib and not pool.memory_gib:
                job = replace(job, memory=int(self.memory_gib * GIB))
            if not job.memory or not SearchSpace(job, 1 - MARGIN).fits(job):
                return False
        return True


def find_hardware(draft: RecipeDraft, directory: Path) -> Hardware:
    site = read_recipe(SITE_ONLY, [], directory).pool
    host, chosen, model = host_accelerator(), draft.values.get("pool.accelerator"), draft.values.get("pool.device")
    if not site.model_copy(update={"kind": draft.values.get("pool.kind", site.kind)}).is_local:
        return Hardware(find_accelerator(chosen or site.accelerator), model or site.device, 0, site.memory_gib)
    for name in [chosen] if chosen else accelerator_names():
        accelerator = find_accelerator(name)
        try:
            devices = [] if name == host.name else accelerator.detect()
        except (ToolError, VisibilityError) as error:
            raise InputError(f"{error}\nSee `reprise doctor`, or add pool.accelerator={host.name}.") from None
        except InputError:
            continue
        if devices:
            draft.put("pool.accelerator", name, f"{len(devices)} x {devices[0].name}")
            if devices[0].model:
                draft.put("pool.device", devices[0].model)
            memory = min(each.memory_gib or 0 for each in devices)
            return Hardware(accelerator, model or devices[0].model, len(devices), memory or None)
    draft.put("pool.accelerator", host.name, "No GPU or NPU was found")
    return Hardware(host)


def put_layout(draft: RecipeDraft, hardware: Hardware, phases: Phases, directory: Path) -> None:
    """Gives every device work in each phase, unless the user has set any part of the layout."""
    if not hardware.count or draft.has(*_LAYOUT):
        return
    if phases.has_sft and hardware.count > 1:
        ranks = min(hardware.count, first_phase(draft, directory).train.batch_size)
        draft.put(f"{phases.sft_prefix}train.parallel.data", ranks, "Devices that train")
        if not phases.has_rl:
            draft.put("rollout.replicas", hardware.count, "They evaluate after training, on the same devices")
    if phases.has_rl and hardware.count == 1:
        draft.put("placement.colocate", True, "Training and generating take turns on the one device")
        if not hardware.accelerator.has_ipc:
            draft.put("rollout.sync", "disk")
    elif phases.has_rl:
        recipe = draft.recipe(directory)
        responses = recipe.rollout.prompts * recipe.rollout.samples // recipe.train.updates_per_step
        ranks = max(each for each in range(1, hardware.count // 2 + 1) if responses % each == 0)
        draft.put("train.parallel.data", ranks, "Devices that train in RL")
        draft.put("rollout.replicas", hardware.count - ranks, "Devices that generate")
