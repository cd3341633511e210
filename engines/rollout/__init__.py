"""From prompts to scored groups of responses, within the bound on staleness."""
