"""Logging into sub-runs: groups of scalars, and hyperparameters with their metrics."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from typing import Any

from fastev.inputs.arguments import Stamp, items, label_text, stamp, tag_text
from fastev.inputs.arrays import to_float
from fastev.recording.paths import named_run, scalars_run
from fastev.recording.recorder import Recorder
from fastev.recording.scalars import log_scalars
from fastev.recording.trackers import Trackers
from fastev.runtime.diagnostics import naming
from fastev.summaries.hparams import check_domains, flattened, session_summaries


def log_scalar_group(recorder: Recorder, main_tag: Any, group: Any, when: Stamp) -> None:
    with naming(main_tag):
        tag = tag_text(main_tag)
        scalars = [
            (scalars_run(tag, key if type(key) is str else label_text(key)), tag, value)
            for key, value in items(group, "tag_scalar_dict")
        ]
    if all(type(value) is float for _, _, value in scalars):  # Nothing is left to check.
        series, (step, now) = recorder.scalar_series, when
        recorder.pipeline.submit_scalars(
            [(series(tag, run), x, step, now) for run, _, x in scalars]
        )
    else:
        log_scalars(recorder, scalars, when)
    for run, _, _ in scalars:
        recorder.group_runs[run] = None


def log_hparams(
    recorder: Recorder,
    hparams: Any,
    metrics: Any,
    domains: Any,
    run_name: Any,
    step: Any,
    sub_writer: Callable[[str], Any],
) -> None:
    """As in torch, the metrics go through the `add_scalar` of a writer for the session's run."""
    with naming("hparams"):
        when = stamp(step)
        values = flattened(hparams, "hparam_dict")
        check_domains(domains or {}, values)
        summaries = session_summaries(values)
        scalars = flattened(metrics, "metric_dict")
        run = _session_run(recorder, run_name, when.wall_time)
    for tag, value in scalars.items():  # First, so that a bad one logs nothing.
        with naming(tag):
            scalars[tag] = to_float(value)
    if isinstance(trackers := recorder.pipeline.encoder.tap, Trackers):
        trackers.give_hparams(values, scalars)
    writer = sub_writer(run)
    for tag, value in scalars.items():
        writer.add_scalar(tag, value, step)
    for summary in summaries:
        recorder.write("hparams", summary, when, run)
    is_new = recorder.first_time(("hparams", run, hash(summaries[0].SerializeToString())))
    if is_new and not recorder.first_time(("session", run)):
        recorder.warn_once(
            f"TensorBoard shows only the first hyperparameters of the run {run or '.'!r}; "
            "log them in one call, or give each call a run_name of its own"
        )


def _session_run(recorder: Recorder, name: Any, now: float) -> str:
    if name is None or (isinstance(name, str) and not name):
        while not recorder.first_time(("session at", now)):  # A coarse clock repeats itself.
            now = math.nextafter(now, math.inf)
        return str(now)
    text = label_text(os.fspath(name) if isinstance(name, os.PathLike) else name)
    return named_run(recorder.pipeline.destination.root, text)
