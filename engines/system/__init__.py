"""Child processes, leases, process groups and asyncio: what every engine needs from the machine."""
