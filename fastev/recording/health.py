"""What is written for a logged step: its histograms, and what follows from them."""

from __future__ import annotations

from collections.abc import Iterator

from fastev._proto.wire_pb2 import Summary
from fastev.checks import nonfinite, statistics
from fastev.checks.tags import LOSS_SCALE, NONFINITE, WEIGHTS
from fastev.pipeline.jobs import Output
from fastev.recording.histograms import summaries
from fastev.recording.recorder import Recorder
from fastev.runtime.diagnostics import warn
from fastev.summaries import text

_NAMES_IN_A_WARNING = 3


class Reporter:
    """Used in the background only."""

    def __init__(self, recorder: Recorder, show_weights: bool) -> None:
        self._recorder = recorder
        self._hidden = {LOSS_SCALE} if show_weights else {LOSS_SCALE, WEIGHTS}
        self._alarmed = False

    def report(
        self, prefix: str, step: int, found: statistics.StepHistograms, alarm: bool = True
    ) -> Iterator[Output]:
        tagged = [
            (self._recorder.tag(f"{prefix}{key}", "histogram"), one)
            for key, one in found.items()
            if key.kind not in self._hidden and (one.num or one.nans or one.infs)
        ]
        yield from summaries(self._recorder, tagged)
        own = {tag for tag, _ in tagged if tag in self._recorder.histogram_tags}
        health = Summary()
        add = health.value.add
        for tag, number in statistics.scalars(found, self._hidden):
            add(tag=prefix + tag, simple_value=number)
        if own := own or {v.tag for v in health.value if v.tag in self._recorder.series}:
            self._recorder.warn_once(
                f"{min(own)!r} is logged both by watch and by the program, so TensorBoard mixes "
                "their points; give watch a prefix=, or use another tag",
                "watch's tags",
            )
        if health.value:
            yield health
        if alarm and not self._alarmed and (broken := nonfinite.broken_tags(prefix, found)):
            self._alarmed = True
            warn(nonfinite.describe(step, broken, _NAMES_IN_A_WARNING, "{}", "; "))
            markdown = nonfinite.describe(step, broken, len(found), "`{}`", "\n\n").encode()
            yield text.text_summary(prefix + NONFINITE + text.SUFFIX, markdown)
