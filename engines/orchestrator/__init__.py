"""The training loops, with weight sync, checkpoints, validation and alarms."""
