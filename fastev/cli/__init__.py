"""The commands of `fastev`."""
