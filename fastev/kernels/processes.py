"""Running a compiler in a process of its own.

Training then shares no GIL and no lock with it, does not wait for it at a fork or at exit, and
survives its crash.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from fastev.runtime.threads import start_thread

T = TypeVar("T")

_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import _main; _main()"
_LONGEST_SECONDS = 300


class Call(Generic[T]):
    """`function(*arguments)` in a new interpreter. It starts at once, and may outlive this one."""

    def __init__(self, function: Callable[..., T], *arguments: object, **environment: str) -> None:
        self._outcome: tuple[T] | str | None = None
        self._thread: threading.Thread | None = None
        if getattr(sys, "frozen", False) or not sys.executable:
            self._outcome = "this program has no Python to run a compiler with"
            return
        request = pickle.dumps((function, arguments))
        self._thread = start_thread("compile", self._run, request, environment)
        if not self._thread:
            self._outcome = "no thread could be started"

    def result(self, wait: bool = False) -> T | None:
        """What the function returned, or None until it has. Raises if it has failed."""
        if wait and self._thread:
            self._thread.join()
        if isinstance(self._outcome, str):
            raise RuntimeError(self._outcome)
        return self._outcome[0] if self._outcome else None

    def _run(self, request: bytes, environment: dict[str, str]) -> None:
        """Files stand in for pipes, which a forked child of ours would keep open."""
        try:
            with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
                status = subprocess.run(
                    [sys.executable, "-c", _PROGRAM, *map(str, sys.path)],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=errors,
                    env={**os.environ, **environment, "FASTEV_CALL": request.hex()},
                    start_new_session=True,  # A Ctrl-C that training survives must not end it.
                    timeout=_LONGEST_SECONDS,
                ).returncode
                output.seek(0)
                errors.seek(0)
                if answer := output.read():
                    self._outcome = (pickle.loads(answer),)
                else:
                    said = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
                    self._outcome = said or f"its compiler ended with status {status}"
        except Exception as error:
            self._outcome = f"{type(error).__name__}: {error}"


def _main() -> None:
    """Write the result to standard output, and send there nothing else."""
    if hasattr(os, "nice"):
        os.nice(10)
    with open(os.dup(1), "wb") as output:
        os.dup2(2, 1)
        call: Any = pickle.loads(bytes.fromhex(os.environ["FASTEV_CALL"]))
        function, arguments = call
        output.write(pickle.dumps(function(*arguments)))
