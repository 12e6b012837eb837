"""The findings that a loss or a histogram allows, for runs that `watch` did not check.

The rules see plain arrays. They know nothing of the model, so they speak only of plain cases.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from fastev.checks.findings import Finding
from fastev.inputs.arrays import Array
from fastev.report.curves import Curve, words

_CONTESTS = {
    *("policy", "value", "critic", "actor", "q", "td", "reward", "rew", "rollout", "episode"),
    *("episodic", "gan", "adv", "adversarial", "generator", "discriminator", "gen", "disc"),
    *("g", "d", "real", "fake"),
}
_HISTORY, _START = 32, 8
_LEAP, _SPREADS, _SHARE_OF_START, _MOST_LEAPS = 1.5, 4, 0.25, 3
_GROWTH = 100


def findings(losses: Mapping[str, Curve], broken: Mapping[str, Curve]) -> Iterator[Finding]:
    """At most one of each kind. `broken` says of each histogram whether it held NaN or inf."""
    if nonfinite := sorted([*_nonfinite_losses(losses), *_nonfinite_histograms(broken)], key=_step):
        first = nonfinite[0]
        where = tuple(one.where[0] for one in nonfinite if one.step == first.step)
        yield Finding(first.kind, first.step, where, first.message)
    if any(words(tag) & _CONTESTS for tag in losses):
        return  # An agent's or a GAN's target moves, so its losses leap when all is well.
    rises = [rise for tag, curve in losses.items() if (rise := _rise(tag, curve))]
    if rises:
        yield min(rises, key=_step)


def _step(finding: Finding) -> int:
    return finding.step


def _nonfinite_losses(losses: Mapping[str, Curve]) -> Iterator[Finding]:
    for tag, (steps, values) in losses.items():
        finite = np.isfinite(values)
        # A loss may be NaN or inf as a stand-in, until it is first measured.
        begins = int(finite.argmax())
        if finite[begins:].all():
            continue
        first = begins + int(finite[begins:].argmin())
        what = "NaN" if np.isnan(values[first]) else "infinite"
        if first:
            seen = f"{tag} became {what}, after {values[first - 1]:.3g} at step {steps[first - 1]}"
        else:
            seen = f"{tag} was {what} from its first point"
        if (later := finite[first:]).any():
            seen += f", and was finite again at step {steps[first + later.argmax()]}"
        cause = "Usual causes are too high a learning rate, a bad batch, or a log or division of 0."
        yield Finding("nonfinite", int(steps[first]), (tag,), f"{seen}. {cause}")


def _nonfinite_histograms(broken: Mapping[str, Curve]) -> Iterator[Finding]:
    """A mask is non-finite from the start, and a loss scaler's overflow passes. A fault stays."""
    for tag, (steps, flags) in broken.items():
        sound = np.flatnonzero(flags == 0)
        least = 2 if "grad" in tag.lower() else 1
        if len(sound) and len(steps) - (first := sound[-1] + 1) >= least:
            message = (
                f"{tag} holds NaN or infinite values from here on. "
                f"It was finite at step {steps[first - 1]}."
            )
            yield Finding("nonfinite", int(steps[first]), (tag,), message)


def _rise(tag: str, curve: Curve) -> Finding | None:
    finite = np.isfinite(curve.values)
    steps, values = curve.steps[finite], curve.values[finite].astype(np.float64)
    if len(values) < 2 * _START or values.min() < 0 or values[:_START].min() == 0:
        return None  # Only a loss that falls towards zero has a scale.
    return _spike(tag, steps, values) or _growth(tag, steps, values)


def _spike(tag: str, steps: Array, values: Array) -> Finding | None:
    """Far above the later half of all that came before, and back towards the start."""
    ceiling = np.full(len(values), np.inf)
    begin = _HISTORY
    while begin < len(values):
        highs = np.maximum.accumulate(values[begin // 2 : 2 * begin])
        ceiling[begin : 2 * begin] = highs[begin // 2 - 1 : -1]
        begin *= 2
    start = np.median(values[:_START])
    high = np.flatnonzero((values > _LEAP * ceiling) & (values > _SHARE_OF_START * start))
    leaps = [
        at
        for at in map(int, high)
        if values[at] - ceiling[at] > _SPREADS * np.ptp(_calm(values, at))
    ]
    if not leaps or np.count_nonzero(np.diff(leaps) > _HISTORY) >= _MOST_LEAPS:
        return None
    at = leaps[0]
    if _is_periodic(values > _LEAP * ceiling[at], at):
        return None  # Something in the loop does it, such as a short last batch.
    usual, peak = np.median(_calm(values, at)), values[at : at + _HISTORY].max()
    if (back := values[at:] <= ceiling[at]).any():
        end = f"was back by step {steps[at + back.argmax()]}"
    else:
        end = "did not come back"
    message = (
        f"{tag} leapt from about {usual:.3g} to {peak:.3g}, and {end}. "
        "Usual causes are too high a learning rate and a bad batch."
    )
    return Finding("spike", int(steps[at]), (tag,), message)


def _is_periodic(high: Array, first: int) -> bool:
    gaps = np.diff(np.flatnonzero(high[first:] & ~high[first - 1 : -1]))
    return len(gaps) >= _MOST_LEAPS and bool(np.ptp(gaps) <= 1)


def _calm(values: Array, at: int) -> Array:
    """The points shortly before, less those in which a rise may have begun."""
    return values[at - _HISTORY : at - _HISTORY // 2]


def _growth(tag: str, steps: Array, values: Array) -> Finding | None:
    start = values[:_START].max()
    if values[-_START // 2 :].min() <= _GROWTH * start or words(tag) & {"kl", "kld", "reg"}:
        return None
    at = np.flatnonzero(values <= 2 * start)[-1] + 1
    message = (
        f"{tag} grew from {start:.3g} at the start to {values[-1]:.3g}. "
        "The usual cause is too high a learning rate."
    )
    return Finding("exploding", int(steps[at]), (tag,), message)
