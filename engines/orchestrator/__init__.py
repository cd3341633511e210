"""The training loops (rl_loop.py, sft_loop.py), with weight sync, checkpoints, validation and alarms."""
