"""Event files in an object store, through fsspec.

Objects cannot be appended to, but readers keep their place in one by its name and an offset. So a
run's newest object is uploaded again with each batch at its end, a few times, and then a new one
begins. An upload that is retried keeps its name and its bytes, so no event can arrive twice.

Credentials may allow no more than uploads below the log directory. So only an upload has to work:
making a directory, listing one, and reading or replacing a file are done where they are allowed.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import posixpath
from collections.abc import Iterator
from typing import Any

from fastev.pipeline.new_files import NewFiles
from fastev.pipeline.store import BAD_PATH, NO_ROOM, Pieces, Refused, Unfit
from fastev.runtime.diagnostics import require

_LONGEST_LINGER = 5.0  # A killed job loses this much, and what is being uploaded.


@dataclasses.dataclass
class _Object:
    name: str
    data: bytes  # Its header, and the records that have arrived.
    uploads: int = 0


class RemoteStore:
    batch_bytes = large_bytes = 8 << 20

    def __init__(self, url: str, new_files: NewFiles, object_secs: float, spare_bytes: int) -> None:
        self.linger = min(object_secs, _LONGEST_LINGER)
        self.newest: dict[str, str] = {}
        self._url = url
        self._new_files = new_files
        self._most_uploads = math.ceil(object_secs / _LONGEST_LINGER)
        self._most_bytes = min(spare_bytes, self.batch_bytes)
        self._growing: dict[str, _Object] = {}  # By run.
        self._replaces = False  # Whether that is known to be allowed.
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
            self._growing.pop(run, None)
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
        filesystem.invalidate_cache()  # An old listing would hide what another process has made.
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

    def create(self, path: str, data: bytes) -> None:
        self._remote[0].pipe_file(self._place_for(path), data, mode="create")

    def remove(self, path: str) -> None:
        filesystem, root = self._remote
        filesystem.rm_file(posixpath.join(root, path))

    def close(self) -> None:
        self._growing.clear()
        self._new_files.close()

    def forget(self) -> None:
        pass

    def _upload_part(self, run: str, records: bytes) -> None:
        part = self._object_for(run)
        try:
            self._upload(run, part.name, data := part.data + records)
        except OSError as error:
            if not (part.uploads and error.errno in NO_ROOM):
                raise
            del self._growing[run]  # The records may fit in an object of their own.
            self._upload_part(run, records)
            return
        part.data, part.uploads = data, part.uploads + 1
        self._forbidden.discard(run)
        if sum([len(each.data) for each in self._growing.values()]) >= self._most_bytes:
            # One that has had no upload may hold the header that purges.
            self._growing = {name: each for name, each in self._growing.items() if not each.uploads}
        elif part.uploads >= self._most_uploads:
            del self._growing[run]

    def _object_for(self, run: str) -> _Object:
        part = self._growing.get(run)
        if part and part.uploads and not self._replaces:
            # Tried without new records: after a failure, nobody could tell if those had arrived.
            try:
                self._upload(run, part.name, part.data)
                self._replaces = True
            except Exception:
                part = None
        if part is None:
            name = self._new_files.name(self._listing(run) if self._new_files.resumes(run) else ())
            self._growing[run] = part = _Object(name, self._new_files.header(run))
            self.newest[run] = name
        return part

    def _upload(self, run: str, name: str, data: bytes) -> None:
        self._remote[0].pipe_file(self._place_for(posixpath.join(run, name)), data)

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
