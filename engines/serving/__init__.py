"""Serves a trained model on this machine through OpenAI's chat API, for `reprise serve` and MLflow's pyfunc."""
