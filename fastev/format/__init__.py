"""The bytes and names of event files. No I/O, no clock and no threads."""
