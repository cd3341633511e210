"""Files on disk: atomic writes, digests, locks, versioned documents, and Hugging Face model folders."""
