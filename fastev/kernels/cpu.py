"""Choosing between the numpy kernel and the compiled one.

The compiled kernel is loaded by a caller, once `LARGE` values have come, since an import in the
background could be cut off by a fork or by exit. If the cache does not have it, another process
compiles it while numpy goes on counting, and a later caller loads it.
"""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING, Protocol

from fastev.histogram.edges import DEFAULT, Bins, Edges
from fastev.histogram.tallies import Tallies
from fastev.histogram.value import Histogram
from fastev.inputs.arrays import Array, HostValues
from fastev.kernels import numpy_kernel
from fastev.runtime.diagnostics import require, warn
from fastev.runtime.settings import forced_kernel
from fastev.runtime.threads import on_own_thread

if TYPE_CHECKING:
    from fastev.kernels.processes import Call

LARGE = 1 << 18
"""So many values repay loading the compiled kernel and, in one tensor, counting it in place."""


class HostKernel(Protocol):
    """What the two kernels have in common. Both see the stored values alone."""

    def count(self, values: HostValues, edges: Edges) -> Histogram: ...

    def tally_spans(self, joined: Array, bounds: Array) -> Tallies: ...

    def sum_squares(self, values: HostValues) -> float: ...


_compiled: HostKernel | None = None
_compilation: Call[dict[str, bytes]] | None = None
_may_load = True
_values_seen = 0


def kernel() -> HostKernel:
    return compiled_kernel() or numpy_kernel


def agreed_kernel() -> HostKernel:
    """One that all ranks have, whatever their caches hold. Kernels round sums differently."""
    return kernel() if forced_kernel() else numpy_kernel


def expect(values: int) -> None:
    """So many values are about to be counted. Load the compiled kernel, if that pays."""
    global _may_load, _values_seen
    if not _may_load:
        return
    _values_seen += values
    if _values_seen >= LARGE and not (forced_kernel() or on_own_thread()):
        _may_load = False  # Other callers go on with numpy meanwhile.
        try:
            _may_load = importlib.util.find_spec("llvmlite") is not None and not _load(wait=False)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            warn(f"the compiled kernel did not load ({cause}); going on with numpy")


def as_quick_as_a_copy(values: HostValues, bins: Bins) -> bool:
    """Whether counting these now takes about as long as copying them to count later."""
    return values.data.size >= LARGE and bins is DEFAULT and compiled_kernel() is not None


def compiled_kernel() -> HostKernel | None:
    """The compiled kernel, if it is to be used now. If it is forced, this waits for it."""
    forced = forced_kernel()
    if forced == "jit" and _compiled is None:
        require("llvmlite", "jit", "the compiled kernel")  # The package alone, without LLVM.
        _load(wait=True)
    return None if forced == "numpy" else _compiled


def _load(wait: bool) -> bool:
    """Say whether it is loaded. If not, it is being compiled."""
    global _compiled, _compilation
    from fastev.kernels import jit_loader
    from fastev.kernels.jit_kernel import JitKernel

    if not (code := jit_loader.cached() if wait or not _compilation else None):
        from fastev.kernels.processes import Call

        _compilation = _compilation or Call(jit_loader.compile_and_keep)
        code = _compilation.result(wait)
    if code:
        _compiled = JitKernel(code)
    return bool(code)
