"""Runs as a summary, as a page, and as a tab in TensorBoard."""
