"""Messages to a group's first rank. They go through its store, so no rank waits for another."""

from __future__ import annotations

import contextlib
import json
import time
from typing import Any

from fastev.watching.distributed.ranks import Ranks, is_running

_COUNT, _CLOSING, _VERDICT, _CLOSED = "messages", "closing", "verdict", "closed"
_PATIENCE_SECONDS = 5.0


class Mailbox:
    def __init__(self, ranks: Ranks) -> None:
        self.size: int = ranks.group.size()
        self._store, self._reads = ranks.store, ranks.group.rank() == 0
        self._read = 0

    def post(self, message: dict[str, Any]) -> None:
        if is_running():
            with contextlib.suppress(RuntimeError):  # The rank that serves the store has left.
                self._store.set(f"{_COUNT}/{self._store.add(_COUNT, 1)}", json.dumps(message))

    def collect(self) -> list[dict[str, Any]]:
        messages = []
        while self._reads and self._store.check([key := f"{_COUNT}/{self._read + 1}"]):
            messages.append(json.loads(self._store.get(key)))
            self._read += 1
            self._store.delete_key(key)
        return messages

    def all_close(self) -> bool:
        """Whether every rank is closing now, so that they can still exchange. All agree on it."""
        if is_running():
            with contextlib.suppress(RuntimeError):
                verdict = str(self._await(_CLOSING, _PATIENCE_SECONDS))
                return bool(self._store.compare_set(_VERDICT, "", verdict) == b"True")
        return False

    def close(self, patient: bool) -> list[dict[str, Any]]:
        """The last messages. If it is `patient`, the first rank gives the others a little time."""
        if is_running():
            with contextlib.suppress(RuntimeError):
                self._await(_CLOSED, _PATIENCE_SECONDS * (patient and self._reads))
                return self.collect()
        return []

    def _await(self, key: str, seconds: float) -> bool:
        """Add this rank to a count, and say whether all are in it after at most so long."""
        deadline, count = time.monotonic() + seconds, self._store.add(key, 1)
        while count < self.size and time.monotonic() < deadline:
            time.sleep(0.01)
            count = self._store.add(key, 0)
        return bool(count >= self.size)
