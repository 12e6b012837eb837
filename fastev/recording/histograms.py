"""Logging histograms: snapshot the values or reduce them now, and finish in the background."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from fastev.arguments import Stamp
from fastev.arrays import HostValues, is_dtensor
from fastev.diagnostics import naming
from fastev.histogram import Histogram
from fastev.histogram.edges import Bins
from fastev.kernels import rows
from fastev.kernels.cpu import as_quick_as_a_copy, compiled_kernel
from fastev.kernels.dispatch import located
from fastev.kernels.host import host_histogram, zoomed_histogram
from fastev.kernels.protocol import DeviceValues, Plan
from fastev.pipeline.jobs import Job, Output
from fastev.pipeline.pipeline import Pipeline
from fastev.recording.recorder import Recorder
from fastev.recording.snapshots import take_snapshot
from fastev.settings import forced_kernel
from fastev.summaries.histograms import histogram_summaries
from fastev.summaries.scalars import scalar_summary

# Smaller tensors are mostly Python under the GIL, and larger ones are split among the cores.
_ONE_CORE_EACH = range(1 << 15, 1 << 22)

Counted: TypeAlias = Sequence[tuple[Any, Histogram]]
"""Histograms, each with the key that its values were given under."""


class Request(NamedTuple):
    """How to count some values, and what to do with their histograms in the background."""

    bins: Bins
    then: Callable[[Counted], Iterable[Output]]  # It may get them in several parts.
    stamp: Stamp | None  # None if `then` returns nothing to write.
    zoom: bool = False  # Whether a narrow range gets finer buckets than the default ones.


def log_histograms(
    recorder: Recorder,
    tagged: Iterable[tuple[Any, Any]],
    stamp: Stamp,
    bins: Bins,
    max_bins: int | None = None,
    zoom: bool = False,
) -> None:
    checked = []
    for given, values in tagged:
        with naming(given):
            checked.append((recorder.tag(given, "histogram"), values))
        if is_dtensor(values) and not all(place.is_replicate() for place in values.placements):
            recorder.warn_once(
                "add_histogram logs only this rank's part of a DTensor; "
                "fastev.watch merges the parts of all ranks"
            )
    then = functools.partial(summaries, recorder, max_bins=max_bins)
    reduce(recorder, checked, Request(bins, then, stamp, zoom))


def summaries(recorder: Recorder, tagged: Counted, max_bins: int | None = None) -> Iterator[Output]:
    """What is written for histograms. Call it in the background."""
    encoded = iter(histogram_summaries([pair for pair in tagged if pair[1].num], max_bins))
    for tag, histogram in tagged:
        nonfinite = histogram.nans + histogram.infs
        if histogram.num:
            yield next(encoded)
        elif not nonfinite:
            recorder.warn_once(f"{tag!r} has no values, so no histogram is logged for it")
            continue
        if nonfinite:
            recorder.nonfinite_tags.add(tag)
        if tag in recorder.nonfinite_tags:
            yield scalar_summary(f"{tag}/nonfinite", nonfinite)


def reduce(recorder: Recorder, keyed: Iterable[tuple[Any, Any]], request: Request) -> None:
    """Count values as they are now, or none if one is not real numbers. `str(key)` is its tag."""
    forced, bins = forced_kernel(), request.bins
    if forced == "numba":
        compiled_kernel()  # Loads it here, where its absence can be raised.
    here: list[tuple[Any, Histogram | HostValues]] = []
    keys, away = [], []
    for key, values in keyed:
        try:
            source = values if isinstance(values, Histogram) else located(values, bins, forced)
        except (TypeError, ValueError):
            with naming(str(key)):
                raise
        if isinstance(source, DeviceValues):
            keys.append(key)
            away.append(source)
        else:
            here.append((key, source))
    if away:
        _start_on_device(recorder, keys, away, request)
    for key, source in here:
        recorder.pipeline.submit(_job(recorder.pipeline, key, source, request))


def _start_on_device(
    recorder: Recorder, keys: list[Any], values: list[DeviceValues], request: Request
) -> None:
    from fastev.kernels import device

    assert not isinstance(request.bins, str)
    plan = Plan(request.bins, request.zoom)
    for block in device.count(values, plan):
        own = [keys[index] for index in block.indices]
        if isinstance(block.rows, str):
            for key in own:
                recorder.warn_once(f"{str(key)!r} is skipped: {block.rows}")
        else:
            later = device.histograms_later(block, values, plan)
            build = functools.partial(_finish, request, own, later)
            recorder.defer(str(own[0]), build, request.stamp, 8 * rows.width(plan) * len(own))


def _finish(
    request: Request, keys: list[Any], later: Callable[[], list[Histogram]]
) -> Iterable[Output]:
    return request.then(list(zip(keys, later(), strict=True)))


def _job(pipeline: Pipeline, key: Any, source: Histogram | HostValues, request: Request) -> Job:
    bins, then, stamp, zoom = request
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

            def build() -> Iterable[Output]:
                return then([(key, counted())])

            return Job(str(key), build, stamp, "", nbytes, buffer, prepare=prepare)
        source = count(source, bins)
    finish = functools.partial(then, [(key, source)])
    return Job(str(key), finish, stamp, nbytes=source.counts.nbytes)
