"""Writing whole files, of which some are shared by all who log to a directory.

Those take turns by a lock file, since making a new file is the one atomic step that disks, network
file systems and object stores have in common.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Generator, Iterator

from fastev.pipeline.store import Asset, Refused, SharedStore, Store, pieces

STALE_SECONDS = 10.0
"""A lock that has had one holder for this long was left by a process that died."""

_POLL = 0.01
_MOST_ERRORS = 3

_merging: dict[tuple[int, str], object] = {}


class AssetWriter:
    """The storing thread's."""

    def __init__(self, store: Store, root: str) -> None:
        self._store, self._root = store, root
        self._locks = _Locks(store) if isinstance(store, SharedStore) else None

    def write(self, asset: Asset) -> Iterator[None]:
        """In steps. A merge is one step, because others wait for their turn."""
        if asset.merge is None:
            yield from self._store.put(asset.path, asset.data)
            return
        lock = f"{asset.path}.lock"
        token = (yield from self._locks.acquire(lock)) if self._locks else None
        try:
            with _turn_in_process(self._root):
                current = self._store.read(asset.path)
                try:
                    merged = asset.merge(current, b"".join(pieces(asset.data)))
                except Exception as error:
                    raise Refused(error) from error
                for _ in self._store.put(asset.path, merged):
                    pass
        finally:
            if self._locks and token is not None:
                self._locks.remove(lock, token)


class _Locks:
    def __init__(self, store: SharedStore) -> None:
        self._store = store
        self._left: bytes | None = None  # What a lock holds that nobody will remove.

    def acquire(self, lock: str) -> Generator[None, None, bytes | None]:
        """What it has put in the lock, or None where the storage allows no locking."""
        token, errors = os.urandom(8).hex().encode(), 0
        seen, since = None, 0.0
        while errors < _MOST_ERRORS:
            try:
                self._store.create(lock, token)
                return token
            except Exception as error:  # Each storage client has errors of its own.
                holder = self._holder(lock)
                if not (holder or isinstance(error, FileExistsError)):
                    errors += 1
                    continue
            if holder == token:  # The client has repeated a request that had worked.
                return token
            if holder == self._left:
                return None
            if holder != seen:
                seen, since = holder, time.monotonic()
            elif time.monotonic() - since > STALE_SECONDS:
                self.remove(lock, holder)
                seen = None
            time.sleep(_POLL)
            yield
        return None

    def remove(self, lock: str, token: bytes) -> None:
        try:
            self._store.remove(lock)
        except FileNotFoundError:
            pass
        except Exception:
            self._left = self._holder(lock) and token  # Where it cannot be read, it seems empty.

    def _holder(self, lock: str) -> bytes:
        with contextlib.suppress(Exception):
            return self._store.read(lock)
        return b""


@contextlib.contextmanager
def _turn_in_process(root: str) -> Iterator[None]:
    """This holds even without a lock file. A forked child does not wait for its parent's."""
    key, mine = (os.getpid(), root), object()
    while _merging.setdefault(key, mine) is not mine:
        time.sleep(0.001)
    try:
        yield
    finally:
        del _merging[key]
