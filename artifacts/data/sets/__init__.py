"""Training, validation and evaluation sets: reading them whole, deduplicating and auditing them."""
