"""Record framing, the background pipeline, and local and remote files. Knows nothing of tensors."""
