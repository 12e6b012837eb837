"""One event file on a file system, which knows what it should hold.

Nothing is buffered, so a forked child holds no bytes that it could write again. But a network file
system or a mounted bucket may lose what was written until the file is closed, so that much is
remembered. After any failure the file's size says how much arrived, and the retry goes on from
that byte: a torn record is completed, never followed by another.
"""

from __future__ import annotations

import contextlib
import errno
import io
import itertools
import os

from fastev.format.records import record_ends
from fastev.pipeline.store import NO_ROOM

USEFUL_BYTES = 1 << 16
"""Less room than this, on a disk or in a file, counts as none."""


class Changed(Exception):
    """The file is no longer as we left it."""


class EventFile:
    def __init__(self, path: str, start: bytes, skip: int = 0) -> None:
        self.path = path
        self.recent = bytearray(start)  # What it should hold past `_closed_size`.
        self.failed = False  # Its last write or close.
        self._skip = skip  # How much of the next records is in the file before this one.
        self._closed_size = 0  # When it was last closed without an error.
        self._made = False
        self._reopened = False
        self._closing_failed = False
        self._size_lags = False  # Some mounts count what was written only once it is closed.
        self._stream: io.FileIO | None = None

    @property
    def is_open(self) -> bool:
        return self._stream is not None

    def append(self, records: bytes, close: bool) -> None:
        """After an `OSError`, the next call must have the same records."""
        trusted = self._size_lags and self._stream and not close
        records, arrived = records[self._skip :], len(self.recent) if trusted else self._arrived()
        if arrived < len(self.recent) and self._stream:
            self.failed = self._closing_failed = not self.release()
            arrived = self._arrived()
            self._size_lags = arrived == len(self.recent)
        if self.failed or not self._made:
            if not 0 <= arrived <= len(self.recent) + len(records):
                raise Changed
            missing = memoryview(bytes(self.recent) + records)[arrived:]
        elif arrived == len(self.recent):
            missing = memoryview(records)
        else:
            raise Changed
        self.failed = True
        try:
            while missing:
                missing = missing[(self._stream or self._open()).write(missing) :]
        except OSError:
            self.release()
            raise
        if close or self._closing_failed:  # Until that works again, each write has to prove itself.
            stream, self._stream, self._closing_failed = self._stream, None, True
            if stream:
                stream.close()
            self._closing_failed = False
            self._closed_size += len(self.recent) + len(records)
            self.recent = bytearray()
        else:
            self.recent += records
        self.failed, self._skip = False, 0

    def release(self) -> bool:
        """Give up the descriptor, and say whether that went without an error."""
        stream, self._stream = self._stream, None
        try:
            if stream:
                stream.close()
        except OSError:
            return False
        return True

    def is_spent(self, error: OSError, records: bytes) -> bool:
        """Whether another file may take the records that this one has just refused."""
        if error.errno == errno.EFBIG:
            return self._closed_size + self._whole(records) >= USEFUL_BYTES
        if not self._made:
            return error.errno == errno.EEXIST
        return error.errno not in NO_ROOM and (error.errno != errno.EIO or self._reopened)

    def successor(self, path: str, header: bytes, records: bytes) -> EventFile:
        """The file that goes on with what has not arrived in this one."""
        whole = self._whole(records)
        with contextlib.suppress(OSError):  # Readers pass over a torn record at the end.
            self._cut(whole)
        skip = self._skip + max(whole - len(self.recent), 0)
        file = EventFile(path, header + self.recent[whole:], skip)
        file._size_lags = self._size_lags
        return file

    def take_back(self) -> bool:
        """Remove the records that ran out of room, if that makes room for others.

        A reader may have seen their start, so nothing may be appended afterwards.
        """
        if self._skip or self._arrived() - len(self.recent) < USEFUL_BYTES // 2:
            return False
        self._cut(len(self.recent))
        return True

    def unwritten(self) -> int:
        """How many events may have been lost by a failed close."""
        if not self._closing_failed:
            return 0
        return sum(1 for _ in record_ends(bytes(self.recent))) - (not self._closed_size)

    def _open(self) -> io.FileIO:
        if not self._closed_size:
            os.makedirs(os.path.dirname(self.path), exist_ok=True)
        self._reopened = self._made
        self._stream = stream = io.FileIO(self.path, "a" if self._made else "x")
        self._made = True
        return stream

    def _arrived(self) -> int:
        """How many bytes it holds past `_closed_size`. Negative if some are gone."""
        try:
            return os.stat(self.path).st_size - self._closed_size if self._made else 0
        except FileNotFoundError:
            return -self._closed_size

    def _whole(self, records: bytes) -> int:
        """How many of those bytes are whole records."""
        arrived, ends = self._arrived(), record_ends(bytes(self.recent) + records[self._skip :])
        return max(itertools.takewhile(lambda end: end <= arrived, ends), default=0)

    def _cut(self, kept: int) -> None:
        if self._made and not self._closed_size + kept:
            os.unlink(self.path)
        elif self._arrived() > kept:
            os.truncate(self.path, self._closed_size + kept)
