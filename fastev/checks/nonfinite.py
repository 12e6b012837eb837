"""Whether a step's NaN and infinities are a fault, and how to say so."""

from __future__ import annotations

import math

from fastev.checks.pulse import Pulse
from fastev.checks.statistics import StepHistograms
from fastev.checks.tags import ACTIVATIONS, GRADS, LOSS_SCALE, WEIGHTS


def broken_tags(prefix: str, found: StepHistograms) -> dict[str, list[str]]:
    """The tags with non-finite values by kind, unless a loss scaler explains them."""
    broken: dict[str, list[str]] = {}
    for key, histogram in found.items():
        if key.kind in (ACTIVATIONS, GRADS, WEIGHTS) and (histogram.nans or histogram.infs):
            broken.setdefault(key.kind, []).append(prefix + str(key))
    # A scaler probes for overflow on purpose, but once its scale is down to 1 it causes none.
    magnified = any(key.kind == LOSS_SCALE and one.max > 1 for key, one in found.items())
    # Infinities that reach neither gradients nor weights are a mask's.
    masks = not any(one.nans for key, one in found.items() if key.kind == ACTIVATIONS)
    harmed = set(broken) - ({ACTIVATIONS} if masks else set()) - ({GRADS} if magnified else set())
    return broken if harmed else {}


def broken_in(prefix: str, pulse: Pulse) -> dict[str, list[str]]:
    """The same for the gradients and weights of a step that is checked."""
    return {
        kind: tags
        for kind, norms in ((GRADS, pulse.grads), (WEIGHTS, pulse.weights))
        if (tags := [f"{prefix}{kind}/{name}" for name in norms if not math.isfinite(norms[name])])
    }


def describe(step: int, broken: dict[str, list[str]], most: int, style: str, gap: str) -> str:
    """Up to `most` tags of each kind, each formatted by `style`, with `gap` between the kinds."""
    parts = [f"NaN or infinite values at step {step}"]
    if ACTIVATIONS in broken:
        parts.append(f"first in the forward pass: {style.format(broken[ACTIVATIONS][0])}")
    for kind, noun in ((GRADS, "gradients"), (WEIGHTS, "weights")):
        if tags := broken.get(kind):
            rest = f" and {len(tags) - most} more" if len(tags) > most else ""
            parts.append(f"{noun}: {', '.join(map(style.format, tags[:most]))}{rest}")
    return gap.join(parts)
