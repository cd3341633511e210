"""The record outside the workspace: MLflow's runs, its model registry, and the webhook."""
