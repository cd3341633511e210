"""The mathematics of RL, and the types that users' losses, advantages and episodes get."""
