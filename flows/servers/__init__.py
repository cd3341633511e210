"""The local Prefect server, MLflow server and worker."""

# How the local MLflow server gets its password, and how clients send it.
PASSWORD_VARIABLE = "REPRISE_MLFLOW_PASSWORD"
# Not `Authorization`, where MLflow's client and `~/.netrc` put the user's credentials for other servers.
PASSWORD_HEADER = "x-reprise-password"
