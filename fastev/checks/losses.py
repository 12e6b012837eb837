"""Which logged losses have a size that can be judged."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

import numpy as np

from fastev.checks.base import Curve

START = 8
"""How many points show where a loss began."""

_CONTESTS = {
    *("policy", "value", "critic", "actor", "q", "td", "reward", "rew", "rollout", "episode"),
    *("episodic", "gan", "adv", "adversarial", "generator", "discriminator", "gen", "disc"),
    *("g", "d", "real", "fake"),
}


def words(tag: str) -> set[str]:
    return {word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", tag)}


def falling(losses: Mapping[str, Curve]) -> Iterator[tuple[str, Curve]]:
    """The finite points of each loss that should fall towards zero, since only that has a scale."""
    if any(words(tag) & _CONTESTS for tag in losses):
        return  # An agent's or a GAN's target moves, so its losses leap when all is well.
    for tag, (steps, values) in losses.items():
        finite = np.isfinite(values)
        steps, values = steps[finite], values[finite].astype(np.float64)
        if len(values) >= 2 * START and values.min() >= 0 and values[:START].min() > 0:
            yield tag, Curve(steps, values)
