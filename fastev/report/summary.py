"""A run in a few plain values, which `--json` prints and the terminal's text is made from."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from fastev.checks import tags
from fastev.checks.base import Curve
from fastev.checks.tags import ACTIVATIONS, GRADS, WEIGHTS
from fastev.report.contents import Contents

Json: TypeAlias = dict[str, Any]

_NOUNS = {WEIGHTS: "weights", GRADS: "gradients", ACTIVATIONS: "activations"}
_APART, _GROWN = 100, 10
_SHARES = {
    tags.ZEROS: ("most zeros", 0.9),
    tags.SATURATED: ("most saturated", 0.5),
    tags.UPDATE_RATIO: ("largest update ratio", 0.1),
}


def summary(contents: Contents) -> Json:
    return {
        "steps": contents.steps,
        "watched_steps": contents.watched_steps,
        "watched": bool(contents.watchers),
        "checked": contents.is_checked,
        "findings": [
            dataclasses.asdict(one) | {"own_step": contents.place_of(one)}
            for one in contents.findings
        ],
        "losses": {
            tag: _course(contents.placed(tag, curve)) for tag, curve in contents.losses.items()
        },
        "layers": [
            {"what": what, "name": prefix + name, "value": value, "usual": usual}
            for prefix, watcher in contents.watchers.items()
            for what, name, value, usual in _standing_out(watcher)
        ],
    }


def _course(curve: Curve) -> Json:
    def point(at: int) -> Json:
        return {"step": round(curve.steps[at]), "value": float(curve.values[at])}

    finite = np.isfinite(curve.values)
    lowest = int(np.where(finite, curve.values, np.inf).argmin())
    return {
        "points": len(finite),
        "nonfinite": int((~finite).sum()),
        "first": point(0),
        "lowest": point(lowest),
        "last": point(-1),
    }


def _standing_out(watcher: dict[str, dict[str, Curve]]) -> Iterator[tuple[str, str, float, float]]:
    """What is remarkable, the layer, its value, and what that is compared with."""
    for kind, noun in _NOUNS.items():
        finite = _finite(watcher[f"{tags.RMS}{kind}/"])
        sizes = {name: values[values > 0] for name, values in finite.items() if values.any()}
        if not sizes:
            continue
        last = {name: float(values[-1]) for name, values in sizes.items()}
        median = float(np.median(list(last.values())))
        # A bias may begin at zero or have no true gradient, so a small one says nothing.
        layers = [name for name in last if not name.endswith("bias")] or list(last)
        if last[name := min(layers, key=last.__getitem__)] * _APART < median:
            yield f"smallest {noun}", name, last[name], median
        if last[name := max(last, key=last.__getitem__)] > _APART * median:
            yield f"largest {noun}", name, last[name], median
        first = {name: float(finite[name][0]) for name in layers if finite[name][0]}
        growth = {name: last[name] / value for name, value in first.items()}
        if growth and growth[name := max(growth, key=growth.__getitem__)] > _GROWN:
            yield f"most grown {noun}", name, last[name], first[name]
    for folder, (what, least) in _SHARES.items():
        last = {name: float(values[-1]) for name, values in _finite(watcher[folder]).items()}
        layers = [name for name in last if not name.endswith("bias")]
        if layers and last[name := max(layers, key=last.__getitem__)] > least:
            yield what, name, last[name], float(np.median(list(last.values())))


def _finite(curves: dict[str, Curve]) -> dict[str, Any]:
    kept = {name: values[np.isfinite(values)] for name, (_, values) in curves.items()}
    return {name: values for name, values in kept.items() if len(values)}


def verdict(contents: Contents) -> str:
    """What to say of a run with no findings."""
    if contents.is_checked:
        return "No findings. fastev.watch checked this run as it trained."
    if contents.losses or contents.tensors:
        seen = {"losses": contents.losses, "histograms": contents.tensors}
        return f"No findings in its {' and '.join(what for what in seen if seen[what])}."
    return "Nothing to check: it has no histogram, and no tag with the word loss."
