"""`FULL_SWEEP=1`, as in `make test-long`, takes none of the suite's short cuts."""

import os

FULL_SWEEP = os.environ.get("FULL_SWEEP") == "1"
