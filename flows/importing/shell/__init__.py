"""Follows a bash script without running any of it."""
