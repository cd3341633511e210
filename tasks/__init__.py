"""The stages of a run, one module for each. flows/graph.py puts them in order. They use Prefect, and no tensors."""
