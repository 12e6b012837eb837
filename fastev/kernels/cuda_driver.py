"""Loading compiled code and launching it, through NVIDIA's driver.

Triton's own launcher would have to be built by a C compiler, in the training process.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import NamedTuple


class Binary(NamedTuple):
    """A compiled function, whose parameters are all 64 bits wide."""

    cubin: bytes
    name: str
    threads: int
    shared_bytes: int
    parameters: int
    hidden_parameters: int  # They follow the others, and get null pointers.


class Function:
    """A kernel in the current context."""

    def __init__(self, binary: Binary) -> None:
        module, self._handle = ctypes.c_void_p(), ctypes.c_void_p()
        _call("cuModuleLoadData", ctypes.byref(module), binary.cubin)
        _call("cuModuleGetFunction", ctypes.byref(self._handle), module, binary.name.encode())
        self._binary = binary
        self._shape = 1, 1, binary.threads, 1, 1, binary.shared_bytes

    def launch(self, programs: int, stream: int, arguments: Sequence[int]) -> None:
        name, parameters = self._binary.name, self._binary.parameters
        if len(arguments) != parameters:
            raise RuntimeError(f"{name} takes {parameters} arguments, not {len(arguments)}")
        count = parameters + self._binary.hidden_parameters
        values = (ctypes.c_uint64 * count)(*arguments)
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
