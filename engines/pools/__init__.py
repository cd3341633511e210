"""Pools: the Ray clusters that jobs run on. base.py has the interface, and backends.py lists the kinds."""
