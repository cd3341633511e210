"""A recipe made small enough for this machine, with a tiny random twin of its model. Only one module needs torch."""
