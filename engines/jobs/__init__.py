"""Entry points of the Ray jobs, one per stage that needs the pool."""
