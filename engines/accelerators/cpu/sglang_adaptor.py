"""Makes SGLang run on a CPU without its compiled kernels, through the hooks of SGLang's plug-in system."""

import gc
import sys
import time
from collections.abc import Callable
from multiprocessing import set_start_method
from types import ModuleType
from typing import Any, NoReturn

from reprise.engines.accelerators.cpu import cores, sglang_attention, sglang_hybrid, sglang_kernels

# SGLang imports these on a CPU, but calls them only to decode speculatively or to move its cache.
_UNUSED_KERNELS = (
    "assign_extend_cache_locs_cpu",
    "assign_req_to_token_pool_cpu",
    "build_tree_kernel_efficient_cpu",
    "copy_all_layer_kv_cache_cpu",
    "fill_accept_out_cache_loc_cpu",
    "fill_bonus_tokens_cpu",
    "verify_tree_greedy_cpu",
)
_PAUSED_SECONDS = 0.001


def _sleep_while_paused(*_: Any) -> None:
    """A paused scheduler would spin on a core that the trainer needs to send the weights."""
    cores.release()
    time.sleep(_PAUSED_SECONDS)


def _fork_children(*_: Any) -> None:
    """Only a device's runtime forbids a fork. Spawned children would import everything again."""
    set_start_method("fork", force=True)
    gc.freeze()  # a child's collections would copy every page that the imports have filled


_ATTENTION = "sglang.srt.layers.attention.torch_native_backend.TorchNativeAttnBackend"
_UPDATER = "sglang.srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
_SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
_HOOKS: dict[str, tuple[str, Callable[..., Any]]] = {
    f"{_ATTENTION}.init_forward_metadata": ("after", sglang_attention.plan_pass),
    f"{_ATTENTION}._run_sdpa_forward_decode": ("around", sglang_attention.attend),
    f"{_ATTENTION}._run_sdpa_forward_extend": ("around", sglang_attention.attend),
    "sglang.srt.layers.quantization.unquant.UnquantizedLinearMethod.apply": ("around", sglang_kernels.linear),
    "sglang.srt.layers.logits_processor.LogitsProcessor._compute_lm_head": ("around", sglang_kernels.logits),
    "sglang.srt.layers.rotary_embedding.base.RotaryEmbedding.forward_native": ("around", sglang_kernels.rotate),
    "sglang.srt.mem_cache.memory_pool._set_kv_buffer_impl": ("replace", sglang_kernels.store_in_cache),
    "sglang.srt.model_loader.weight_utils.initialize_dummy_weights": ("replace", sglang_kernels.fill_weights),
    # Every kind of weight update passes through this one.
    f"{_UPDATER}._observe_weight_load": ("before", sglang_kernels.forget_packed),
    "sglang.srt.layers.sampler.sampling_from_probs_torch": ("replace", sglang_kernels.from_probabilities),
    "sglang.srt.layers.sampler.top_k_top_p_min_p_sampling_from_probs_torch": ("replace", sglang_kernels.from_likeliest),
    "sglang.srt.sampling.sampling_batch_info.SamplingBatchInfo.from_schedule_batch": (
        "after",
        sglang_kernels.keep_seeds,
    ),
    # Each flush of the cache collects garbage, and would look at every object of every import.
    f"{_SCHEDULER}.event_loop_normal": ("before", lambda *_: gc.freeze()),
    f"{_SCHEDULER}.run_batch": ("before", cores.take),
    f"{_SCHEDULER}.on_idle": ("before", cores.release),
    f"{_SCHEDULER}._record_scheduler_state_for_paused_engine": ("before", _sleep_while_paused),
    f"{_UPDATER}.release_memory_occupation": ("after", sglang_kernels.release_pages),
    "sglang.kernels.ops.attention.fla.layernorm_gated.RMSNorm.forward": ("replace", sglang_hybrid.gated_norm),
    "sglang.kernels.ops.elementwise.elementwise.fused_gate_sigmoid_mul_add": (
        "replace",
        sglang_hybrid.add_shared_expert,
    ),
    # The record of each token's experts is pinned for a GPU.
    "sglang.srt.mem_cache.pool_host.common._cuda_host_register": ("replace", lambda *_: None),
    "sglang.srt.configs.update_config.adjust_config_with_unaligned_cpu_tp": (
        "replace",
        sglang_hybrid.with_unpadded_heads,
    ),
    "sglang.srt.entrypoints.engine._set_envs_and_config": ("after", _fork_children),
}


def adapt_sglang() -> None:
    # These cannot be hooks: SGLang's imports need them before it loads any plug-in.
    stand_in = ModuleType("sgl_kernel")
    vars(stand_in).update(dict.fromkeys(_UNUSED_KERNELS, _refuse))
    sys.modules.update({"sgl_kernel": stand_in, "sgl_kernel.mamba": sglang_hybrid.supply_kernels()})

    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    for target, (kind, hook) in _HOOKS.items():
        HookRegistry.register(target, hook, HookType(kind))


def verify_hooks() -> None:
    """Raises if a hook was not applied. SGLang itself only logs that."""
    from sglang.srt.plugins.hook_registry import HookRegistry

    if missing := sorted(_HOOKS.keys() - HookRegistry._patched):
        raise RuntimeError(f"This SGLang is not the pinned one: it has no {', '.join(missing)}.")


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError("This SGLang feature needs compiled kernels, which the CPU environment lacks.")
