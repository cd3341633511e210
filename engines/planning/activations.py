from reprise.engines.trainers.memory.activations import longest_row  # noqa
