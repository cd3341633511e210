"""The sections of a recipe, with every key's default, limits and description."""
