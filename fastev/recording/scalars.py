"""Logging scalars."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from fastev._proto.wire_pb2 import Summary
from fastev.inputs.arguments import Stamp
from fastev.inputs.arrays import is_partial, is_tensor, plain_tensor, to_float
from fastev.kernels.dispatch import stays_on_device
from fastev.pipeline.jobs import Job
from fastev.pipeline.tap import caller
from fastev.recording.recorder import Recorder
from fastev.runtime.diagnostics import naming
from fastev.runtime.settings import forced_kernel
from fastev.summaries.scalars import double_tensor_summary, float_tensor_summary, scalar_summary


class _Distant(NamedTuple):
    """A number that is on a device."""

    run: str
    tag: str
    tensor: Any
    encode: Callable[[str, float], Summary]


def log_scalars(recorder: Recorder, scalars: Iterable[tuple[str, Any, Any]], stamp: Stamp) -> None:
    """Log (run, tag, value) triples: all of them, or none if one is bad."""
    step, wall_time = stamp
    checked, distant = [], []
    for run, tag, value in scalars:
        with naming(tag):
            if type(value) is not float and _is_distant(recorder, value):
                tag = recorder.tag(tag, "scalar", run)
                distant.append(_Distant(run, tag, plain_tensor(value), scalar_summary))
            else:
                number = to_float(value)
                checked.append((recorder.scalar_series(tag, run), number, step, wall_time))
        if recorder.listeners and caller.waits:
            recorder.tell_listeners(f"{run}/{tag}", step)
    if distant:
        _fetch(recorder, distant, stamp)
    recorder.pipeline.submit_scalars(checked)


def log_tensor_scalar(recorder: Recorder, tag: Any, value: Any, stamp: Stamp, double: bool) -> None:
    """Log a scalar in torch's `new_style`."""
    with naming(tag):
        number = None if _is_distant(recorder, value) else to_float(value)
        tag = recorder.tag(tag, "scalar")
    recorder.tell_listeners(tag, stamp[0])
    if double:
        recorder.warn_once("TensorBoard shows double_precision scalars only with --load_fast=false")
    encode = double_tensor_summary if double else float_tensor_summary
    if number is None:
        _fetch(recorder, [_Distant("", tag, plain_tensor(value), encode)], stamp)
    else:
        recorder.pipeline.submit(Job(tag, lambda: [encode(tag, number)], stamp, scalars=True))


def _is_distant(recorder: Recorder, value: Any) -> bool:
    """Whether this is one real number, which can be fetched from its device without waiting."""
    if not is_tensor(value):
        return False
    if is_partial(value):
        recorder.warn_once(
            "a DTensor is logged as this rank's part, which is not yet the whole number; call its "
            "full_tensor() on every rank first"
        )
        return False
    if not stays_on_device(value, forced_kernel()):
        return False
    dense = not (value.is_nested or "sparse" in str(value.layout))
    return dense and value.numel() == 1 and not value.is_complex()


def _fetch(recorder: Recorder, scalars: list[_Distant], stamp: Stamp) -> None:
    from fastev.kernels.device import start_reading

    batches: dict[object, list[_Distant]] = {}
    for scalar in scalars:
        batches.setdefault((scalar.tensor.device, scalar.tensor.dtype), []).append(scalar)
    for batch in batches.values():
        readings = start_reading([scalar.tensor for scalar in batch])
        for (run, tag, _, encode), later in zip(batch, readings, strict=True):
            if isinstance(later, str):
                recorder.warn_once(f"{tag!r} is skipped: {later}")
            else:
                build = functools.partial(_encoded, encode, tag, later)
                recorder.pipeline.submit(Job(tag, build, stamp, run, scalars=True))


def _encoded(
    encode: Callable[[str, float], Summary], tag: str, later: Callable[[], float]
) -> list[Summary]:
    return [encode(tag, later())]
