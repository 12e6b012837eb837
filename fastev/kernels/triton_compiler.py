"""Compiling the fused kernel in a process of its own.

Training then shares no GIL and no import lock with the compiler, does not wait for it at a fork or
at exit, and survives its crash. That process needs neither torch, a GPU nor a C compiler, and
Triton's own cache makes all but the first one short.
"""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import pickle
import subprocess
import sys
import tempfile
from typing import NamedTuple

from fastev.kernels.triton_layout import SIGNATURES, WARPS

_PROGRAM = f"""
import json, sys
sys.path[:] = json.loads(sys.argv[1])
from {__name__} import main
main(int(sys.argv[2]))
"""
_LONGEST_WAIT = 300


class Binary(NamedTuple):
    cubin: bytes
    shared_bytes: int


class Compilation:
    """Starts at once, for a compute capability such as 90."""

    def __init__(self, capability: int) -> None:
        self._output, self._errors = (tempfile.TemporaryFile() for _ in range(2))  # noqa: SIM115
        self._outcome: dict[str, Binary] | str | None = None
        self._process = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, json.dumps([*map(str, sys.path)]), str(capability)],
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=self._errors,
            env={**os.environ, "TRITON_INTERPRET": "0"},
            start_new_session=True,  # A Ctrl-C that training survives must not end it.
        )
        atexit.register(self._stop)

    def binaries(self, wait: bool) -> dict[str, Binary] | None:
        """Each function's code, or None until it is there. Raises if the compiler has failed."""
        if wait:
            self._process.wait(_LONGEST_WAIT)
        if self._outcome is None and self._process.poll() is not None:
            self._outcome = self._read()
        if isinstance(self._outcome, str):
            raise RuntimeError(self._outcome)
        return self._outcome

    def _read(self) -> dict[str, Binary] | str:
        with self._output as output, self._errors as errors:
            output.seek(0)
            errors.seek(0)
            with contextlib.suppress(EOFError):
                return {name: Binary(*binary) for name, binary in pickle.load(output).items()}
            said = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
        return said or f"its compiler ended with status {self._process.returncode}"

    def _stop(self) -> None:
        self._process.kill()
        self._process.wait()


def main(capability: int) -> None:
    """Write the binaries to standard output, and send there nothing else."""
    with open(os.dup(1), "wb") as output:
        os.dup2(2, 1)
        import triton
        from triton.backends.compiler import GPUTarget
        from triton.compiler import ASTSource

        from fastev.kernels import triton_source

        binaries = {}
        for name, types in SIGNATURES.items():
            function = getattr(triton_source, name)
            source = ASTSource(function, dict(zip(function.arg_names, types, strict=True)))
            kernel = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": WARPS})
            binaries[name] = kernel.asm["cubin"], kernel.metadata.shared
        pickle.dump(binaries, output)
