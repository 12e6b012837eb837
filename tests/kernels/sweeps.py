"""Long sweeps run in part, chosen by `SWEEP_SEED`. With `FULL_SWEEP=1` they run whole."""

import os
import random

FULL = os.environ.get("FULL_SWEEP") == "1"


def sampled(cases, count, salt=""):
    """`count` of the cases, in their order. Sweeps with different salts choose differently."""
    cases = list(cases)
    if FULL or count >= len(cases):
        return cases
    chooser = random.Random(os.environ.get("SWEEP_SEED", "0") + salt)
    return [cases[at] for at in sorted(chooser.sample(range(len(cases)), count))]
