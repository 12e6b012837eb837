"""`FULL_SWEEP=1`, as in `make test-long`, takes none of the suite's short cuts."""

import os
import random

FULL_SWEEP = os.environ.get("FULL_SWEEP") == "1"


def sampled(cases, count):
    """The same `count` of them at each run, in their order, or all in a full sweep."""
    cases = list(cases)
    places = range(len(cases)) if FULL_SWEEP else random.Random(0).sample(range(len(cases)), count)
    return [cases[place] for place in sorted(places)]
