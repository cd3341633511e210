"""The local Prefect server, MLflow server and worker."""
