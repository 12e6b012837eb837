"""Users' names as paths below the log directory.

A name stays as it is wherever that is safe. The rest is percent-encoded, which keeps it readable.
"""

from __future__ import annotations

import functools
import os
import posixpath
import re
import zlib

from fastev.inputs.arguments import tag_text

_LONGEST_NAME, _LONGEST_PATH = 200, 800  # In bytes. File systems and object stores allow more.
_RESERVED = r'|[<>:"|?*]|[ .]$' if os.name == "nt" else ""
# TensorBoard would try to read a directory whose name it takes for one of its files.
_UNSAFE = re.compile(
    r"[\x00-\x1f\x7f/\\]|^\.(?=\.?$)|(?<=tf)e(?=vents)|(?<=^projector_config)\." + _RESERVED
)


def directory_name(name: str) -> str:
    """One directory, whatever `name` holds."""
    safe = _UNSAFE.sub(lambda found: f"%{ord(found[0]):02x}", name) or "%00"
    data = safe.encode()
    if len(data) <= _LONGEST_NAME:
        return safe
    return f"{data[: _LONGEST_NAME - 9].decode(errors='ignore')}~{zlib.crc32(data):08x}"


def run_path(name: str) -> str:
    """A directory in which slashes nest, or "" for the log directory itself."""
    path = "/".join(directory_name(part) for part in name.split("/") if part not in ("", "."))
    if len(path.encode()) > _LONGEST_PATH:
        raise ValueError(f"a run's name may have {_LONGEST_PATH} bytes, got {name[:60]!r}...")
    return path


@functools.lru_cache(maxsize=4096)
def scalars_run(main_tag: str, key: str) -> str:
    """The run of one of `add_scalars`' curves."""
    return run_path(f"{tag_text(main_tag).replace('/', '_')}_{tag_text(key)}")


def named_run(root: str, name: str) -> str:
    """The run for a name that may also spell a way to the log directory `root`, or into it."""
    if "://" in root:
        target = posixpath.normpath(name if "://" in name else f"{root}/{name}")
        root = posixpath.normpath(root)
    else:
        resolve = os.path.realpath if os.path.isabs(name) and "\0" not in name else os.path.normpath
        target = resolve(os.path.join(root, name)).replace(os.sep, "/")
        root = root.replace(os.sep, "/")
    return run_path(target[len(root) :] if f"{target}/".startswith(f"{root}/") else name)
