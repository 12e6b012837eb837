"""The process around fastev: threads, floating-point modes, warnings, settings, run names."""
