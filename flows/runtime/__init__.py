"""What happens around a run's stages: attempts, cancellation, reporting, reconciling and clean-up."""
