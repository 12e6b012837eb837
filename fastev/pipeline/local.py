"""A log directory on a file system, which may be a network's or a mounted bucket.

Those may show a file to others only once it is closed, so none stays open for long. Where a file
cannot be appended to again, or is no longer as we left it, its run goes on in a new one.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import time
from collections.abc import Iterator

from fastev.pipeline.event_file import USEFUL_BYTES, Changed, EventFile
from fastev.pipeline.local_assets import LocalAssets
from fastev.pipeline.new_files import NewFiles
from fastev.pipeline.store import BAD_PATH, NO_ROOM, Pieces, Refused, Unfit
from fastev.runtime.diagnostics import warn

MAX_OPEN_FILES = 32
_MOST_UNPUBLISHED = 4 << 20
_PATH_ERRORS = (*BAD_PATH, errno.EACCES, errno.EPERM, errno.EINVAL, errno.EILSEQ)


class LocalStore:
    linger = 0.0
    batch_bytes = 1 << 20
    large_bytes = USEFUL_BYTES

    def __init__(self, root: str, new_files: NewFiles, open_secs: float, spare_bytes: int) -> None:
        self.newest: dict[str, str] = {}
        self._root = root
        self._new_files = new_files
        self._open_secs = open_secs
        self._most_unpublished = min(spare_bytes, _MOST_UNPUBLISHED)
        self._assets = LocalAssets()
        self._files: dict[str, EventFile] = {}
        self._close_at: dict[str, float] = {}  # For each open file, the earliest first.
        self._reopens = True  # Otherwise closing early would cost a file each time.

    @staticmethod
    def prepare(root: str) -> None:
        """Make the log directory, or raise if it cannot be used."""
        os.makedirs(root, exist_ok=True)
        if not os.access(root, os.W_OK | os.X_OK):
            raise PermissionError(errno.EACCES, "the log directory is not writable", root)

    def append(self, run: str, records: bytes) -> None:
        if run not in self._close_at and len(self._close_at) >= MAX_OPEN_FILES:
            self._close_oldest()
        held = sum([len(self._files[each].recent) for each in self._close_at])
        close = held + len(records) > self._most_unpublished or not self._open_secs
        self._write(run, records, close)

    def append_large(self, run: str, records: bytes) -> None:
        if not (run in self._files and self._files[run].failed):
            with contextlib.suppress(OSError):  # Trying would fill the disk, and cost a file.
                if USEFUL_BYTES <= (free := shutil.disk_usage(self._root).free) < len(records):
                    raise Unfit(f"No space left: {len(records):,} bytes needed, {free:,} free")
        try:
            self.append(run, records)
        except OSError as error:
            file = self._files.get(run)
            if not (error.errno in NO_ROOM and file and file.failed and file.take_back()):
                raise
            self._drop(run)
            raise Unfit(error) from error

    def publish_in(self, idle: bool) -> float | None:
        for run, close_at in self._close_at.items():
            if (idle and self._reopens) or self._files[run].failed:
                return 0.0
            return max(close_at - time.monotonic(), 0.0)
        return None

    def publish(self, idle: bool) -> None:
        while self.publish_in(idle) == 0:
            self._close_oldest()

    def unpublished(self) -> int:
        return sum(file.unwritten() for file in self._files.copy().values())

    def read(self, path: str) -> bytes:
        with self._refusing_bad(path):
            try:
                with open(os.path.join(self._root, path), "rb") as stream:
                    return stream.read()
            except FileNotFoundError:
                return b""

    def put(self, path: str, data: bytes | Pieces) -> Iterator[None]:
        with self._refusing_bad(path):
            yield from self._assets.put(os.path.join(self._root, path), data)

    def create(self, path: str, data: bytes) -> None:
        target = os.path.join(self._root, path)
        with open(target, "xb", buffering=0) as stream, contextlib.suppress(OSError):
            stream.write(data)  # On a full disk it is made all the same.

    def remove(self, path: str) -> None:
        os.unlink(os.path.join(self._root, path))

    def close(self) -> None:
        while self._close_at:
            self._close_oldest()
        self._files.clear()
        self._new_files.close()

    def forget(self) -> None:
        for file in self._files.values():
            file.release()

    def _close_oldest(self) -> None:
        run = next(iter(self._close_at))
        try:
            self._write(run, b"", close=True)
        except Refused as error:
            warn(f"the last events for {run!r} in {self._root} may be lost: {error}")

    def _write(self, run: str, records: bytes, close: bool) -> None:
        try:
            with self._refusing_bad(run):
                self._write_somewhere(run, records, close)
        except Refused:
            self._drop(run)
            raise
        if run in self._files and self._files[run].is_open:
            self._close_at.setdefault(run, time.monotonic() + self._open_secs)
        else:
            self._close_at.pop(run, None)

    def _write_somewhere(self, run: str, records: bytes, close: bool) -> None:
        file, moved = self._files.get(run) or self._begin(run), False
        while True:
            try:
                file.append(records, close)
            except Changed:
                if records:
                    if not run or os.path.isdir(self._root):
                        warn(f"{file.path} was deleted or changed; logging goes on in a new file")
                    file = self._begin(run)
                    continue
                file.release()  # The next events will find it changed too, and say so.
            except OSError as error:
                if (moved and error.errno != errno.EFBIG) or not file.is_spent(error, records):
                    raise
                self._files[run] = file = file.successor(*self._new_file(run), records)
                moved = True
                continue
            if moved:
                self._reopens = False
            return

    def _begin(self, run: str) -> EventFile:
        self._drop(run)
        self._files[run] = file = EventFile(*self._new_file(run))
        return file

    def _new_file(self, run: str) -> tuple[str, bytes]:
        """Its path and its first records."""
        folder = os.path.join(self._root, run)
        resuming = self._new_files.resumes(run) and os.path.isdir(folder)
        self.newest[run] = name = self._new_files.name(os.listdir(folder) if resuming else ())
        return os.path.join(folder, name), self._new_files.header(run)

    def _drop(self, run: str) -> None:
        self._close_at.pop(run, None)
        if file := self._files.pop(run, None):
            file.release()

    @contextlib.contextmanager
    def _refusing_bad(self, path: str) -> Iterator[None]:
        """One unusable path in a sound log directory must not hold up all the others."""
        try:
            yield
        except ValueError as error:
            raise Refused(error) from error
        except OSError as error:
            sound = os.path.isdir(self._root) and os.access(self._root, os.W_OK)
            if path and sound and error.errno in _PATH_ERRORS:
                raise Refused(error) from error
            raise
