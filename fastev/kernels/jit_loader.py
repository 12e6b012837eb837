"""Getting the compiled kernel's code from the cache or the compiler, and making it callable.

The code needs no linker, so loading it needs no LLVM, whose import alone would take many times as
long, and 50 MB for good.
"""

from __future__ import annotations

import ctypes
import importlib
import mmap
import pickle
import pkgutil
import platform
import sys
from typing import Any

import numpy as np

from fastev.kernels import jit_cache

_SOURCES = "kernels/jit_source.py", "kernels/jit_compiler.py", "histogram/table.py"
_MEM_COMMIT_AND_RESERVE, _PAGE_READWRITE, _PAGE_EXECUTE_READ = 0x3000, 0x04, 0x20


def cached() -> dict[str, bytes] | None:
    """Each function's code, if it has been compiled for this processor before."""
    found = jit_cache.read(_key())
    return pickle.loads(found) if found else None


def compile_and_keep() -> dict[str, bytes]:
    """This imports LLVM, so it is for a process of its own."""
    key = _key()  # First, in case an upgrade replaces the sources meanwhile.
    compiler = importlib.import_module("fastev.kernels.jit_compiler")
    code: dict[str, bytes] = compiler.compiled(_processor())
    jit_cache.write(key, pickle.dumps(code, protocol=4))
    return code


def function(code: bytes, arguments: int) -> Any:
    """It takes 64-bit integers, and releases the GIL. Its memory is no longer writable."""
    size, memory = ctypes.c_size_t(len(code)), None
    if sys.platform == "win32":  # There a mapping cannot gain rights that it was made without.
        system = ctypes.WinDLL("kernel32")
        system.VirtualAlloc.restype = ctypes.c_void_p
        address = system.VirtualAlloc(None, size, _MEM_COMMIT_AND_RESERVE, _PAGE_READWRITE)
        ctypes.memmove(address, code, len(code))
        rights = _PAGE_EXECUTE_READ, ctypes.byref(ctypes.c_ulong())
        refused = not system.VirtualProtect(ctypes.c_void_p(address), size, *rights)
    else:
        memory = mmap.mmap(-1, len(code), mmap.MAP_PRIVATE)
        memory.write(code)
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        rights = mmap.PROT_READ | mmap.PROT_EXEC
        refused = ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), size, rights)
    if refused:
        raise PermissionError("this system lets no new code run")
    loaded: Any = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * arguments)(address)
    loaded.memory = memory
    return loaded


def _key() -> bytes:
    """All that the code depends on."""
    sources = [pkgutil.get_data("fastev", name) for name in _SOURCES]
    return repr((sys.platform, sys.maxsize, platform.machine(), _processor(), sources)).encode()


def _processor() -> str:
    """LLVM's name for the instructions that may be used. AVX-512 would only lower the clock."""
    extensions: Any = np.show_config("dicts").get("SIMD Extensions", {})
    present = {*extensions.get("baseline", ()), *extensions.get("found", ())}
    return "x86-64-v3" if "X86_V3" in present or {"AVX2", "FMA3"} <= present else "generic"
