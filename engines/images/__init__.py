"""Engine environments: what they hold and how they are built."""
