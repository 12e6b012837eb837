"""Loading compiled code and launching it, through NVIDIA's driver.

Triton's own launcher would have to be built by a C compiler, in the training process.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence

_HIDDEN_ARGUMENTS = (0, 0, 0, 0)
"""Triton's versions append up to two scratch pointers, which our kernels do not use."""


class Function:
    """A kernel in the current context, whose arguments are all 64 bits wide."""

    def __init__(self, cubin: bytes, name: str, threads: int, shared_bytes: int) -> None:
        module, self._handle = ctypes.c_void_p(), ctypes.c_void_p()
        _call("cuModuleLoadData", ctypes.byref(module), cubin)
        _call("cuModuleGetFunction", ctypes.byref(self._handle), module, name.encode())
        self._shape = 1, 1, threads, 1, 1, shared_bytes

    def launch(self, programs: int, stream: int, arguments: Sequence[int]) -> None:
        count = len(arguments) + len(_HIDDEN_ARGUMENTS)
        values = (ctypes.c_uint64 * count)(*arguments, *_HIDDEN_ARGUMENTS)
        first = ctypes.addressof(values)
        places = (ctypes.c_uint64 * count)(*range(first, first + 8 * count, 8))
        queue = ctypes.c_void_p(stream)
        _call("cuLaunchKernel", self._handle, programs, *self._shape, queue, places, None)


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_library(), name)(*arguments):
        text = ctypes.c_char_p(b"unknown error")
        _library().cuGetErrorString(status, ctypes.byref(text))
        raise RuntimeError(f"{name}: {(text.value or b'').decode()} ({status})")
