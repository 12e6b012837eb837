"""Pure functions from values to messages, one file for each dashboard."""
