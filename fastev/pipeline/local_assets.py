"""Whole files on a file system, with as few of its features as will do.

A mounted bucket may be unable to rename a file, to overwrite one or to delete one.
"""

from __future__ import annotations

import contextlib
import errno
import io
import os
from collections.abc import Iterator

from fastev.pipeline.store import Pieces, pieces

_UNSUPPORTED = (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EPERM, errno.EXDEV)


class LocalAssets:
    def __init__(self) -> None:
        self._renames = True

    def put(self, target: str, data: bytes | Pieces) -> Iterator[None]:
        """An earlier file is replaced in one step where the file system can do that."""
        folder = os.path.dirname(target)
        os.makedirs(folder, exist_ok=True)
        if self._renames and os.path.lexists(target):
            draft = os.path.join(folder, f".fastev-{os.getpid()}-{id(self):x}")
            yield from _write(draft, data)
            try:
                os.replace(draft, target)
                return
            except OSError as error:
                _remove(draft)
                self._renames = error.errno not in _UNSUPPORTED
        yield from _write(target, data)


def _write(path: str, data: bytes | Pieces) -> Iterator[None]:
    """A file that could not be finished is removed, since it may have filled the disk."""
    try:
        stream = io.FileIO(path, "w")
    except OSError as error:
        if error.errno not in _UNSUPPORTED or not os.path.lexists(path):
            raise
        os.unlink(path)
        stream = io.FileIO(path, "w")
    try:
        with stream:
            for piece in pieces(data):
                missing = memoryview(piece)
                while missing:
                    missing = missing[stream.write(missing) :]
                yield
    except Exception:
        _remove(path)
        raise


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
