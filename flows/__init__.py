"""What users start: the Prefect flow, the command line and the local services."""
