"""What stages are built from: fingerprints, manifests, Ray jobs, retries and logging."""

import threading

skip_last_checkpoint = threading.Event()
"""Set by a second Ctrl-C. It is here so that the command line gets it without importing a stage."""
