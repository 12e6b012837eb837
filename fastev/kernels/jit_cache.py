"""Machine code that is kept between processes, where only this user can write.

A file is named for all that its code depends on, and begins with a digest of that and of the code.
So one that is stale, damaged or for another processor is a miss. Owners and modes are read from
the open directory and file, so nothing can be swapped in after the check.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import stat
from collections.abc import Iterator

_DIGEST_BYTES = 32
_MOST_BYTES = 1 << 20


def read(key: bytes) -> bytes | None:
    with contextlib.suppress(OSError), _directory() as directory:
        with open(_name(key), "rb", opener=functools.partial(_open, directory)) as file:
            digest, code = file.read(_DIGEST_BYTES), file.read(_MOST_BYTES)
        if code and digest == hashlib.sha256(key + code).digest():
            return code
    return None


def write(key: bytes, code: bytes) -> None:
    """Keep the code if that is possible. Any number of processes may do so at once."""
    draft = f"{os.urandom(8).hex()}.part"
    with contextlib.suppress(OSError), _directory() as directory:
        try:
            with open(draft, "xb", opener=functools.partial(_open, directory)) as file:
                file.write(hashlib.sha256(key + code).digest() + code)
            os.replace(draft, _name(key), src_dir_fd=directory, dst_dir_fd=directory)
        except OSError:
            os.unlink(draft, dir_fd=directory)


def _name(key: bytes) -> str:
    return f"kernel-{hashlib.sha256(key).hexdigest()[:32]}.bin"


@contextlib.contextmanager
def _directory() -> Iterator[int]:
    root = os.environ.get("XDG_CACHE_HOME", "")
    path = os.path.join(root if os.path.isabs(root) else os.path.expanduser("~/.cache"), "fastev")
    if not (os.path.isabs(path) and hasattr(os, "geteuid")):
        raise PermissionError("no directory is known to be private")
    os.makedirs(path, 0o700, exist_ok=True)
    directory = _open(None, path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield directory
    finally:
        os.close(directory)


def _open(directory: int | None, name: str, flags: int) -> int:
    """A descriptor of something that is this user's, and that nobody else can write."""
    descriptor = os.open(name, flags | os.O_NONBLOCK, 0o600, dir_fd=directory)
    status = os.fstat(descriptor)
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        os.close(descriptor)
        raise PermissionError(f"another user can write {name}")
    return descriptor
