"""A file for each check. `runner` finds them, so a new one is listed nowhere else."""
