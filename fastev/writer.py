"""`SummaryWriter`: signatures and docstrings. The work is done in `fastev.recording`."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Mapping
from time import time
from typing import Any, TypeVar

from fastev.arguments import (
    STEP_LIMIT,
    Stamp,
    items,
    positive_int,
    stamp,
    step_number,
    tag_text,
    utf8,
)
from fastev.diagnostics import naming
from fastev.directories import default_dir
from fastev.events.destination import Destination
from fastev.events.pipeline import Pipeline
from fastev.histogram.edges import Bins, parse_bins
from fastev.recording import Recorder
from fastev.recording.histograms import log_histograms
from fastev.recording.recorder import check_event_size
from fastev.recording.scalars import log_scalars, log_tensor_scalar
from fastev.summaries import text
from fastev.summaries.histograms import raw_histogram_summary

_Self = TypeVar("_Self", bound="SummaryWriter")


class SummaryWriter:
    """Writes event files for TensorBoard, as `torch.utils.tensorboard.SummaryWriter` does.

    Each `add_*` call checks its arguments, takes the values as they are at that moment, and leaves
    the rest to the background. Any thread may call it.

    Args:
        log_dir: A directory or an fsspec URL. By default `runs/<date>_<host><comment>`.
        comment: Ends the default directory's name. Unused when `log_dir` is given.
        purge_step: When resuming, hides what earlier writers logged at this step and later.
        max_queue: Has no effect: the backlog is bounded in bytes, by `max_pending_bytes`.
        flush_secs: For a URL, the longest that events wait to be uploaded. Local files get them
            within a second, whatever this is.
        filename_suffix: Ends the name of each event file.
        max_pending_bytes: The most memory that snapshots and unwritten events may take.
        strict: Make `flush` and `close` raise `OSError` in a storage outage, instead of warning.
        storage_timeout: After how many seconds without an answer storage counts as out.
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str] | None = None,
        comment: str = "",
        purge_step: int | None = None,
        max_queue: int = 10,
        flush_secs: float = 120,
        filename_suffix: str = "",
        *,
        max_pending_bytes: int = 256 << 20,
        strict: bool = False,
        storage_timeout: float = 30,
    ) -> None:
        self.log_dir = log_dir or default_dir(comment)
        self.purge_step = purge_step
        self.max_queue = max_queue
        self.flush_secs = flush_secs
        self.filename_suffix = filename_suffix
        self._strict = strict
        destination = Destination.checked(
            self.log_dir, filename_suffix, flush_secs, max_pending_bytes, storage_timeout
        )
        purge = None if purge_step is None else step_number(purge_step)
        destination.prepare()
        self._connect(Pipeline(destination, purge, synchronous=False))

    def _connect(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._recorder = Recorder(pipeline)
        self._series = self._recorder.series
        weakref.finalize(self, pipeline.close).atexit = False

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the same settings and logs to a file of its own."""
        state = {k: v for k, v in vars(self).items() if k not in ("_recorder", "_series")}
        return {**state, "_pipeline": (self._pipeline.destination, os.getpid())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        destination, pid = state["_pipeline"]
        self._connect(Pipeline(destination, None, synchronous=pid != os.getpid()))

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, exc_type: object, exc_val: object, exc_tb: object) -> None:
        self.close()

    def get_logdir(self) -> str | os.PathLike[str]:
        """The log directory, as it was given."""
        return self.log_dir

    def flush(self) -> None:
        """Return once all that was logged is with the operating system.

        For a URL this uploads only if `flush_secs` is 0. In a storage outage it does not wait.
        """
        self._pipeline.flush(self._may_raise())

    def close(self) -> None:
        """Write everything and release files, threads and memory. Logging again reopens."""
        self._pipeline.close(self._may_raise())

    def _may_raise(self) -> bool:
        """Never over an exception of the user's own."""
        return self._strict and sys.exc_info()[0] is None

    def add_scalar(
        self,
        tag: str,
        scalar_value: Any,
        global_step: int | None = None,
        walltime: float | None = None,
        new_style: bool = False,
        double_precision: bool = False,
    ) -> None:
        """Log a number, or an array or tensor that holds one.

        `new_style` stores it as a tensor, and `double_precision` then as a float64.
        """
        if (
            type(scalar_value) is float
            and type(global_step) is int
            and -STEP_LIMIT <= global_step < STEP_LIMIT
            and walltime is None
            and not new_style
            and type(tag) is str
            and (series := self._series.get(tag))
        ):
            pipeline = self._pipeline
            pipeline.queue.append((series, scalar_value, global_step, time()))
            if len(pipeline.queue) > pipeline.attention:
                pipeline.attend()
            return
        with naming(tag):
            when = stamp(global_step, walltime)
        if new_style:
            log_tensor_scalar(self._recorder, tag, scalar_value, when, double_precision)
        else:
            log_scalars(self._recorder, [("", tag, scalar_value)], when)

    def add_metrics(
        self,
        metrics: Mapping[str, Any],
        global_step: int | None = None,
        walltime: float | None = None,
    ) -> None:
        """Log a step's scalars, each under its key."""
        scalars = [("", tag, value) for tag, value in items(metrics, "metrics")]
        log_scalars(self._recorder, scalars, stamp(global_step, walltime))

    def add_histogram(
        self,
        tag: str,
        values: Any,
        global_step: int | None = None,
        bins: Any = "tensorflow",
        walltime: float | None = None,
        max_bins: int | None = None,
    ) -> None:
        """Log the exact histogram of an array, tensor or list, or a `Histogram`.

        NaN and infinities are counted apart, as the scalar `<tag>/nonfinite`.

        Args:
            bins: "tensorflow" for edges 10% apart, a number of equal buckets, the edges, or the
                name of a rule of `np.histogram_bin_edges`. A `Histogram` keeps its own edges.
            max_bins: Merge neighbouring buckets until there are at most this many.
        """
        with naming(tag):
            options = self._histogram_options(global_step, bins, walltime, max_bins)
        log_histograms(self._recorder, [(tag, values)], *options)

    def add_histograms(
        self,
        histograms: Mapping[str, Any],
        global_step: int | None = None,
        bins: Any = "tensorflow",
        walltime: float | None = None,
        max_bins: int | None = None,
    ) -> None:
        """Log a step's histograms, each under its key, as `add_histogram` would."""
        options = self._histogram_options(global_step, bins, walltime, max_bins)
        log_histograms(self._recorder, items(histograms, "histograms"), *options)

    def _histogram_options(
        self, global_step: Any, bins: Any, walltime: Any, max_bins: Any
    ) -> tuple[Stamp, Bins, int | None]:
        most = None if max_bins is None else positive_int(max_bins, "max_bins")
        return stamp(global_step, walltime), parse_bins(bins), most

    def add_histogram_raw(
        self,
        tag: str,
        min: float,
        max: float,
        num: int,
        sum: float,
        sum_squares: float,
        bucket_limits: Any,
        bucket_counts: Any,
        global_step: int | None = None,
        walltime: float | None = None,
    ) -> None:
        """Log a histogram that is already counted. Each limit is its bucket's right edge."""
        with naming(tag):
            tag = self._recorder.tag(tag, "histogram")
            statistics = {
                "min": min,
                "max": max,
                "num": num,
                "sum": sum,
                "sum_squares": sum_squares,
            }
            summary = raw_histogram_summary(tag, bucket_limits, bucket_counts, **statistics)
            self._recorder.write(tag, summary, stamp(global_step, walltime))

    def add_text(
        self,
        tag: str,
        text_string: str,
        global_step: int | None = None,
        walltime: float | None = None,
    ) -> None:
        """Log text, which TensorBoard renders as Markdown."""
        with naming(tag):
            markdown = utf8(text_string, "text_string")
            check_event_size(len(markdown))
            tag = self._recorder.tag(tag_text(tag) + text.SUFFIX, "text")
            self._recorder.write(
                tag, text.text_summary(tag, markdown), stamp(global_step, walltime)
            )
