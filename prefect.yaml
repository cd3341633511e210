# `reprise up` registers this. With a Prefect server of your own, so does `prefect deploy --all`.
name: reprise

# The flow comes from the installed package, so there is no code to fetch.
pull: []

deployments:
  - name: pipeline
    description: Retrain a model from a recipe, and register it in MLflow with a verdict.
    entrypoint: reprise.flows.pipeline.pipeline
    parameters:
      recipe: demo
    work_pool:
      name: reprise
