"""From another project's launch script to a recipe."""
