"""What a rank runs on any back end: the training step, checkpoints and its side of weight sync."""
