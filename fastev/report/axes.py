"""Placing a watcher's steps on the curves of a program that counts in other units, such as epochs.

Both have the time of each point, so a step is placed at what the program had reached by then.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from fastev.inputs.arrays import Array
from fastev.reading.runs import Series

_LAG, _DRIFT = 4, 0.02  # On a device, a step's scalars are written a little later.


def placing(watched: Series[Array], own: Series[Array]) -> Callable[[Array], Array] | None:
    """What turns the watcher's steps into the program's, unless they are the same."""
    times = np.maximum.accumulate(watched.wall_times)
    during = (times[0] <= own.wall_times) & (own.wall_times <= times[-1])
    if np.count_nonzero(during) < 2:
        return None
    ours, theirs = np.interp(own.wall_times[during], times, watched.steps), own.steps[during]
    ours = np.maximum.accumulate(ours)
    if np.median(np.abs(ours - theirs)) <= _LAG + _DRIFT * np.ptp(watched.steps) or not np.ptp(
        ours
    ):
        return None
    slope = (theirs[-1] - theirs[0]) / np.ptp(ours)

    def place(steps: Array) -> Array:
        beyond = steps - np.clip(steps, ours[0], ours[-1])
        placed = np.interp(steps, ours, theirs) + slope * beyond
        return np.asarray(np.maximum(placed, min(theirs.min(), 0)))

    return place
