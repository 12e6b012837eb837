"""Standing in for the writers of torch and tensorboardX.

An import hook lets those packages load as usual and then replaces one name in them, so nothing is
imported early and all else in them stays. Where one cannot load, because tensorboard or
tensorboardX is not installed, a package that holds only the writer takes its place.
"""

from __future__ import annotations

import importlib.util
import multiprocessing.spawn
import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from fastev.integrations._tensorboardx import SummaryWriter as TensorboardXWriter
from fastev.recording import trackers
from fastev.writer import SummaryWriter

_TORCH, _TENSORBOARDX = "torch.utils.tensorboard", "tensorboardX"
_WRITERS: dict[str, type[SummaryWriter]] = {
    _TORCH: SummaryWriter,
    f"{_TORCH}.writer": SummaryWriter,
    _TENSORBOARDX: TensorboardXWriter,
    f"{_TENSORBOARDX}.writer": TensorboardXWriter,
}
_awaited: dict[str, Callable[[ModuleType], None]] = {}


def install() -> None:
    """Make the `SummaryWriter` of `torch.utils.tensorboard` and of `tensorboardX` fastev's.

    This holds for the rest of the process and for its `multiprocessing` children, also in modules
    that have already imported the name. Writers and subclasses that exist stay as they are.
    """
    if any(isinstance(finder, _Finder) for finder in sys.meta_path):
        return
    sys.meta_path.insert(0, _Finder())
    for name, ours in _WRITERS.items():
        stock = getattr(sys.modules.get(name), "SummaryWriter", ours)
        if stock is not ours:
            trackers.replaced.append(stock)
            _rebind(stock, ours)
    in_children(install)


def after_import(name: str, change: Callable[[ModuleType], None]) -> None:
    """Change a module now if it is loaded, or else as soon as it is. This installs, too."""
    install()
    if name in sys.modules:
        change(sys.modules[name])
    else:
        _awaited[name] = change


def _rebind(stock: Any, ours: type) -> None:
    # A subclass may call `SummaryWriter.__init__(self)`, so its module must keep the name.
    subclasses: list[type] = stock.__subclasses__() if isinstance(stock, type) else []
    keep = {subclass.__module__ for subclass in subclasses}
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType) and name not in keep:
            names = object.__getattribute__(module, "__dict__")  # Lazy modules stay unloaded.
            if names.get("SummaryWriter") is stock:
                names["SummaryWriter"] = ours


def in_children(function: Callable[..., None], *args: object) -> None:
    """A spawned child unpickles its parent's settings before it imports the main script."""
    settings = multiprocessing.spawn.get_preparation_data

    class CallWhenUnpickled:
        def __reduce__(self) -> tuple[Any, ...]:
            return function, args

    def with_call(name: str) -> dict[str, Any]:
        return {**settings(name), f"fastev {function.__name__}": CallWhenUnpickled()}

    multiprocessing.spawn.get_preparation_data = with_call


class _Finder(MetaPathFinder):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname not in _WRITERS and fullname not in _awaited:
            return None
        later = (
            f for f in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(f, "find_spec")
        )
        spec = next(filter(None, (f.find_spec(fullname, path, target) for f in later)), None)
        if spec is None or (fullname == _TORCH and not importlib.util.find_spec("tensorboard")):
            return ModuleSpec(fullname, _Loader(None), is_package=True)
        spec.loader = _Loader(spec.loader)
        return spec


class _Loader(Loader):
    def __init__(self, stock: Loader | None) -> None:
        self._stock = stock

    def exec_module(self, module: ModuleType) -> None:
        if self._stock is not None:
            assert module.__spec__ is not None
            module.__loader__ = module.__spec__.loader = self._stock
            self._stock.exec_module(module)
        if module.__name__ in _WRITERS:
            vars(module)["SummaryWriter"] = _WRITERS[module.__name__]
        else:
            _awaited[module.__name__](module)
