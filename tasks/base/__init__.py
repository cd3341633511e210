"""What stages are built from: fingerprints, manifests, Ray jobs, retries and logging."""
