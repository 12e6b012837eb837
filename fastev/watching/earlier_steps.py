"""What a run already holds of a watcher's steps, and whether the model's weights are from them."""

from __future__ import annotations

import contextlib
import math

import numpy as np

from fastev.checks.tags import GRAD_NORM, LOSS, RMS, UNCLIPPED_NORM, WEIGHTS
from fastev.inputs.arrays import Array, is_plain
from fastev.outlet import Outlet
from fastev.reading.read import read_with_progress
from fastev.reading.runs import Run
from fastev.runtime.threads import start_thread
from fastev.watching.model_index import ModelIndex
from fastev.writer import SummaryWriter

_PATIENCE_SECONDS, _MOST_WEIGHTS = 10.0, 64
_SAME, _ALIGNED, _FURTHER = 1e-5, 0.7, 4


class EarlierSteps:
    """The run is read on a thread of its own, since storage may hang."""

    def __init__(self, index: ModelIndex, writer: SummaryWriter | None, prefix: str) -> None:
        self._index, self._run = index, Run()
        smallest = sorted(index.names, key=lambda name: math.prod(index.infos[name].shape))
        trained = [name for name in smallest if index.infos[name].trainable][:_MOST_WEIGHTS]
        self._tags = {name: f"{prefix}{RMS}{WEIGHTS}/{name}" for name in trained}
        self._steps = [prefix + tag for tag in (LOSS, UNCLIPPED_NORM, GRAD_NORM)]
        self._thread = start_thread("resume", self._read, writer) if writer else None

    def wait(self) -> bool:
        """Whether the run has been read."""
        if self._thread:
            self._thread.join(_PATIENCE_SECONDS)
        return not (self._thread and self._thread.is_alive())

    def place_weights(self) -> tuple[int, int]:
        """The logged step that the weights are nearest, and the step after the last one.

        Both are 0 if training begins anew. Weights are taken to be resumed if their sizes have
        moved from the first that were logged in the direction of some later ones, and not far past.
        """
        scalars, index = self._run.scalars, self._index
        ends = [int(scalars[tag].steps.max()) + 1 for tag in self._steps if tag in scalars]
        if not ends:
            return 0, 0
        named = dict(zip(index.names, index.weights(), strict=True))
        names = [
            name for name, tag in self._tags.items() if tag in scalars and name not in index.splits
        ]
        names = [name for name in names if named.get(name) is not None and is_plain(named[name])]
        if not names:
            return max(ends), max(ends)
        steps = scalars[self._tags[names[0]]].steps
        names = [name for name in names if np.array_equal(scalars[self._tags[name]].steps, steps)]
        logged = np.array([scalars[self._tags[name]].values for name in names], np.float64).T
        sizes = [named[name].detach().float().square().mean().sqrt().item() for name in names]
        # Another seed moves a small tensor's size further, so each move is set against that.
        noise = np.array([named[name].numel() for name in names]) ** -0.5
        now, later = (_moves(one, logged[0]) / noise for one in (np.array(sizes), logged))
        lengths = np.linalg.norm(later, axis=1)
        if lengths.any():
            cosines = later[lengths > 0] @ now / lengths[lengths > 0] / (np.linalg.norm(now) or 1)
            resumed = cosines.max() > _ALIGNED and np.linalg.norm(now) < _FURTHER * lengths.max()
        else:  # What began as a constant, such as a norm's gain, tells best.
            constant = np.isin(logged[0], (0, 1))
            resumed = now[constant].any() if constant.any() else now.any()
        nearest = steps[np.linalg.norm(later - now, axis=1).argmin()]
        return (int(nearest), max(ends)) if resumed else (0, 0)

    def _read(self, writer: SummaryWriter) -> None:
        with contextlib.suppress(Exception):  # It has no files yet. The writer reports any fault.
            writer.flush()  # An earlier watcher's steps may be on their way.
            tags, root = [*self._steps, *self._tags.values()], Outlet(writer).root
            self._run = read_with_progress(root, ".", tags, "replace", lambda *_: None)[0]["."]


def _moves(sizes: Array, first: Array) -> Array:
    """Relative changes, with none for rounding or for what is not finite."""
    with np.errstate(all="ignore"):
        moves = np.nan_to_num((sizes - first) / (sizes + first), posinf=0, neginf=0)
    return np.where(np.abs(moves) > _SAME, moves, 0)
