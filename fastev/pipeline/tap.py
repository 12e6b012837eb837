"""Copies of a pipeline's records, for a listener that must get them on a caller's thread."""

from __future__ import annotations

import collections
import contextlib


class Tap:
    """This one never opens, so the pipeline does nothing for it.

    Once a subclass has opened it, a caller hands over what it has logged before its call returns.
    What the encoder finds that no caller waits for is `late`, and goes with the next call.
    """

    def __init__(self) -> None:
        self.is_open = False
        self.wants_all = False  # Or only scalars.
        self.late: collections.deque[tuple[str, bytes]] = collections.deque()

    def look(self, run: str = "") -> None:
        """Open if a listener has come. Any thread may call it, with a run that will get events."""

    def give(self, run: str, records: bytes, late: bool = False) -> None:
        """Hand records to the listener. It never raises."""

    def catch_up(self) -> None:
        with contextlib.suppress(IndexError):
            while self.late:
                self.give(*self.late.popleft(), late=True)
