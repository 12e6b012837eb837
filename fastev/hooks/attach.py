"""Forward hooks that pickles and copies of a module leave out, and that compiled code skips.

A module's hooks are in `OrderedDict`s, and both `pickle` and `copy` look for `__reduce_ex__` on the
instance. So while one of ours is in such a dict, the dict describes itself without it.

The compiler guards on the hooks that it traces, so that like blocks could no longer share their
code, and never looks for hooks that come later. So ours can be taken out while it traces.
"""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

_TABLES = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)


class Hooks:
    """A set of hooks. `traced` says whether `torch.compile` has met one of them."""

    def __init__(self) -> None:
        self.traced = False
        self._added: list[tuple[nn.Module, RemovableHandle]] = []

    def before(self, module: nn.Module, hook: Callable[..., None], **options: bool) -> None:
        self._hide(module, module.register_forward_pre_hook(self._eager(hook), **options))

    def after(self, module: nn.Module, hook: Callable[..., None], **options: bool) -> None:
        self._hide(module, module.register_forward_hook(self._eager(hook), **options))

    def evade_compiler(self) -> None:
        """Be absent whenever `torch.compile` traces. This imports the compiler."""
        from torch._dynamo import config
        from torch._dynamo.callback import callback_handler

        if config.skip_nnmodule_hook_guards:
            _evading.add(self)
            if _take_out not in callback_handler.start_callbacks:  # A reset forgets it.
                callback_handler.register_start_callback(_take_out)
                callback_handler.register_end_callback(_put_back)

    def remove(self) -> None:
        while self._added:
            module, handle = self._added.pop()
            handle.remove()
            for table in _tables(module):
                if hidden := vars(table).get("__reduce_ex__"):
                    ours = hidden.args[1]
                    ours.discard(handle.id)
                    if not ours:
                        del vars(table)["__reduce_ex__"]

    def _hide(self, module: nn.Module, handle: RemovableHandle) -> None:
        self._added.append((module, handle))
        for table in _tables(module):
            if handle.id in table:
                reducer = functools.partial(_without, table, set())
                vars(table).setdefault("__reduce_ex__", reducer).args[1].add(handle.id)

    def _eager(self, hook: Callable[..., None]) -> Callable[..., None]:
        def notice() -> None:
            self.traced = True

        # What `torch.compiler.assume_constant_result` does, without importing the compiler:
        # `notice` is called while tracing, and leaves nothing in the graph.
        vars(notice)["_dynamo_marked_constant"] = True

        def run(*args: Any) -> None:
            if torch.compiler.is_exporting():
                return
            if torch.compiler.is_dynamo_compiling():
                notice()
            elif not torch._C._get_tracing_state():
                hook(*args)

        return run


_evading: weakref.WeakSet[Hooks] = weakref.WeakSet()
_taken_out: list[tuple[dict[int, Any], int, Any]] = []


def _take_out(*_: object) -> None:
    for hooks in _evading:
        for module, handle in hooks._added:
            tables = [table for table in _tables(module) if handle.id in table]
            _taken_out.extend((table, handle.id, table.pop(handle.id)) for table in tables)


def _put_back(*_: object) -> None:
    for table, key, value in _taken_out:
        table[key] = value
    _taken_out.clear()


def recomputing() -> bool:
    """Whether a forward pass is being repeated inside backward, as checkpointing does."""
    return torch._C._current_graph_task_id() != -1


def _tables(module: nn.Module) -> list[dict[int, Any]]:
    return [getattr(module, name) for name in _TABLES]


def _without(table: dict[int, Any], ours: set[int], protocol: int) -> tuple[Any, ...]:
    others = [item for item in table.items() if item[0] not in ours]
    return collections.OrderedDict, (), None, None, iter(others)
