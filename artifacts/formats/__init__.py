"""The stored formats that stages and jobs hand to each other. Each carries a version."""
