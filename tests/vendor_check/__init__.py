"""Checks, without running any of it, that each version set has the names and signatures that its packages use."""
