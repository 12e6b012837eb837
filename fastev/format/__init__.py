"""The bytes of event files. No I/O and no threads."""
