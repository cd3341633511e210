"""One module per stage. Knows Prefect, and moves no tensors."""
