"""Where a writer's events go, and within what limits."""

from __future__ import annotations

import os
import sys
from typing import NamedTuple

from fastev.pipeline.local import LocalStore
from fastev.pipeline.new_files import NewFiles
from fastev.pipeline.remote import RemoteStore
from fastev.pipeline.store import Store

_LONGEST_WAIT = 1e6  # Locks refuse a time-out of infinity.


class Destination(NamedTuple):
    """Plain data, from which a copy or a child process makes a store of its own."""

    root: str  # A URL, or an absolute path so that a later `chdir` changes nothing.
    suffix: str
    flush_secs: float
    max_pending_bytes: int
    timeout: float

    @staticmethod
    def checked(
        log_dir: object, suffix: str, flush_secs: float, max_pending_bytes: float, timeout: float
    ) -> Destination:
        """From the writer's arguments."""
        if not isinstance(log_dir, str | os.PathLike):
            raise TypeError(f"log_dir must be a path or a URL, got {log_dir!r}")
        if (
            not isinstance(suffix, str)
            or set(suffix) & {"/", os.sep, "\0"}
            or len(suffix.encode()) > 140
        ):
            raise ValueError(f"filename_suffix must be a short part of a file name, got {suffix!r}")
        if not flush_secs >= 0:
            raise ValueError(f"flush_secs must not be negative, got {flush_secs!r}")
        if not max_pending_bytes >= 1:
            raise ValueError(f"max_pending_bytes must be positive, got {max_pending_bytes!r}")
        if not timeout > 0:
            raise ValueError(f"storage_timeout must be positive, got {timeout!r}")
        path = str(log_dir) if "://" in str(log_dir) else os.fsdecode(log_dir)
        path = path.removeprefix("file://")
        root = path.rstrip("/") if "://" in path else os.path.realpath(path)
        limit = int(min(max_pending_bytes, sys.maxsize))
        return Destination(root, suffix, min(flush_secs, _LONGEST_WAIT), limit, timeout)

    @property
    def remote(self) -> bool:
        return not os.path.isabs(self.root)

    def prepare(self) -> None:
        """Make the log directory, or raise if it cannot be used."""
        if self.remote:
            RemoteStore(self.root, NewFiles(self.suffix, None), 0, 0).prepare()
        else:
            LocalStore.prepare(self.root)

    def store(self, purge_step: int | None) -> Store:
        new_files = NewFiles(self.suffix, purge_step)
        delay = max(0.9 * self.flush_secs - 0.5, self.flush_secs / 2)  # Leaves time for the upload.
        kind = RemoteStore if self.remote else LocalStore
        return kind(self.root, new_files, delay, self.max_pending_bytes // 4)
