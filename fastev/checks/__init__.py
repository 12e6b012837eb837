"""Deciding what is wrong, from plain values. It imports no framework and does no I/O."""
