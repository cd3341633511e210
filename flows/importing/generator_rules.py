"""Flags that a script hands to SGLang or vLLM, as `rollout.raw`."""

from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.schema import Image, Pool
from reprise.artifacts.recipe.section import RawSettings
from reprise.engines.accelerators.base import Accelerator
from reprise.engines.generators.sglang.raw import is_on, read_raw, require_ranks
from reprise.engines.generators.sglang.release import Release, find_release
from reprise.engines.generators.sglang.reserved import why_reserved
from reprise.engines.images.spec import environment_spec
from reprise.flows.importing.table import Fate
from reprise.flows.importing.translation import Translation

# These change only the speed. Others are left to the user, who can put them in `rollout.raw`.
_OF_VLLM = ("enforce-eager", "max-num-batched-tokens", "enable-chunked-prefill", "enable-prefix-caching")
_DIVIDING = ("dp_size", "ep_size", "enable_dp_attention", "enable_dp_lm_head")


def put_raw_flags(job: Translation, accelerator: Accelerator) -> None:
    backend = job.draft.values.get("rollout.backend", "")
    prefixes, passed = job.table.engines.get(backend, ()), job.table.passed_to_vllm.split() * (backend == "vllm")
    names = {flag: flag.rpartition(".")[2] for flag in passed}
    names |= {
        flag: flag.removeprefix(start) for flag in job.launch.flags for start in prefixes if flag.startswith(start)
    }
    release = _release(accelerator) if backend == "sglang" else None
    raw: RawSettings = {}
    flags = {}
    for flag, values in job.launch.flags.items():
        if flag not in names or flag in job.decided or job.table.fate_of(flag, values):
            continue
        name = names[flag].replace("_", "-")
        value = _value_of(values)
        if problem := job.withheld(values) or (_refusal(release, name, value) if release else _not_passed(name)):
            job.decided[flag] = Fate("unmapped", problem)
        else:
            raw[name], flags[name], job.decided[flag] = value, flag, Fate("mapped", f"rollout.raw.{name}")
    for name, fate in _misfits(job, release, raw).items() if release else ():
        job.decided[flags[name]] = fate
        del raw[name]
    for name, value in raw.items():
        job.draft.put(f"rollout.raw.{name}", value if isinstance(value, str) else list(value))


def _value_of(values: list[str]) -> str | tuple[str, ...]:
    if values[:1] in ([], ["True"], ["False"]):
        return "".join(values).lower() or "true"
    return values[0] if len(values) == 1 else tuple(values)


def _release(accelerator: Accelerator) -> Release:
    return find_release(environment_spec(Pool(accelerator=accelerator.name), Image()).versions["sglang"])


def _not_passed(name: str) -> str | None:
    return None if name in _OF_VLLM else "it is not known to be safe. If it is, put it in `rollout.raw`"


def _refusal(release: Release, name: str, value: str | tuple[str, ...]) -> str | None:
    if name not in release.flags:
        return "the SGLang of Reprise's image has no such flag"
    if reason := why_reserved(release.flags[name].field):
        return reason.rpartition(". ")[0]
    try:
        read_raw({name: value}, release.flags, "")
    except InputError:
        return "the SGLang of Reprise's image does not take this value"
    return None


def _misfits(job: Translation, release: Release, raw: RawSettings) -> dict[str, Fate]:
    """The flags that divide a replica's ranks, if they cannot."""
    dividing = {name: value for name, value in raw.items() if release.flags[name].field in _DIVIDING}
    has_size = any(release.flags[name].field == "dp_size" and value != "1" for name, value in dividing.items())
    idle = {name for name in dividing if is_on(raw, name) and not has_size}
    misfits = dict.fromkeys(idle, Fate("not_needed", "SGLang ignores it without a `dp-size` above 1"))
    rest = {name: value for name, value in dividing.items() if name not in idle}
    try:
        require_ranks(read_raw(rest, release.flags, ""), [int(job.draft.values.get("rollout.tensor", 1))])
    except InputError as error:
        misfits |= dict.fromkeys(rest, Fate("unmapped", str(error).rstrip(".")))
    return misfits
