"""Noticing `torch.compile`, and suspending it."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

_holders: set[int] = set()
_stance = contextlib.ExitStack()


class Eager:
    """Compiled code runs eagerly, in the whole process, for as long as one of these is held."""

    def __init__(self) -> None:
        self.release = functools.partial(_release, id(self))
        weakref.finalize(self, self.release).atexit = False

    def hold(self) -> None:
        if not _holders:
            _stance.enter_context(torch.compiler.set_stance("force_eager"))
        _holders.add(id(self))


def _release(holder: int) -> None:
    _holders.discard(holder)
    if not _holders:
        _stance.close()


def compiler_loaded() -> bool:
    """If not, nothing is compiled, and the seconds that importing it takes can be saved."""
    return "torch._dynamo" in sys.modules


def any_compiled(modules: Iterable[nn.Module]) -> bool:
    """Whether one of the modules, or its `forward`, has been given to `torch.compile`."""
    return compiler_loaded() and any(
        "_orig_mod" in module._modules
        or module._compiled_call_impl is not None
        or _is_compiled(inspect.getattr_static(module, "forward"))
        for module in modules
    )


def _is_compiled(function: object) -> bool:
    disabled = getattr(function, "_torchdynamo_disable", False)
    return hasattr(function, "_torchdynamo_orig_callable") and not disabled


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `torch.compiler.disable`, at a fraction of its cost where nothing is being compiled."""
    disabled = torch.compiler.disable(function)
    compiler = torch._C._dynamo.eval_frame.get_eval_frame_callback

    def run(*args: Any) -> Any:
        return disabled(*args) if is_dynamo_compiling() or compiler() else function(*args)

    return run


def called_through_compile() -> bool:
    """Whether this thread is inside something that would run compiled but for `Eager`."""
    return any(
        frame.f_code.co_name == "compile_wrapper"
        and frame.f_globals.get("__name__") == "torch._dynamo.eval_frame"
        for frame in callers()
    )


def callers() -> Iterator[FrameType]:
    """This thread's frames, from the inside out."""
    frame = inspect.currentframe()
    while frame is not None and (frame := frame.f_back) is not None:
        yield frame
