"""The histograms that one logged step collects."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import TypeAlias

import torch

from fastev.checks.tags import WEIGHTS, Key
from fastev.histogram import Histogram
from fastev.histogram.edges import DEFAULT
from fastev.inputs.arguments import Stamp
from fastev.inputs.arrays import borrowed, is_partial
from fastev.kernels import cuda
from fastev.kernels.dispatch import stays_on_device
from fastev.outlet import Outlet, Output, Unreadable
from fastev.runtime.settings import forced_kernel
from fastev.watching.error_boundary import ErrorBoundary

_HOLD_UP_TO, _MOST_HELD = 1 << 16, 128

Keyed: TypeAlias = tuple[Key, torch.Tensor]
Report: TypeAlias = Callable[[dict[Key, Histogram]], Iterable[Output]]


class Collector:
    """Values that are added under one key merge. Keys keep the order of their first use.

    This one counts nothing, as suits a rank that neither writes nor communicates.
    """

    def __init__(self, boundary: ErrorBoundary) -> None:
        self.keys: dict[Key, None] = {}
        self.is_final = False
        """Whether these are the weights at the end, to which other ranks need not come."""
        self._boundary = boundary
        self._held: list[Keyed] = []
        self._twins: dict[Key, Key] = {}

    def add(self, entries: list[Keyed]) -> None:
        """Take the values as they are now."""
        self.keys.update(dict.fromkeys([key for key, _ in entries]))
        if len(entries) == 1 and _worth_holding(entries[0][1]):
            self._held.append((entries[0][0], entries[0][1].detach().clone()))
            if len(self._held) >= _MOST_HELD:
                self._count_held()
        elif entries:
            self._count(entries)

    def add_twin(self, key: Key, source: Key) -> None:
        """A key for the same values as another's. Nothing more may be added under either."""
        self.keys[key] = None
        self._twins[key] = source

    def absorb(self, other: Collector) -> None:
        """Take over what another collector of the same kind has collected."""
        self.keys.update(other.keys)
        other._finish()
        self._merge(other)

    def add_up(self, number: float) -> float | None:
        """The sum over the ranks that merge, which all must call this. None if it cannot be had."""
        return None

    def publish(self, report: Report | None, stamp: Stamp) -> None:
        """Have `report` called in the background, and what it returns written."""
        self._finish()
        self._publish(report, stamp)

    def _count_held(self) -> None:
        held, self._held = self._held, []
        if held:
            self._count(held)

    def _finish(self) -> None:
        self._count_held()
        twins, self._twins = self._twins, {}
        if twins:
            self._copy(twins)

    def _copy(self, twins: dict[Key, Key]) -> None: ...

    def _count(self, entries: list[Keyed]) -> None: ...

    def _merge(self, other: Collector) -> None: ...

    def _publish(self, report: Report | None, stamp: Stamp) -> None: ...


class LocalCollector(Collector):
    """This process's view. Histograms merge in the background, which alone touches `_found`."""

    def __init__(self, boundary: ErrorBoundary, outlet: Outlet) -> None:
        super().__init__(boundary)
        self._outlet = outlet
        self._found: dict[Key, Histogram] = {}

    def _count(self, entries: list[Keyed]) -> None:
        if any(is_partial(values) for _, values in entries):
            self._boundary.warn_once(
                "watch logs only this rank's part of each DTensor; to merge the parts, call it "
                "on every rank, after sharding the model and without distributed=False"
            )
        entries = [(key, borrowed(values)) for key, values in entries]
        then = functools.partial(_merge_into, self._found)
        for zoom, alike in by_zoom(entries):
            try:
                self._outlet.count(alike, then, zoom)
            except Unreadable as error:  # None was counted, so find the culprits.
                if len(alike) == 1:
                    self._boundary.failed(str(alike[0][0]), error.cause)
                else:
                    for entry in alike:
                        self._count([entry])

    def _copy(self, twins: dict[Key, Key]) -> None:
        found = self._found
        copies = ((key, found[source]) for key, source in twins.items() if source in found)
        self._outlet.run("watch", lambda: _merge_into(found, copies))

    def _merge(self, other: Collector) -> None:
        assert isinstance(other, LocalCollector)
        found, more = self._found, other._found
        self._outlet.run("watch", lambda: _merge_into(found, more.items()))

    def _publish(self, report: Report | None, stamp: Stamp) -> None:
        assert report is not None
        keys, found = list(self.keys), self._found
        self._outlet.write(
            "watch",
            lambda: report({key: found[key] for key in keys if key in found}),
            stamp,
            len(keys) * DEFAULT.values.nbytes,
        )


def _worth_holding(tensor: torch.Tensor) -> bool:
    """Whether to copy it, for one kernel launch, and count it later along with others."""
    if tensor.is_nested or tensor.layout is not torch.strided or tensor.numel() > _HOLD_UP_TO:
        return False
    return stays_on_device(tensor, forced_kernel()) and cuda.is_plain_stream(tensor.device)


def by_zoom(entries: list[Keyed]) -> list[tuple[bool, list[Keyed]]]:
    """The weights, whose narrow ranges get finer buckets, apart from the rest."""
    weights = [entry for entry in entries if entry[0].kind == WEIGHTS]
    rest = [entry for entry in entries if entry[0].kind != WEIGHTS]
    return [(zoom, part) for zoom, part in ((True, weights), (False, rest)) if part]


def _merge_into(found: dict[Key, Histogram], more: Iterable[tuple[Key, Histogram]]) -> None:
    for key, histogram in more:
        found[key] = found[key] + histogram if key in found else histogram
