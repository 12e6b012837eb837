"""IEEE 754's default arithmetic, whatever mode the thread is in.

`torch.set_flush_denormal` and libraries built with `-ffast-math` make a thread read the least
floats as zero, and the threads that it starts inherit that. The threshold just past an edge at zero
is such a float. Another direction of rounding would move the edges themselves.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import struct
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

[LEAST] = struct.unpack("<d", (1).to_bytes(8, "little"))
"""The least positive float. As a literal it would be zero, if compiled in such a mode."""

_NEGLIGIBLE = 1 / (1 << 60)
_ENVIRONMENT_BYTES = 256  # More than any `fenv_t`.


def in_default_mode(work: Callable[P, T]) -> Callable[P, T]:
    """`work` runs in the default mode, and the thread then gets its own back."""

    @functools.wraps(work)
    def run(*arguments: P.args, **options: P.kwargs) -> T:
        usual = LEAST + LEAST and 1.0 - _NEGLIGIBLE == 1.0 + _NEGLIGIBLE
        if usual or not (found := _c_library()):
            return work(*arguments, **options)
        library, default = found
        own = ctypes.create_string_buffer(_ENVIRONMENT_BYTES)
        library.fegetenv(own)
        try:
            library.fesetenv(default)
            return work(*arguments, **options)
        finally:
            library.fesetenv(own)

    return run


@functools.cache
def _c_library() -> tuple[ctypes.CDLL, Any] | None:
    """The library with `fesetenv`, and its `FE_DFL_ENV`, where we know them."""
    with contextlib.suppress(OSError, ValueError):
        if sys.platform in ("linux", "darwin") and hasattr(
            library := ctypes.CDLL(None), "fesetenv"
        ):
            if hasattr(library, "_FE_DFL_ENV"):
                return library, ctypes.byref(ctypes.c_char.in_dll(library, "_FE_DFL_ENV"))
            return (library, ctypes.c_void_p(-1)) if sys.platform == "linux" else None
    return None
