"""The benchmark behind `fastev bench`."""
