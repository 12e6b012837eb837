"""Event files on a file system.

Nothing is buffered here, so a forked child holds no bytes that it could write again. After a failed
write the file's size says how much arrived, and the retry goes on from that byte: a torn record
is completed, never followed by another. If the file is no longer as we left it, a new one starts.
"""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import io
import os
from collections.abc import Iterator

from fastev.diagnostics import warn
from fastev.pipeline.new_files import NewFiles
from fastev.pipeline.store import Refused

MAX_OPEN_FILES = 32
_PATH_ERRORS = (
    *(errno.ENAMETOOLONG, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ELOOP),
    *(errno.EACCES, errno.EPERM, errno.EINVAL, errno.EILSEQ),
)


@dataclasses.dataclass
class _File:
    path: str
    header: bytes  # Until it has been written.
    size: int = 0  # After the last whole batch.
    made: bool = False


class LocalStore:
    linger = 0.0
    batch_bytes = 1 << 20

    def __init__(self, root: str, new_files: NewFiles) -> None:
        self._root = root
        self._new_files = new_files
        self._files: dict[str, _File] = {}
        self._open: dict[str, io.FileIO] = {}  # Least recently used first.

    @staticmethod
    def prepare(root: str) -> None:
        """Make the log directory, or raise if it cannot be used."""
        os.makedirs(root, exist_ok=True)
        if not os.access(root, os.W_OK | os.X_OK):
            raise PermissionError(errno.EACCES, "the log directory is not writable", root)

    def append(self, run: str, records: bytes) -> None:
        with self._refusing_bad(run):
            file = self._files.get(run) or self._begin(run)
            arrived = self._arrived(file)
            if not 0 <= arrived <= len(file.header) + len(records):
                if not run or os.path.isdir(self._root):
                    warn(f"{file.path} was deleted or changed; logging goes on in a new file")
                file, arrived = self._begin(run), 0
            data = file.header + records
            stream = self._open.pop(run, None) or self._reopen(file)
            try:
                while arrived < len(data):
                    arrived += stream.write(memoryview(data)[arrived:])
            except OSError:
                _close(stream)
                raise
            self._open[run] = stream
            file.size += len(data)
            file.header = b""

    def read(self, path: str) -> bytes:
        with self._refusing_bad(path):
            try:
                with open(os.path.join(self._root, path), "rb") as stream:
                    return stream.read()
            except FileNotFoundError:
                return b""

    def put(self, path: str, data: bytes) -> None:
        folder = os.path.dirname(target := os.path.join(self._root, path))
        draft = os.path.join(folder, f".fastev-{os.getpid()}-{id(self):x}")
        with self._refusing_bad(path):
            os.makedirs(folder, exist_ok=True)
            try:
                with open(draft, "wb") as stream:
                    stream.write(data)
                os.replace(draft, target)
            except OSError:
                with contextlib.suppress(OSError):
                    os.unlink(draft)
                raise

    def close(self) -> None:
        while self._open:
            _close(self._open.popitem()[1])
        self._files.clear()
        self._new_files.close()

    def _begin(self, run: str) -> _File:
        if run in self._open:
            _close(self._open.pop(run))
        folder = os.path.join(self._root, run)
        resuming = self._new_files.resumes(run) and os.path.isdir(folder)
        name = self._new_files.name(os.listdir(folder) if resuming else ())
        self._files[run] = file = _File(os.path.join(folder, name), self._new_files.header(run))
        return file

    @staticmethod
    def _arrived(file: _File) -> int:
        """How many bytes the file holds past its last whole batch. Negative if it is gone."""
        try:
            return os.stat(file.path).st_size - file.size if file.made else 0
        except FileNotFoundError:
            return -1

    def _reopen(self, file: _File) -> io.FileIO:
        if len(self._open) >= MAX_OPEN_FILES:
            _close(self._open.pop(next(iter(self._open))))
        if not file.made:
            os.makedirs(os.path.dirname(file.path), exist_ok=True)
        stream = io.FileIO(file.path, "a")
        file.made = True
        return stream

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


def _close(stream: io.FileIO) -> None:
    try:
        stream.close()
    except OSError as error:  # A network file system may report a lost write only now.
        warn(f"closing {stream.name} failed, so its last events may be missing: {error}")
