"""Ray clusters, and the jobs that run on them."""
