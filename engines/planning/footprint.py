from reprise.engines.trainers.memory.footprint import GIB, Footprint, Part  # noqa
