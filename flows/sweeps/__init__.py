"""Sweeps: many trial runs of one recipe, of which the best on validation goes on to the gate."""
