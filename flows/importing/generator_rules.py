"""Flags that a script hands to SGLang or vLLM, as `rollout.raw`."""

from collections.abc import Mapping

from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.schema import Image, Pool
from reprise.engines.accelerators.base import Accelerator
from reprise.engines.generators.flags import Flag, FlagTable, find_table
from reprise.engines.generators.raw import Dialect, Setting, read_raw
from reprise.engines.generators.sglang.raw import require_ranks
from reprise.engines.generators.sglang.release import find_release
from reprise.engines.generators.sglang.reserved import SGLANG
from reprise.engines.generators.vllm.release import TABLES as VLLM_TABLES
from reprise.engines.generators.vllm.reserved import VLLM
from reprise.engines.images.spec import environment_spec
from reprise.flows.importing.table import Fate
from reprise.flows.importing.translation import Translation

_DIVIDING = ("dp_size", "ep_size", "enable_dp_attention", "enable_dp_lm_head")


def put_raw_flags(job: Translation, accelerator: Accelerator) -> None:
    if (backend := job.draft.values.get("rollout.backend")) not in job.table.engines:
        return
    trainer = job.draft.values.get("train.backend", "megatron")
    pool = Pool(accelerator=accelerator.name, device=job.draft.values.get("pool.device"))
    release = environment_spec(pool, Image(), trainer, backend).versions[backend]
    is_sglang = backend == "sglang"
    known = (find_release(release) if is_sglang else find_table(FlagTable, VLLM_TABLES, VLLM.title, release)).flags
    settings: dict[str, Setting] = {}
    for flag, values in job.launch.flags.items():
        name = job.table.engine_name_of(flag, backend)
        if not name or flag in job.decided or job.table.fate_of(flag, values):
            continue
        found = job.withheld(values) or _setting(name, values, known, SGLANG if is_sglang else VLLM, release)
        if isinstance(found, str):
            job.decided[flag] = Fate("unmapped", found)
        else:
            settings[flag] = found
    job.decided |= _misfits(settings, int(job.draft.values.get("rollout.tensor", 1))) if is_sglang else {}
    for flag, each in settings.items():
        if flag not in job.decided:
            job.decided[flag] = Fate("mapped", key := f"rollout.raw.{each.name}")
            job.draft.put(key, list(each.values) if each.values[1:] else each.values[0])


def _setting(name: str, values: list[str], known: Mapping[str, Flag], dialect: Dialect, release: str) -> Setting | str:
    """Or why there can be none."""
    if name not in known:
        return f"{dialect.title} {release} has no such flag"
    if reason := dialect.why_reserved(known[name].field):
        return reason.rpartition(". ")[0]
    if known[name].takes == "nothing":
        values = [each.lower() for each in values] or ["true"]
    try:
        raw = {name: values[0] if len(values) == 1 else tuple(values)}
        return read_raw(raw, known, dialect, release)[known[name].field]
    except InputError:
        return f"{dialect.title} {release} does not take this value"


def _misfits(settings: Mapping[str, Setting], ranks: int) -> dict[str, Fate]:
    """SGLang's flags that divide a replica's ranks, if they cannot."""
    dividing = {flag: each for flag, each in settings.items() if each.flag.field in _DIVIDING}
    has_size = any(each.flag.field == "dp_size" and each.values != ("1",) for each in dividing.values())
    idle = [flag for flag, each in dividing.items() if each.is_on and not has_size]
    misfits = dict.fromkeys(idle, Fate("dropped", "SGLang ignores it without a `dp-size` above 1"))
    try:
        require_ranks({each.flag.field: each for flag, each in dividing.items() if flag not in idle}, [ranks])
    except InputError as error:
        return dict.fromkeys(dividing, Fate("unmapped", str(error).rstrip("."))) | misfits
    return misfits
