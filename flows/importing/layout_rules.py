"""The rules for the accelerator, parallel sizes, replicas and memory, which all projects share."""

import re

from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.sections.pool import Pool
from reprise.artifacts.recipe.sections.train import Parallel
from reprise.engines.accelerators import accelerator_names, find_accelerator, host_accelerator
from reprise.engines.accelerators.base import Accelerator
from reprise.engines.models.layouts import expert_tensor_ranks
from reprise.flows.importing.translation import Translation, Untranslatable

_DEGREES = ("tensor", "pipeline", "context", "expert")


def put_accelerator(job: Translation, script_name: str) -> Accelerator:
    """Each project assumes the devices that Ray calls "GPU", unless the script shows signs of others."""
    known = [find_accelerator(name) for name in accelerator_names() if name != host_accelerator().name]
    usual = next(each for each in known if each.ray_resource == "GPU")
    words = set(re.split(r"[\W_]+", script_name.lower())) | set(job.launch.variables.values())

    def is_meant(accelerator: Accelerator) -> bool:
        signs = (f"{accelerator.collective_backend.upper()}_", accelerator.visible_devices_variable or "=")
        return accelerator.name in words or any(name.startswith(signs) for name in job.launch.variables)

    found = next((each for each in known if each is not usual and is_meant(each)), usual)
    with job.rule():
        job.put("pool.accelerator", job.choice("device", {each.name: each.name for each in known}))
    if "pool.accelerator" not in job.draft.values:
        job.draft.put("pool.accelerator", found.name, "A guess, since no flag names it")
    return find_accelerator(job.draft.values.get("pool.accelerator", found.name))


def put_degrees(job: Translation, accelerator: Accelerator) -> None:
    with job.rule("rollout.tensor"):
        job.put("rollout.tensor", None if job.is_supervised else job.count("replica_size"))
    if not str(job.draft.values.get("rollout.tensor", 1)).isdecimal():
        raise InputError("Here, `rollout.tensor` takes one number, as in rollout.tensor=2.")
    for degree in _DEGREES:
        with job.rule(f"train.parallel.{degree}"):
            job.put(f"train.parallel.{degree}", job.count(degree))
    with job.rule():
        layout = _layout(job)
        if (
            job.text("expert_tensor")
            and layout.expert > 1
            and job.count("expert_tensor") != expert_tensor_ranks(layout)
        ):
            raise Untranslatable("expert_tensor", "with expert parallelism, Reprise keeps each expert whole")
        job.mark("expert_tensor", "dropped", "it follows from `train.parallel`")
    for end in ("first", "last"):
        with job.rule(key := f"train.raw.num_layers_in_{end}_pipeline_stage"):
            if job.text(f"{end}_stage") and _layout(job).pipeline > 1:
                job.put(key, job.count(f"{end}_stage"))
    for kind in ("permute", "router"):
        with job.rule():
            if job.is_on(f"{kind}_fusion") and is_megatron(job):
                if f"moe_{kind}_fusion" not in accelerator.megatron_settings:
                    raise Untranslatable(f"{kind}_fusion", f"Reprise has no such kernel on `{accelerator.name}`")
                job.put(f"train.raw.moe_{kind}_fusion", True)


def is_megatron(job: Translation) -> bool:
    return job.draft.values.get("train.backend", "megatron") == "megatron"


def put_data_parallel(job: Translation, ranks: int) -> None:
    layout = _layout(job)
    if ranks % (model_parallel := layout.tensor * layout.pipeline * layout.context):
        raise Untranslatable("", f"the trainer's {ranks} devices cannot be divided into groups of {model_parallel}")
    job.put("train.parallel.data", ranks // model_parallel)


def _layout(job: Translation) -> Parallel:
    return Parallel(**{degree: job.setting(f"train.parallel.{degree}") for degree in _DEGREES})


def put_replicas(job: Translation, devices: int, in_all: int, per_node: int) -> None:
    if not 0 < (size := int(job.setting("rollout.tensor"))) <= devices:
        raise Untranslatable("replica_size", f"a replica of {size} devices does not fit in {devices}")
    job.put("rollout.replicas", devices // size)
    _put_nodes(job, -(-in_all // per_node))


def put_evaluators(job: Translation, ranks: int, nodes: int) -> None:
    """After SFT, the generators evaluate on the trainer's devices."""
    size = int(job.draft.values.get("rollout.tensor") or job.setting("train.parallel.tensor"))
    job.put("rollout.tensor", size)
    job.put("rollout.replicas", max(1, ranks // size))
    _put_nodes(job, nodes)


def _put_nodes(job: Translation, nodes: int) -> None:
    job.put("pool.nodes", nodes)
    if nodes > 1:
        job.notes.append(f"The job takes {nodes} nodes. Set `pool.kind` in the site file to name their cluster.")


def put_memory(job: Translation) -> None:
    with job.rule("train.micro_batch_tokens"):
        if job.is_on("token_budget_is_on"):
            job.put("train.micro_batch_tokens", job.count("token_budget"))
            job.mark("micro_batch_responses", "dropped", "the budget of tokens takes its place")
        else:
            longest = int(job.setting("data.max_response_tokens")) if job.is_supervised else _longest(job)
            job.put("train.micro_batch_tokens", job.count("micro_batch_responses") * longest // _layout(job).context)
            job.mark("token_budget", "dropped", "the script does not turn it on")
    with job.rule("train.recompute"):
        job.consider("recompute", "layer_checkpoints")
        if job.text("recompute"):
            job.put("train.recompute", job.choice("recompute", {"full": "full", "selective": "selective"}))
        elif not is_megatron(job):
            job.put("train.recompute", "full" if job.is_on("layer_checkpoints") else "none")
    with job.rule():
        recompute = job.draft.values.get("train.recompute") if is_megatron(job) else None
        method, layers = job.text("recompute_method"), job.text("recompute_layers")
        modules = job.items("recompute_modules")
        if recompute == "full" and (method, layers) != ("uniform", "1"):
            job.put("train.raw.recompute_method", method)
            job.put("train.raw.recompute_num_layers", layers)
        elif recompute == "selective" and modules:
            job.put("train.raw.recompute_modules", modules)
    with job.rule("train.offload_optimizer"):
        job.consider("offload_optimizer")
        if job.is_on("offload_weights") and not is_megatron(job):
            job.put("train.offload_weights", True)
        elif job.is_on("offload_optimizer"):
            job.put("train.offload_optimizer", True)
    if not job.is_supervised:
        with job.rule():
            responses = int(job.setting("rollout.prompts")) * int(job.setting("rollout.samples"))
            each = -(-responses // int(job.draft.values.get("rollout.replicas", 1)))
            job.put("rollout.concurrency", min(job.count("concurrency"), each))


def _longest(job: Translation) -> int:
    return int(job.setting("data.max_prompt_tokens")) + int(job.setting("rollout.max_new_tokens"))


def put_timeout(job: Translation) -> None:
    name, unit_seconds = ("timeout_minutes", 60) if job.given("timeout_minutes") else ("timeout_seconds", 1)
    with job.rule():
        if job.text(name) and (seconds := job.count(name) * unit_seconds) > Pool().timeout_seconds:
            job.put("pool.timeout_seconds", seconds)
        else:
            job.mark(name, "dropped", "`pool.timeout_seconds` is at least as long")
