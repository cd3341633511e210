"""Training a user's agent, unchanged: it calls a chat API, and Reprise records the tokens behind each reply.

runner.py runs one episode: it starts the agent in a process (processes.py, host.py), lets it reach the policy
through endpoint.py, and takes the tokens from its session (session.py).
"""
