"""Choosing between the numpy kernel and the compiled one.

Loading the compiled kernel takes about a second, and several the first time. So it starts only once
numpy has spent as long as that, and on a thread of its own, while numpy goes on counting.
"""

from __future__ import annotations

import atexit
import importlib
import importlib.util
import os
import threading
from typing import Protocol

from fastev.histogram.edges import DEFAULT, Bins, Edges
from fastev.histogram.tallies import Tallies
from fastev.histogram.value import Histogram
from fastev.inputs.arrays import Array, HostValues
from fastev.kernels import numpy_kernel
from fastev.runtime.diagnostics import require, warn
from fastev.runtime.settings import forced_kernel
from fastev.runtime.threads import start_thread

LOAD_AFTER_VALUES = 1 << 28
_FIXED_COST_IN_VALUES = 1 << 13
_IN_PLACE_FROM = 1 << 18
_LONGEST_LOAD_SECONDS = 60


class HostKernel(Protocol):
    """What the two modules have in common. Both see the stored values alone."""

    def count(self, values: HostValues, edges: Edges) -> Histogram: ...

    def tally_spans(self, joined: Array, bounds: Array) -> Tallies: ...

    def sum_squares(self, values: HostValues) -> float: ...


_compiled: HostKernel | None = None
_loader: threading.Thread | None = None
_may_load = True
_work_done = 0


def kernel() -> HostKernel:
    return compiled_kernel() or numpy_kernel


def kernel_for(values: int) -> HostKernel:
    """The kernel that is about to count so many values in one call."""
    global _work_done
    if compiled := compiled_kernel():
        return compiled
    _work_done += values + _FIXED_COST_IN_VALUES
    expect(0)
    return numpy_kernel


def expect(values: int) -> None:
    """Start loading the compiled kernel, if that pays with so many values still to come."""
    global _may_load, _loader
    if _may_load and _work_done + values >= LOAD_AFTER_VALUES and not forced_kernel():
        _may_load = False
        if importlib.util.find_spec("numba"):
            _loader = start_thread("load", _load_or_warn)


def as_quick_as_a_copy(values: HostValues, bins: Bins) -> bool:
    """Whether counting these now takes about as long as copying them to count later."""
    large = values.data.size >= _IN_PLACE_FROM and bins is DEFAULT
    return large and compiled_kernel() is not None


def compiled_kernel() -> HostKernel | None:
    """The compiled kernel, if it is to be used now. If it is forced, this waits for it."""
    forced = forced_kernel()
    if forced == "numba" and _compiled is None:
        require("numba", "jit", "FASTEV_KERNEL=numba")
        _load()
    return None if forced == "numpy" else _compiled


def _load() -> None:
    global _compiled
    _compiled = importlib.import_module("fastev.kernels.numba_kernel")


def _load_or_warn() -> None:
    try:
        _load()
    except Exception as error:
        warn(f"numba did not load ({type(error).__name__}: {error}); going on with numpy")


def _finish_loading() -> None:
    """A child must not inherit the locks of an import or a compilation, nor an exit cut one off."""
    if _loader and _loader is not threading.current_thread():
        _loader.join(_LONGEST_LOAD_SECONDS)


atexit.register(_finish_loading)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_finish_loading)
