"""What is checked before any device is taken."""
