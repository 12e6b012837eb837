"""What the pipeline needs of a place that keeps event files."""

from __future__ import annotations

import errno
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol, runtime_checkable

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EMSGSIZE)
BAD_PATH = (errno.ENAMETOOLONG, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ELOOP)


class Pieces(Protocol):
    """A file's content that is made while it is written, so that it is never in memory whole."""

    def __iter__(self) -> Iterator[bytes]:
        """The content from its start. Each piece takes some milliseconds at most."""

    def __len__(self) -> int:
        """How many bytes of memory this keeps alive."""


class Asset(NamedTuple):
    """A whole file, at a `/`-separated path below the log directory.

    With `merge`, the file becomes `merge(what it holds now or b"", data)`. That may be repeated
    after a failure, so merging the same data twice must change nothing. The data of several such
    assets may be joined and merged at once.
    """

    path: str
    data: bytes | Pieces
    merge: Callable[[bytes, bytes], bytes] | None = None


def pieces(data: bytes | Pieces) -> Iterator[bytes]:
    return iter([data] if isinstance(data, bytes) else data)


class Refused(Exception):
    """This write can never succeed, though the storage is well. It is reported, not retried."""


class Unfit(Exception):
    """The storage has room for smaller writes only. Nothing of this one is left in it."""


class Store(Protocol):
    """Used by one thread at a time.

    A call that raised is repeated before any other is made, unless it raised `Refused` or `Unfit`
    or was about an asset.
    """

    linger: float
    """For how many seconds events are gathered before they are written."""

    batch_bytes: int
    """How much is written at once."""

    large_bytes: int
    """From what size an event is written alone, by `append_large`."""

    newest: dict[str, str]
    """The name of each run's latest file. Any thread may read it."""

    def append(self, run: str, records: bytes) -> None:
        """Add records to the run in this sub-directory ("" for the log directory), exactly once."""

    def append_large(self, run: str, records: bytes) -> None:
        """As `append`, but it may raise `Unfit`."""

    def publish_in(self, idle: bool) -> float | None:
        """The seconds until `publish` has work, or None if no file is open."""

    def publish(self, idle: bool) -> None:
        """Close the files that have been open for long enough, so that other machines see them."""

    def unpublished(self) -> int:
        """How many events it took, but has to write again. Any thread may ask."""

    def read(self, path: str) -> bytes:
        """An asset's content, or b"" if there is none."""

    def put(self, path: str, data: bytes | Pieces) -> Iterator[None]:
        """Replace an asset, in steps between which other calls may be made."""

    def close(self) -> None:
        """Finish all files. Later records go to new ones."""

    def forget(self) -> None:
        """In a forked child, give up the descriptors that it inherited."""


@runtime_checkable
class SharedStore(Store, Protocol):
    """One that other processes may write to as well."""

    def create(self, path: str, data: bytes) -> None:
        """Make a small file, or raise `FileExistsError`. Of several who try, one succeeds."""

    def remove(self, path: str) -> None:
        """Delete a file."""
