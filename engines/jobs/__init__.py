"""The entry points of the Ray jobs, one for each stage that needs the pool, and the actors that they start."""

import gc

from reprise.engines.system.processes import GC_THRESHOLD

# Here, since every driver and every actor imports this package before its large libraries.
gc.set_threshold(GC_THRESHOLD)
