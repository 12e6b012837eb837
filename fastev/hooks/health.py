"""What is written for a logged step: its histograms, and the scalars that follow from them."""

from __future__ import annotations

import math
from collections.abc import Iterator

from fastev._proto.wire_pb2 import Summary
from fastev.diagnostics import warn
from fastev.histogram import Histogram
from fastev.histogram.edges import DEFAULT
from fastev.hooks.sheet import ACTIVATIONS, GRADS, LOSS_SCALE, UPDATES, WEIGHTS, Key
from fastev.recording import Recorder
from fastev.recording.histograms import summaries
from fastev.summaries import text


def _edge_below(value: float) -> int:
    return int(DEFAULT.values.searchsorted(value)) - 1


_UNSATURATED = {
    "tanh": slice(_edge_below(-1.0) + 1, _edge_below(1.0)),  # From -0.917 to 0.917.
    "sigmoid": slice(_edge_below(0.09), _edge_below(1.0)),  # From 0.085 to 0.917.
}
_NAMES_IN_A_WARNING = 3


class Reporter:
    """Used in the background only."""

    def __init__(self, recorder: Recorder, show_weights: bool) -> None:
        self._recorder = recorder
        self._hidden = {LOSS_SCALE} if show_weights else {LOSS_SCALE, WEIGHTS}
        self._alarmed = False

    def report(self, prefix: str, step: int, found: dict[Key, Histogram]) -> Iterator[Summary]:
        recorder = self._recorder
        shown = {key: one for key, one in found.items() if key.kind not in self._hidden}
        for key, histogram in shown.items():
            if histogram.num or _nonfinite(histogram):
                yield from summaries(
                    recorder, recorder.tag(prefix + key.tag, "histogram"), histogram
                )
        health = Summary()
        for name, number in _scalars(shown, found):
            health.value.add(tag=f"{prefix}health/{name}", simple_value=number)
        if health.value:
            yield health
        if not self._alarmed and (broken := _broken(prefix, found)):
            self._alarmed = True
            warn(_alarm(step, broken, _NAMES_IN_A_WARNING, "{}", "; "))
            markdown = _alarm(step, broken, len(found), "`{}`", "\n\n").encode()
            yield text.text_summary(f"{prefix}health/nonfinite{text.SUFFIX}", markdown)


def _nonfinite(histogram: Histogram) -> int:
    return histogram.nans + histogram.infs


def _scalars(
    shown: dict[Key, Histogram], found: dict[Key, Histogram]
) -> Iterator[tuple[str, float]]:
    for key, histogram in shown.items():
        if not (num := histogram.num):
            continue
        if key.kind != UPDATES:
            yield f"rms/{key.tag}", math.sqrt(histogram.sum_squares / num)
        elif (weight := found.get(Key(WEIGHTS, key.name))) and weight.sum_squares:
            yield f"update_ratio/{key.name}", math.sqrt(histogram.sum_squares / weight.sum_squares)
        if key.curve == "relu":
            yield f"zeros/{key.name}", histogram.zeros / num
        elif key.curve:
            yield f"saturated/{key.name}", 1 - histogram.counts[_UNSATURATED[key.curve]].sum() / num
    if grads := [histogram for key, histogram in shown.items() if key.kind == GRADS]:
        squares = (math.nan if g.nans else math.inf if g.infs else g.sum_squares for g in grads)
        yield "grad_norm", math.sqrt(sum(squares))


def _broken(prefix: str, found: dict[Key, Histogram]) -> dict[str, list[str]]:
    """The tags with non-finite values by kind, unless a loss scaler explains them."""
    broken: dict[str, list[str]] = {}
    for key, histogram in found.items():
        if key.kind in (ACTIVATIONS, GRADS, WEIGHTS) and _nonfinite(histogram):
            broken.setdefault(key.kind, []).append(prefix + key.tag)
    # A scaler probes for overflow on purpose, but once its scale is down to 1 it causes none.
    magnified = any(key.kind == LOSS_SCALE and one.max > 1 for key, one in found.items())
    return {} if magnified and list(broken) == [GRADS] else broken


def _alarm(step: int, broken: dict[str, list[str]], most: int, style: str, gap: str) -> str:
    parts = [f"NaN or infinite values at step {step}"]
    if ACTIVATIONS in broken:
        parts.append(f"first in the forward pass: {style.format(broken[ACTIVATIONS][0])}")
    for kind, noun in ((GRADS, "gradients"), (WEIGHTS, "weights")):
        if tags := broken.get(kind):
            rest = f" and {len(tags) - most} more" if len(tags) > most else ""
            parts.append(f"{noun}: {', '.join(map(style.format, tags[:most]))}{rest}")
    return gap.join(parts)
