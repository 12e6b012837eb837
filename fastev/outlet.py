"""All that hooks and adapters may ask of a writer, beyond its public methods."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from fastev.arguments import Stamp
from fastev.histogram.edges import DEFAULT
from fastev.pipeline.jobs import Output
from fastev.recording.health import Reporter
from fastev.recording.histograms import Counted, Request, log_histograms, reduce
from fastev.writer import SummaryWriter

__all__ = ["Outlet", "Output", "Reporter"]


class Outlet:
    """Each callable is called in the background, in the order of logging.

    This does not keep the writer alive, which closes when it is collected.
    """

    def __init__(self, writer: SummaryWriter) -> None:
        self._recorder = writer._recorder

    def count(
        self, keyed: Iterable[tuple[Any, Any]], then: Callable[[Counted], None], zoom: bool
    ) -> None:
        """Count values as they are now, and give `then` their histograms. Nothing is written."""
        reduce(self._recorder, keyed, Request(DEFAULT, _silent(then), None, zoom))

    def run(self, name: str, work: Callable[[], None]) -> None:
        """Do something that writes nothing. `name` is for the warning if it fails."""
        self._recorder.defer(name, _silent(work), None)

    def write(
        self, name: str, build: Callable[[], Iterable[Output]], stamp: Stamp, nbytes: int
    ) -> None:
        """Write what `build` returns. Until then it keeps `nbytes` alive."""
        self._recorder.defer(name, build, stamp, nbytes)

    def add_weight(self, tag: str, values: Any, stamp: Stamp) -> None:
        """As `add_histogram`, but a narrow range gets finer buckets."""
        log_histograms(self._recorder, [(tag, values)], stamp, DEFAULT, zoom=True)

    def reporter(self, show_weights: bool) -> Reporter:
        """What turns the histograms of each logged step into something to `write`."""
        return Reporter(self._recorder, show_weights)


def _silent(work: Callable[..., None]) -> Callable[..., tuple[()]]:
    def build(*arguments: Any) -> tuple[()]:
        work(*arguments)
        return ()

    return build
