"""The SGLang generator: a server in a child process, and its client."""
