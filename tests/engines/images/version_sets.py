"""Every shipped version set, by its device and its engines."""

from reprise.artifacts.recipe.sections.pool import Pool
from reprise.engines.accelerators import find_accelerator

POOLS = [Pool(), Pool(accelerator="cuda"), *(Pool(accelerator="npu", device=each) for each in ("910b", "910c"))]
SETS = {
    "-".join([pool.device or pool.accelerator, *pair]): (pool, pair)
    for pool in POOLS
    for pair in [("megatron", "sglang"), *find_accelerator(pool.accelerator).model(pool.device).specs]
}
