"""Event files as arrays: `fastev.read`."""
