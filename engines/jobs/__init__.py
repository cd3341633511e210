"""The entry points of the Ray jobs, one for each stage that needs the pool, and the actors that they start."""
