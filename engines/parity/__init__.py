"""Whether two set-ups of one recipe learn alike."""
