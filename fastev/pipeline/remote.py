"""Event files in an object store, through fsspec.

Objects cannot be appended to, so each batch is a whole event file of its own. An upload that is
retried keeps its name and its bytes, so it cannot arrive twice.
"""

from __future__ import annotations

import contextlib
import functools
import posixpath
from typing import Any

from fastev.diagnostics import require
from fastev.pipeline.new_files import NewFiles


def _connect(url: str) -> tuple[Any, str]:
    filesystem, root = require("fsspec", "remote", f"logging to {url}").core.url_to_fs(url)
    return filesystem, root


class RemoteStore:
    batch_bytes = 8 << 20

    def __init__(self, url: str, new_files: NewFiles, flush_secs: float) -> None:
        self.linger = max(0.9 * flush_secs - 0.5, flush_secs / 2)  # Leaves time for the upload.
        self._url = url
        self._new_files = new_files
        self._part: tuple[str, bytes] | None = None  # The path and header of an upload under way.

    @staticmethod
    def prepare(url: str) -> None:
        """Make the log directory, or raise if it cannot be used."""
        filesystem, root = _connect(url)
        filesystem.makedirs(root, exist_ok=True)

    @functools.cached_property
    def _remote(self) -> tuple[Any, str]:
        """Made on first use, because a connection does not survive a fork."""
        return _connect(self._url)

    def append(self, run: str, records: bytes) -> None:
        if self._part is None:
            name = self._new_files.name(self._listing(run) if self._new_files.resumes(run) else ())
            self._part = posixpath.join(run, name), self._new_files.header(run)
        path, header = self._part
        self.put(path, header + records)
        self._part = None

    def read(self, path: str) -> bytes:
        filesystem, root = self._remote
        try:
            return bytes(filesystem.cat_file(posixpath.join(root, path)))
        except FileNotFoundError:
            return b""

    def put(self, path: str, data: bytes) -> None:
        filesystem, root = self._remote
        target = posixpath.join(root, path)
        if "/" in path:
            filesystem.makedirs(posixpath.dirname(target), exist_ok=True)
        filesystem.pipe_file(target, data)

    def close(self) -> None:
        self._new_files.close()

    def _listing(self, run: str) -> list[str]:
        filesystem, root = self._remote
        filesystem.invalidate_cache()
        with contextlib.suppress(FileNotFoundError):
            return list(filesystem.ls(posixpath.join(root, run), detail=False))
        return []
