"""Engine environments: their pinned specs, and their builds as virtual environments or container images."""
