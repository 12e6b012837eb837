"""Runs as terminal text, as a page, and as a tab in TensorBoard."""
