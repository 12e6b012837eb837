"""What is written for a logged step: its histograms, and what follows from them."""

from __future__ import annotations

from collections.abc import Iterator

from fastev._proto.wire_pb2 import Summary
from fastev.checks import statistics
from fastev.checks.tags import WEIGHTS
from fastev.pipeline.jobs import Output
from fastev.recording.histograms import summaries
from fastev.recording.recorder import Recorder


class Reporter:
    """Used in the background only."""

    def __init__(self, recorder: Recorder, show_weights: bool) -> None:
        self._recorder = recorder
        self._hidden = () if show_weights else (WEIGHTS,)

    def report(self, prefix: str, found: statistics.StepHistograms) -> Iterator[Output]:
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
