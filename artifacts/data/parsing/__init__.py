"""From a row's columns to an example: its messages, its answer and its images."""
