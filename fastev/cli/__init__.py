"""The commands of `python -m fastev`."""
