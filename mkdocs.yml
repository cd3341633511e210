site_name: Reprise
site_description: Retrain language models by supervised and reinforcement learning, as one repeatable pipeline.
site_dir: build/site
strict: true

theme:
  name: material
  font: false  # the site loads nothing from another host
  features: [navigation.sections, content.code.copy]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start: [index.md, install.md, tutorial.md, glossary.md]
  - Concepts:
      - concepts/pipeline.md
      - concepts/rollouts.md
      - concepts/algorithms.md
      - concepts/verdict.md
  - How to train:
      - how-to/recipes.md
      - how-to/import.md
      - how-to/data.md
      - how-to/sft.md
      - how-to/phases.md
      - how-to/rewards.md
      - how-to/judges.md
      - how-to/code.md
      - how-to/agents.md
      - how-to/tools.md
      - how-to/custom-loss.md
      - how-to/evaluate.md
      - how-to/serve.md
  - How to scale:
      - how-to/plan.md
      - how-to/rehearse.md
      - how-to/large-models.md
      - how-to/generators.md
      - how-to/clusters.md
      - how-to/images.md
      - how-to/gpus.md
      - how-to/ascend.md
      - how-to/doctor.md
      - how-to/parity.md
  - How to operate:
      - how-to/checkpoints.md
      - how-to/monitor.md
      - how-to/experiments.md
      - how-to/post-mortems.md
      - how-to/schedule.md
      - how-to/operate.md
      - how-to/platform.md
      - how-to/troubleshoot.md
  - Reference:
      - reference/recipe.md
      - reference/shipped-recipes.md
      - reference/cli.md
      - reference/python.md
      - reference/data-formats.md
      - reference/rewards.md
      - reference/metrics.md
      - reference/stored-formats.md
      - reference/support.md
      - performance.md
  - Development:
      - architecture.md
      - development/extending.md
      - development/testing.md
