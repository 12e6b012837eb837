"""Event files in an object store, through fsspec.

Objects cannot be appended to, so each batch is a whole event file of its own. An upload that is
retried keeps its name and its bytes, so it cannot arrive twice.

Credentials may allow no more than uploads below the log directory. So only an upload has to work:
making a directory, listing one and reading a file are done where they are allowed.
"""

from __future__ import annotations

import contextlib
import functools
import posixpath
from collections.abc import Iterator
from typing import Any

from fastev.pipeline.new_files import NewFiles
from fastev.pipeline.store import BAD_PATH, NO_ROOM, Pieces, Refused, Unfit
from fastev.runtime.diagnostics import require


class RemoteStore:
    batch_bytes = large_bytes = 8 << 20

    def __init__(self, url: str, new_files: NewFiles, linger: float) -> None:
        self.linger = linger
        self.newest: dict[str, str] = {}
        self._url = url
        self._new_files = new_files
        self._parts: dict[str, tuple[str, bytes]] = {}  # Name and header, until the upload works.
        self._forbidden: set[str] = set()  # Runs.
        self._unreadable: dict[str, bytes] = {}  # What we last put in assets that we may not read.

    def prepare(self) -> None:
        """Make the log directory, or raise if it cannot be used."""
        filesystem, root = self._remote
        try:
            filesystem.makedirs(root, exist_ok=True)
        except OSError:
            self._upload_part("", b"")

    @functools.cached_property
    def _remote(self) -> tuple[Any, str]:
        """Made on first use, because a connection does not survive a fork."""
        fsspec = require("fsspec", "remote", f"logging to {self._url}")
        filesystem, root = fsspec.core.url_to_fs(self._url)
        return filesystem, root

    def append(self, run: str, records: bytes) -> None:
        try:
            self._upload_part(run, records)
        except OSError as error:
            if not (run and (error.errno in BAD_PATH or isinstance(error, PermissionError))):
                raise
            if run not in self._forbidden:
                self._upload_part("", b"")  # If that fails too, the storage is out.
                try:
                    self._upload_part(run, records)
                except type(error):
                    self._forbidden.add(run)
                else:
                    return
            del self._parts[run]
            raise Refused(error) from error

    def append_large(self, run: str, records: bytes) -> None:
        try:
            self.append(run, records)
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise
            raise Unfit(error) from error  # The next upload takes its name, and so replaces it.

    def publish_in(self, idle: bool) -> None:
        return None

    def publish(self, idle: bool) -> None:
        pass

    def unpublished(self) -> int:
        return 0

    def read(self, path: str) -> bytes:
        filesystem, root = self._remote
        try:
            return bytes(filesystem.cat_file(posixpath.join(root, path)))
        except FileNotFoundError:
            return b""
        except PermissionError:  # S3 also says this of a missing key, to those who may not list.
            return self._unreadable.setdefault(path, b"")

    def put(self, path: str, data: bytes | Pieces) -> Iterator[None]:
        filesystem, target = self._remote[0], self._place_for(path)
        if isinstance(data, bytes):
            filesystem.pipe_file(target, data)
            if path in self._unreadable:
                self._unreadable[path] = data
            return
        with filesystem.open(target, "wb", block_size=self.batch_bytes) as stream:
            for piece in data:
                stream.write(piece)
                yield

    def close(self) -> None:
        self._new_files.close()

    def forget(self) -> None:
        pass

    def _upload_part(self, run: str, records: bytes) -> None:
        if run not in self._parts:
            name = self._new_files.name(self._listing(run) if self._new_files.resumes(run) else ())
            self._parts[run] = name, self._new_files.header(run)
            self.newest[run] = name
        name, header = self._parts[run]
        self._remote[0].pipe_file(self._place_for(posixpath.join(run, name)), header + records)
        del self._parts[run]
        self._forbidden.discard(run)

    def _place_for(self, path: str) -> str:
        filesystem, root = self._remote
        target = posixpath.join(root, path)
        if "/" in path:
            with contextlib.suppress(OSError):
                filesystem.makedirs(posixpath.dirname(target), exist_ok=True)
        return target

    def _listing(self, run: str) -> list[str]:
        filesystem, root = self._remote
        filesystem.invalidate_cache()
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            return list(filesystem.ls(posixpath.join(root, run), detail=False))
        return []
