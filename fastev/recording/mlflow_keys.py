"""Tags as MLflow's keys. It refuses a whole batch for one key that it cannot use as a path."""

from __future__ import annotations

import functools
import os
import re
import zlib

_REFUSED = re.compile(r"[^\w.\- ]" if os.name == "nt" else r"[^\w.\- :]")
_LONGEST = 250


@functools.lru_cache(maxsize=1 << 14)
def mlflow_key(tag: str) -> str:
    """The tag itself if that is accepted.

    Any other gets "_" for what is refused, and a checksum. So two tags never share a curve, and a
    resumed run has the same keys.
    """
    parts = [_REFUSED.sub("_", part) for part in tag.split("/")]
    key = re.sub(
        r"^\.\.", "__", "/".join("_" if part in ("", ".", "..") else part for part in parts)
    )
    if key == tag and len(tag.encode()) <= _LONGEST:
        return tag
    checksum = f"-{zlib.crc32(tag.encode()):08x}"
    return key.encode()[: _LONGEST - len(checksum)].decode(errors="ignore") + checksum
