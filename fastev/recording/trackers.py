"""Showing a writer to the trackers that mirror TensorBoard's writers by patching them.

    Tracker                  Patches                    So we
    -----------------------  -------------------------  --------------------------------------------
    wandb                    EventFileWriter.__init__   call it for each run; wandb reads our files
    ClearML, MLflow          FileWriter.add_event       pass each event through it, to no file
    Comet, Neptune, SwanLab  SummaryWriter's methods    warn, unless they have patched ours

This looks only at modules that are loaded already. Every private name of a tracker is here.
"""

from __future__ import annotations

import contextlib
import importlib
import inspect
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from fastev.format.records import payloads
from fastev.pipeline.pipeline import Pipeline
from fastev.pipeline.tap import Tap
from fastev.runtime.diagnostics import WarnOnce
from fastev.runtime.threads import on_own_thread

_TORCH, _TENSORBOARDX = "torch.utils.tensorboard.writer", "tensorboardX.writer"
_TENSORBOARD = "tensorboard.summary.writer.event_file_writer"
_CLEARML = "clearml.binding.frameworks.tensorflow_bind"
_NEED_INSTALL = {"comet_ml": "Comet", "neptune_tensorboard": "Neptune", "swanlab": "SwanLab"}
_KNOWN = ("wandb", "clearml", "mlflow", *_NEED_INSTALL)

replaced: list[Any] = []
"""The classes that `install` has taken out of their modules, patched or not."""

_warn_once = WarnOnce()


class Trackers(Tap):
    """`on_opening` must end every way of logging that passes by `Pipeline.submit`."""

    def __init__(
        self, pipeline: Pipeline, log_dir: str, kind: type, on_opening: Callable[[], None]
    ) -> None:
        super().__init__()
        self._pipeline = weakref.ref(pipeline)
        self._log_dir, self._kind, self._on_opening = log_dir, kind, on_opening
        self._announced: set[str] = set()
        self._module: Any = None  # The one whose FileWriter is patched.
        self._file_writers: dict[str, Any] = {}

    def look(self, run: str = "") -> None:
        if not any(map(sys.modules.__contains__, _KNOWN)):
            return
        with _survived():
            self._announce("")
            self._announce(run)
        with _survived():
            self._open()
        with _survived():
            self._warn_of_the_blind()

    def _directory(self, run: str) -> str:
        return os.path.join(self._log_dir, run) if run else self._log_dir

    # wandb

    def _announce(self, run: str) -> None:
        """Once: a later run of wandb's would take the files from their start, under other names."""
        wandb_run = getattr(sys.modules.get("wandb"), "run", None)
        if wandb_run is None or run in self._announced:
            return
        for name in (_TORCH, _TENSORBOARDX, _TENSORBOARD):
            patched = getattr(sys.modules.get(name), "EventFileWriter", object)
            if patched.__module__.startswith("wandb."):
                self._announced.add(run)
                _without_a_file(patched)(self._directory(run))
                if not run:  # It reads no further than the files go when its run finishes.
                    hooks = sys.modules["wandb.sdk.wandb_run"]
                    hook = hooks.TeardownHook(self._store_all, hooks.TeardownStage.EARLY)
                    wandb_run._teardown_hooks.append(hook)
                return

    def _store_all(self) -> None:
        if pipeline := self._pipeline():
            pipeline.store_all()

    # ClearML and MLflow

    def _open(self) -> None:
        module = _with_patched_file_writer()
        if module is None and _clearml_has_a_task() and not on_own_thread():
            module = _let_clearml_patch()
        if module is not None:
            self._module, self.wants_all = module, hasattr(module.FileWriter, "clearml")
            if not self.is_open:
                self.is_open = True
                self._on_opening()

    def give(self, run: str, records: bytes, late: bool = False) -> None:
        with _survived():
            # Without a run, MLflow would start one for each event.
            if late and self._has_mlflow() and sys.modules["mlflow"].active_run() is None:
                return
            file_writer = self._file_writer(run)
            for payload in payloads(records):
                event = self._module.event_pb2.Event.FromString(payload)
                if event.HasField("summary"):
                    file_writer.add_summary(event.summary, event.step, event.wall_time)

    def _file_writer(self, run: str) -> Any:
        if run not in self._file_writers:
            file_writer, where = object.__new__(self._module.FileWriter), self._directory(run)
            file_writer.event_writer = SimpleNamespace(get_logdir=lambda: where, add_event=_ignore)
            self._file_writers[run] = file_writer
        return self._file_writers[run]

    def _has_mlflow(self) -> bool:
        return self.is_open and "mlflow" in _patchers(self._module.FileWriter.add_summary)

    def give_hparams(self, hparams: Mapping[str, Any], metrics: Mapping[str, float]) -> None:
        """MLflow takes these from its patch of `add_hparams`, which it may have put on ours."""
        self.look()
        with _survived():
            if self._has_mlflow() and "mlflow" not in self._own_patchers("add_hparams"):
                mlflow = sys.modules["mlflow"]
                if hparams and mlflow.active_run():
                    mlflow.log_params(hparams)
                    mlflow.log_metrics(metrics, step=0)

    # Comet, Neptune and SwanLab

    def _own_patchers(self, method: str) -> set[str]:
        return {name for kind in self._kind.__mro__ for name in _patchers(vars(kind).get(method))}

    def _warn_of_the_blind(self) -> None:
        loaded = [
            getattr(sys.modules.get(n), "SummaryWriter", None) for n in (_TORCH, _TENSORBOARDX)
        ]
        for stock in [*loaded, *replaced]:
            if stock is not None and not stock.__module__.startswith("fastev."):
                for name in _patchers(stock.add_scalar) & _NEED_INSTALL.keys():
                    if name not in self._own_patchers("add_scalar"):
                        _warn_once(
                            f"{_NEED_INSTALL[name]} has patched another SummaryWriter and will get "
                            "nothing from fastev's; call fastev.install() before you import it, or "
                            "start the program with `fastev run`"
                        )


@contextlib.contextmanager
def _survived() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _warn_once(
            f"a tracker may miss what is logged ({type(error).__name__}: {error}); "
            "the event files are not affected",
            topic=type(error).__name__,
        )


def _ignore(*args: Any, **kwargs: Any) -> None:
    pass


def _patchers(function: Any) -> set[str]:
    """The packages that a function and those that it wraps were written in."""
    layers: list[Any] = []
    layers.append(inspect.unwrap(function, stop=layers.append))
    return {getattr(one, "__globals__", {}).get("__name__", "").partition(".")[0] for one in layers}


def _without_a_file(patched: type) -> type:
    """wandb's subclass of a writer, with nothing where it calls the constructor of its base."""
    stock = next(base for base in patched.__mro__ if not base.__module__.startswith("wandb."))
    return type("Announcement", (patched, type("NoFile", (stock,), {"__init__": _ignore})), {})


def _with_patched_file_writer() -> Any:
    for name in (_TORCH, _TENSORBOARDX):
        kind = getattr(sys.modules.get(name), "FileWriter", None)
        if kind and (hasattr(kind, "clearml") or "mlflow" in _patchers(kind.add_event)):
            return sys.modules[name]
    return None


def _clearml_has_a_task() -> bool:
    patcher = getattr(sys.modules.get(_CLEARML), "PatchSummaryToEventTransformer", None)
    return getattr(patcher, "_current_task", None) is not None


def _let_clearml_patch() -> Any:
    """It patches a writer once the program imports one, which a program that uses ours may not."""
    if _warn_once.has_said("clearml"):
        return None
    for name in (_TORCH, _TENSORBOARDX):
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
            sys.modules[
                _CLEARML
            ].PatchSummaryToEventTransformer._patch_summary_to_event_transformer()
        if module := _with_patched_file_writer():
            return module
    _warn_once(
        "ClearML gets nothing from this writer, since it listens through another; "
        "install tensorboardX, or torch and tensorboard",
        topic="clearml",
    )
    return None
