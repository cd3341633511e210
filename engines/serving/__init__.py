"""Answers chat requests with a trained model, on a generator of this machine."""
