"""The flags that a script hands to its generator, which become `rollout.raw` if the pinned release takes them."""

from collections.abc import Mapping

from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.sections.image import Image
from reprise.artifacts.recipe.sections.pool import Pool
from reprise.artifacts.recipe.sections.train import Train
from reprise.engines.accelerators.base import Accelerator
from reprise.engines.images.spec import environment_spec
from reprise.engines.inference.backends import GENERATORS, Backend
from reprise.engines.inference.flags import Dialect, Flag, Setting, read_raw
from reprise.flows.importing.translation import FlagStatus, Translation

_PARALLEL_FIELDS = ("dp_size", "ep_size", "enable_dp_attention", "enable_dp_lm_head")


def put_raw_flags(job: Translation, accelerator: Accelerator) -> None:
    if (backend := job.draft.values.get("rollout.backend")) not in job.table.engines:
        return
    trainer = job.draft.values.get("train.backend", Train().backend)
    pool = Pool(accelerator=accelerator.name, device=job.draft.values.get("pool.device"))
    release = environment_spec(pool, Image(), trainer, backend).versions[backend]
    engine = GENERATORS[backend]
    known = engine.flags(release)
    settings: dict[str, Setting] = {}
    for flag, values in job.launch.flags.items():
        name = job.table.engine_name_of(flag, backend)
        if not name or flag in job.decided or job.table.status_of(flag, values):
            continue
        found = job.withheld(values) or _setting(name, values, known, engine.dialect, release)
        if isinstance(found, str):
            job.decided[flag] = FlagStatus("unmapped", found)
        else:
            settings[flag] = found
    job.decided |= _unusable(engine, settings, int(job.draft.values.get("rollout.tensor", 1)))
    for flag, each in settings.items():
        if flag not in job.decided:
            job.decided[flag] = FlagStatus("mapped", key := f"rollout.raw.{each.name}")
            job.draft.put(key, list(each.values) if each.values[1:] else each.values[0])


def _setting(name: str, values: list[str], known: Mapping[str, Flag], dialect: Dialect, release: str) -> Setting | str:
    """The setting, or else the reason why the flag cannot be used."""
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


def _unusable(engine: Backend, settings: Mapping[str, Setting], ranks: int) -> dict[str, FlagStatus]:
    """The flags for data and expert parallelism inside a replica that would be ignored or refused."""
    dividing = {flag: each for flag, each in settings.items() if each.flag.field in _PARALLEL_FIELDS}
    has_size = any(each.flag.field == "dp_size" and each.values != ("1",) for each in dividing.values())
    idle = [flag for flag, each in dividing.items() if each.is_on and not has_size]
    unusable = dict.fromkeys(
        idle, FlagStatus("dropped", f"{engine.dialect.title} ignores it without a `dp-size` above 1")
    )
    try:
        engine.require_ranks({each.flag.field: each for flag, each in dividing.items() if flag not in idle}, [ranks])
    except InputError as error:
        return dict.fromkeys(dividing, FlagStatus("unmapped", str(error).rstrip("."))) | unusable
    return unusable
