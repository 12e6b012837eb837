"""A file for each kind of finding. docs/findings.md has their definitions and false alarms."""
