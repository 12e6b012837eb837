"""Letters to a group's first rank. They go through its store, so no rank waits for another."""

from __future__ import annotations

import contextlib
import json
import time
from typing import Any

from fastev.watching.ranks import Ranks, is_running

_COUNT, _CLOSED = "letters", "closed"
_PATIENCE_SECONDS = 5.0


class Mailbox:
    def __init__(self, ranks: Ranks) -> None:
        self.size: int = ranks.group.size()
        self._store, self._reads = ranks.store, ranks.group.rank() == 0
        self._read = 0

    def post(self, letter: dict[str, Any]) -> None:
        if is_running():
            with contextlib.suppress(RuntimeError):  # The rank that serves the store has left.
                self._store.set(f"{_COUNT}/{self._store.add(_COUNT, 1)}", json.dumps(letter))

    def collect(self) -> list[dict[str, Any]]:
        letters = []
        while self._reads and self._store.check([key := f"{_COUNT}/{self._read + 1}"]):
            letters.append(json.loads(self._store.get(key)))
            self._read += 1
            self._store.delete_key(key)
        return letters

    def close(self, patient: bool) -> list[dict[str, Any]]:
        """The last letters. If it is `patient`, the first rank gives the others a little time."""
        if is_running():
            with contextlib.suppress(RuntimeError):
                deadline = time.monotonic() + _PATIENCE_SECONDS * (patient and self._reads)
                closed = self._store.add(_CLOSED, 1)
                while closed < self.size and time.monotonic() < deadline:
                    time.sleep(0.01)
                    closed = self._store.add(_CLOSED, 0)
                return self.collect()
        return []
