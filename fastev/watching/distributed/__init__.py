"""Watching on several ranks."""
