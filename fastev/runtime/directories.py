"""Names for run directories."""

import itertools
import os
import socket
import sys
import time


def default_dir(comment: str) -> str:
    """The directory that torch's writer would choose."""
    return os.path.join("runs", f"{time.strftime('%b%d_%H-%M-%S')}_{socket.gethostname()}{comment}")


def script_dir() -> str:
    """A new run directory that is named for the time, the host and the program."""
    script = os.path.splitext(os.path.basename(sys.argv[0]))[0].strip("-")
    return unique_dir(default_dir(script and f"_{script}"))


def unique_dir(path: str | os.PathLike[str]) -> str:
    """Make and return the first of `path`, `path_1`, `path_2`, ... that does not exist yet.

    Processes that race each get a directory of their own.
    """
    base = os.fspath(path).rstrip("/" + os.sep)
    if not base or "://" in base:
        raise ValueError(f"unique_dir needs the name of a local directory, not {path!r}")
    os.makedirs(os.path.dirname(base) or ".", exist_ok=True)
    numbers = itertools.count(1)
    candidate = base
    while True:
        try:
            os.mkdir(candidate)
        except FileExistsError:
            candidate = f"{base}_{next(numbers)}"
        else:
            return candidate
