"""Saving `torch.profiler`'s traces in a run, with a digest that needs no plugin."""

from __future__ import annotations

import gzip
import html
import os
import re
import socket
import tempfile
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastev.inputs.arguments import stamp
from fastev.inputs.arrays import describe
from fastev.outlet import Outlet
from fastev.pipeline.store import Asset
from fastev.runtime.diagnostics import warn
from fastev.writer import SummaryWriter

if TYPE_CHECKING:
    from torch.profiler import profile

_STEP = "ProfilerStep"
_ROWS = 20


def trace_handler(
    writer: SummaryWriter, worker_name: str | None = None, use_gzip: bool = False
) -> Callable[[profile], None]:
    """An `on_trace_ready` for `torch.profiler.profile` that saves each trace in `writer`'s run.

    It also logs the costliest operators as the text `profile/operators`, and the time that each
    recorded step took as the scalar `profile/step_time_ms`.

    Args:
        worker_name: Begins the names of the files. By default `<host>_<pid>`.
        use_gzip: Compress the traces.
    """
    if not isinstance(writer, SummaryWriter):
        raise TypeError(f"trace_handler needs a fastev.SummaryWriter, got {describe(writer)}")
    if worker_name and set(worker_name) & {"/", os.sep, "\0"}:
        raise ValueError(f"worker_name must be part of a file name, got {worker_name!r}")
    # With `acc_events`, a profiler shows the steps of its earlier cycles again.
    logged_until: weakref.WeakKeyDictionary[profile, int] = weakref.WeakKeyDictionary()

    def on_trace_ready(profiler: profile) -> None:
        worker = worker_name or f"{socket.gethostname()}_{os.getpid()}"
        try:
            _save(writer, profiler, f"{worker}.{time.time_ns()}.pt.trace.json", use_gzip)
        except Exception as error:
            warn(f"could not save the profiler's trace: {type(error).__name__}: {error}")
        try:
            for step, milliseconds in _step_times(profiler):
                if step >= logged_until.get(profiler, 0):
                    writer.add_scalar("profile/step_time_ms", milliseconds, step)
            logged_until[profiler] = profiler.step_num
            writer.add_text("profile/operators", _table(profiler), profiler.step_num)
        except Exception as error:
            warn(f"could not summarise the profiler's trace: {type(error).__name__}: {error}")

    return on_trace_ready


def _save(writer: SummaryWriter, profiler: profile, name: str, compress: bool) -> None:
    """torch exports only to a local path, and the run may be anywhere."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, name)
        profiler.export_chrome_trace(str(path))
        trace = path.read_bytes()

    def build() -> list[Asset]:
        return [Asset(f"{name}.gz", gzip.compress(trace, 6)) if compress else Asset(name, trace)]

    Outlet(writer).write(name, build, stamp(profiler.step_num), len(trace))


def _step_times(profiler: profile) -> list[tuple[int, float]]:
    """(step, milliseconds) for each step that a call of `profiler.step()` ended."""
    events = [event for event in profiler.events() or () if event.device_type.name == "CPU"]
    if events and not profiler.record_steps:  # Without a schedule torch does not mark the steps.
        span = max(e.time_range.end for e in events) - min(e.time_range.start for e in events)
        return [(profiler.step_num, span / 1000 / max(profiler.step_num, 1))]
    marks = ((re.fullmatch(_STEP + r"#(\d+)", event.trace_name or ""), event) for event in events)
    times = ((int(mark[1]), event.time_range.elapsed_us() / 1000) for mark, event in marks if mark)
    return sorted(point for point in times if point[0] < profiler.step_num)


def _table(profiler: profile) -> str:
    """The costliest operators as Markdown: by their time on the device if any has some."""
    rows: list[Any] = [row for row in profiler.key_averages() if not row.key.startswith(_STEP)]
    columns = {"Self CPU ms": "self_cpu_time_total", "Total CPU ms": "cpu_time_total"}
    if any(row.self_device_time_total for row in rows):
        on_device = {"Self device ms": "self_device_time_total"}
        columns = {**on_device, "Total device ms": "device_time_total", **columns}
    cost = next(iter(columns.values()))
    rows.sort(key=lambda row: -getattr(row, cost))
    lines = [["Operator", "Calls", *columns], [":--", *["--:"] * (len(columns) + 1)]]
    for row in rows[:_ROWS]:
        times = (f"{getattr(row, name) / 1000:.3f}" for name in columns.values())
        lines.append([_literal(row.key), str(row.count), *times])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _literal(text: str) -> str:
    """Markdown for a table cell that shows `text` as it is, on one line."""
    escaped = html.escape(" ".join(text.split()), quote=False)
    return re.sub(r"[\\`*_\[\]|]", lambda found: f"&#{ord(found[0])};", escaped)
