"""What the rewards that ask a server are built from: `http`, `judge` and `reward_model`."""
