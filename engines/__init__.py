"""What does the work. Knows no Prefect and no MLflow."""
