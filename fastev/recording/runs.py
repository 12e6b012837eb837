"""Logging into sub-runs: groups of scalars, and hyperparameters with their metrics."""

from __future__ import annotations

import math
import os
from typing import Any

from fastev.arguments import Stamp, items, label_text, tag_text
from fastev.diagnostics import naming
from fastev.recording.paths import named_run, scalars_run
from fastev.recording.recorder import Recorder
from fastev.recording.scalars import log_scalars
from fastev.summaries.hparams import check_domains, flattened, session_summaries


def log_scalar_group(recorder: Recorder, main_tag: Any, group: Any, stamp: Stamp) -> None:
    with naming(main_tag):
        tag = tag_text(main_tag)
        scalars = [
            (scalars_run(tag, key if type(key) is str else label_text(key)), tag, value)
            for key, value in items(group, "tag_scalar_dict")
        ]
    if all(type(value) is float for _, _, value in scalars):  # Nothing is left to check.
        series, (step, now) = recorder.scalar_series, stamp
        recorder.pipeline.submit_scalars(
            [(series(tag, run), x, step, now) for run, _, x in scalars]
        )
    else:
        log_scalars(recorder, scalars, stamp)


def log_hparams(
    recorder: Recorder, hparams: Any, metrics: Any, domains: Any, run_name: Any, stamp: Stamp
) -> None:
    with naming("hparams"):
        values = flattened(hparams, "hparam_dict")
        check_domains(domains or {}, values)
        summaries = session_summaries(values)
        scalars = flattened(metrics, "metric_dict")
        run = _session_run(recorder, run_name, stamp.wall_time)
    log_scalars(recorder, [(run, tag, value) for tag, value in scalars.items()], stamp)
    for summary in summaries:
        recorder.write("hparams", summary, stamp, run)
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
