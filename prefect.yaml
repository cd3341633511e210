# `reprise up` registers these, under the name in REPRISE_TEAM if there is one. On a server that no other team uses,
# so does `prefect deploy --all`, once the work pool is there: prefect work-pool create reprise --type process
name: reprise

# The flows come from the installed package, so there is no code to fetch.
pull: []

deployments:
  - name: pipeline
    description: Retrain a model from a recipe, and register it in MLflow with a verdict.
    entrypoint: reprise.flows.pipeline.pipeline
    work_pool: &work_pool
      name: reprise
  - name: rerun
    description: Continue a run, with overrides or from a stage. Only what they touch is done again.
    entrypoint: reprise.flows.pipeline.rerun
    work_pool: *work_pool
  - name: fork
    description: Start a new run from a checkpoint of another, with other settings.
    entrypoint: reprise.flows.pipeline.fork
    work_pool: *work_pool
  - name: sweep
    description: Train a recipe with many settings, and send the best on validation through the gate.
    entrypoint: reprise.flows.pipeline.sweep
    work_pool: *work_pool
  - name: image
    description: Build the engine environment of a recipe ahead of its runs.
    entrypoint: reprise.flows.single_stages.image
    work_pool: *work_pool
  - name: convert
    description: Turn a Megatron checkpoint into a Hugging Face folder, or back.
    entrypoint: reprise.flows.single_stages.convert
    work_pool: *work_pool
  - name: evaluate
    description: Score a model against the one that a recipe starts from.
    entrypoint: reprise.flows.single_stages.evaluate
    work_pool: *work_pool
  - name: parity
    description: Train one recipe on two set-ups, with several seeds, and tell whether they learn alike.
    entrypoint: reprise.flows.parity.parity
    work_pool: *work_pool
