"""Logging histograms: snapshot the values or reduce them now, and finish in the background."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from fastev._proto.wire_pb2 import Summary
from fastev.arguments import Stamp
from fastev.arrays import HostValues, is_dtensor
from fastev.diagnostics import naming
from fastev.histogram import Histogram
from fastev.histogram.edges import Bins
from fastev.kernels.cpu import as_quick_as_a_copy, compiled_kernel
from fastev.kernels.dispatch import located
from fastev.kernels.host import host_histogram, zoomed_histogram
from fastev.pipeline.jobs import Job, Output
from fastev.pipeline.pipeline import Pipeline
from fastev.recording.recorder import Recorder
from fastev.recording.snapshots import take_snapshot
from fastev.settings import forced_kernel
from fastev.summaries.histograms import histogram_summary
from fastev.summaries.scalars import scalar_summary

if TYPE_CHECKING:
    from fastev.kernels.torch_kernel import DeviceValues

_MOST_IN_TRANSIT = 1 << 23
# Smaller tensors are mostly Python under the GIL, and larger ones are split among the cores.
_ONE_CORE_EACH = range(1 << 15, 1 << 22)


class Request(NamedTuple):
    """Values to count, and what to do with their histogram in the background."""

    tag: str
    values: Any
    then: Callable[[Histogram], Iterable[Output]]
    zoom: bool = False  # Whether a narrow range gets finer buckets than the default ones.


def log_histograms(
    recorder: Recorder,
    tagged: Iterable[tuple[Any, Any]],
    stamp: Stamp,
    bins: Bins,
    max_bins: int | None,
) -> None:
    requests = []
    for given, values in tagged:
        with naming(given):
            tag = recorder.tag(given, "histogram")
        if is_dtensor(values) and not all(place.is_replicate() for place in values.placements):
            recorder.warn_once(
                "add_histogram logs only this rank's part of a DTensor; "
                "fastev.watch merges the parts of all ranks"
            )
        then = functools.partial(summaries, recorder, tag, max_bins=max_bins)
        requests.append(Request(tag, values, then))
    reduce(recorder, requests, stamp, bins)


def summaries(
    recorder: Recorder, tag: str, histogram: Histogram, max_bins: int | None = None
) -> Iterator[Summary]:
    """What is written for a histogram. Call it in the background."""
    nonfinite = histogram.nans + histogram.infs
    if histogram.num:
        yield histogram_summary(tag, histogram, max_bins)
    elif not nonfinite:
        recorder.warn_once(f"{tag!r} has no values, so no histogram is logged for it")
        return
    if nonfinite:
        recorder.nonfinite_tags.add(tag)
    if tag in recorder.nonfinite_tags:
        yield scalar_summary(f"{tag}/nonfinite", nonfinite)


def reduce(recorder: Recorder, requests: Sequence[Request], stamp: Stamp, bins: Bins) -> None:
    """Count each request's values as they are now. If one is not real numbers, none is counted."""
    forced = forced_kernel()
    if forced == "numba":
        compiled_kernel()  # Loads it here, where its absence can be raised.
    here: list[tuple[Request, Histogram | HostValues]] = []
    away: dict[tuple[object, bool], list[tuple[Request, DeviceValues]]] = {}
    for request in requests:
        values = request.values
        with naming(request.tag):
            source = values if isinstance(values, Histogram) else located(values, bins, forced)
        if isinstance(source, HostValues | Histogram):
            here.append((request, source))
        else:
            away.setdefault((source.data.device, request.zoom), []).append((request, source))
    for batch in away.values():
        _start_on_device(recorder, batch, stamp, bins)
    for request, source in here:
        recorder.pipeline.submit(_job(recorder.pipeline, request, source, stamp, bins))


def _start_on_device(
    recorder: Recorder, batch: list[tuple[Request, DeviceValues]], stamp: Stamp, bins: Bins
) -> None:
    from fastev.kernels import device, torch_kernel

    assert not isinstance(bins, str)
    plan = torch_kernel.Plan(bins, batch[0][0].zoom)
    most = max(_MOST_IN_TRANSIT // (8 * plan.width), 1)
    for at in range(0, len(batch), most):
        requests, values = zip(*batch[at : at + most], strict=True)
        for request, later in zip(requests, device.start(values, plan), strict=True):
            if isinstance(later, str):
                recorder.warn_once(f"{request.tag!r} is skipped: {later}")
            else:
                build = functools.partial(_finish, request.then, later)
                recorder.defer(request.tag, build, stamp, 8 * plan.width)


def _finish(
    then: Callable[[Histogram], Iterable[Output]], later: Callable[[], Histogram]
) -> Iterable[Output]:
    return then(later())


def _job(
    pipeline: Pipeline, request: Request, source: Histogram | HostValues, stamp: Stamp, bins: Bins
) -> Job:
    tag, _, then, zoom = request
    count = zoomed_histogram if zoom else host_histogram
    if isinstance(source, HostValues):
        if not as_quick_as_a_copy(source, bins) and (
            snapshot := take_snapshot(pipeline, [source.data])
        ):
            [data], nbytes, buffer = snapshot
            copy = HostValues(data, source.table, source.implicit_zeros)
            counted: Callable[[], Histogram] = functools.partial(count, copy, bins)
            prepare = None
            if data.size in _ONE_CORE_EACH:
                prepare = counted = functools.cache(counted)
            return Job(tag, lambda: then(counted()), *stamp, "", nbytes, buffer, prepare=prepare)
        source = count(source, bins)
    return Job(tag, functools.partial(then, source), *stamp, nbytes=source.counts.nbytes)
