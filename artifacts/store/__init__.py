"""The workspace: runs, frozen code, retention, and the object store."""
