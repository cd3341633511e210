"""What the `code` reward is made of: `program` finds the code in a response, and a sandbox runs `harness` on it."""
