"""How much of the host's memory a process can still take."""

from pathlib import Path

import psutil

# A container's limit, its use, and its counts by kind with the name of the page cache that can be dropped.
_CGROUPS = (
    (Path("/sys/fs/cgroup"), "memory.max", "memory.current", "inactive_file"),
    (Path("/sys/fs/cgroup/memory"), "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def available_memory() -> int:
    """In bytes. psutil knows nothing of a container's limit."""
    available = psutil.virtual_memory().available
    for folder, limit_file, used_file, cache in _CGROUPS:
        if (folder / limit_file).is_file() and (limit := (folder / limit_file).read_text().strip()).isdigit():
            counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            available = min(available, int(limit) - int((folder / used_file).read_text()) + int(counts.get(cache, 0)))
    return available
