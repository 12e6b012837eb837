"""Showing a writer to the trackers that mirror TensorBoard's writers by patching them.

    Tracker                  Patches                    So we
    -----------------------  -------------------------  --------------------------------------------
    wandb                    EventFileWriter.__init__   call it for each run; wandb reads our files
    ClearML, MLflow          FileWriter.add_event       give each event to where that patch would
    Comet, Neptune, SwanLab  SummaryWriter's methods    warn, unless they have patched ours

This looks only at modules that are loaded already. Every private name of a tracker is here.
"""

from __future__ import annotations

import dataclasses
import inspect
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from fastev._proto.wire_pb2 import Event
from fastev.format.records import payloads
from fastev.pipeline.outgoing import Records
from fastev.pipeline.pipeline import Pipeline
from fastev.pipeline.tap import Listener, Tap
from fastev.recording.mlflow_keys import mlflow_key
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
        super().__init__(pipeline.destination)
        self._pipeline = weakref.ref(pipeline)
        self._log_dir, self._kind, self._on_opening = log_dir, kind, on_opening
        self._announced: set[str] = set()
        self._clearml: _ClearML | None = None

    def look(self, run: str = "") -> None:
        if not any(map(sys.modules.__contains__, _KNOWN)):
            return
        with self.surviving():
            self._announce("")
            self._announce(run)
        with self.surviving():
            self._open()
        with self.surviving():
            self._warn_of_the_blind()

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
                _without_a_file(patched)(_directory(self._log_dir, run))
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
        if _clearml_task():
            self.wants_all = True
        if not self.is_open and (self.wants_all or _mlflow_interval()):
            self.is_open = True
            self._on_opening()

    def listeners(self) -> Sequence[Listener]:
        found: list[Listener] = []
        with self.surviving():
            if task := _clearml_task():
                if not (self._clearml and self._clearml.task is task):
                    self._clearml = _ClearML(task, self._log_dir)
                found.append(self._clearml)
        with self.surviving():
            if (interval := _mlflow_interval()) and (run_id := _mlflow_run_id()):
                found.append(_MLflow(run_id, interval))
        return found

    def give_hparams(self, hparams: Mapping[str, Any], metrics: Mapping[str, float]) -> None:
        """MLflow takes these from its patch of `add_hparams`, which it may have put on ours."""
        self.look()
        with self.surviving():
            wanted = hparams and _mlflow_settings() and _mlflow_run_id()
            if wanted and "mlflow" not in self._own_patchers("add_hparams"):
                mlflow = sys.modules["mlflow"]
                mlflow.log_params({mlflow_key(name): x for name, x in hparams.items()})
                mlflow.log_metrics({mlflow_key(tag): x for tag, x in metrics.items()}, step=0)

    # Comet, Neptune and SwanLab

    def _own_patchers(self, method: str) -> set[str]:
        return {name for kind in self._kind.__mro__ for name in _patchers(vars(kind).get(method))}

    def _warn_of_the_blind(self) -> None:
        loaded = [
            getattr(sys.modules.get(n), "SummaryWriter", None) for n in (_TORCH, _TENSORBOARDX)
        ]
        eager = {"comet_ml"} if _comet_has_an_experiment() else set()
        for stock in [*loaded, *replaced]:
            if stock is not None and not stock.__module__.startswith("fastev."):
                eager |= _patchers(stock.add_scalar) & _NEED_INSTALL.keys()
        for name in eager - self._own_patchers("add_scalar"):
            _warn_once(
                f"{_NEED_INSTALL[name]} has not patched fastev's SummaryWriter and will get "
                "nothing from it; call fastev.install() before you import the tracker and take "
                "SummaryWriter from torch.utils.tensorboard, or use `fastev run`"
            )


class _ClearML:
    """A listener for one task."""

    def __init__(self, task: Any, log_dir: str) -> None:
        self.task, self._log_dir = task, log_dir
        self._writers: dict[str, Any] = {}

    def __call__(self, batch: Sequence[Records]) -> None:
        for run, event in _summaries(batch):
            if run not in self._writers:
                binding = sys.modules[_CLEARML]
                self._writers[run] = binding.EventTrainsWriter(
                    self.task.get_logger(),
                    logdir=_directory(self._log_dir, run),
                    **binding.PatchSummaryToEventTransformer.defaults_dict,
                )
            self._writers[run].add_event(event, event.step, event.wall_time)


def _clearml_task() -> Any:
    patcher = getattr(sys.modules.get(_CLEARML), "PatchSummaryToEventTransformer", None)
    return getattr(patcher, "_current_task", None)


@dataclasses.dataclass(frozen=True)
class _MLflow:
    """A listener for one run. MLflow's patch would start a run of its own on another thread."""

    run_id: str
    interval: int

    def __call__(self, batch: Sequence[Records]) -> None:
        mlflow = sys.modules["mlflow"]
        metrics = [
            mlflow.entities.Metric(
                mlflow_key(value.tag), value.simple_value, int(1000 * event.wall_time), event.step
            )
            for _, event in _summaries(batch)
            for value in event.summary.value
            if event.step % self.interval == 0 and value.HasField("simple_value")
        ]
        if metrics:
            mlflow.MlflowClient().log_batch(self.run_id, metrics)


def _mlflow_settings() -> Mapping[str, Any]:
    """Those of its automatic logging for torch, if that is on."""
    utilities = sys.modules.get("mlflow.utils.autologging_utils")
    settings: dict[str, Any] = getattr(utilities, "AUTOLOGGING_INTEGRATIONS", {}).get("pytorch", {})
    return {} if settings.get("disable") else settings


def _mlflow_interval() -> int:
    return _mlflow_settings().get("log_every_n_step") or 0


def _mlflow_run_id() -> str | None:
    """Each thread has an active run of its own, and ours have none."""
    fluent = sys.modules["mlflow.tracking.fluent"]
    latest = getattr(fluent, "_get_latest_active_run", fluent.active_run)
    run = latest() if on_own_thread() else fluent.active_run()
    return run.info.run_id if run else None


def _comet_has_an_experiment() -> bool:
    """It patches torch's writer only once that is imported, which may be never."""
    running = getattr(sys.modules.get("comet_ml"), "get_global_experiment", None)
    return running is not None and running() is not None


def _summaries(batch: Sequence[Records]) -> Iterator[tuple[str, Event]]:
    """With the run of each."""
    for records in batch:
        for event in map(Event.FromString, payloads(records.data)):
            if event.HasField("summary"):
                yield records.run, event


def _directory(log_dir: str, run: str) -> str:
    return os.path.join(log_dir, run) if run else log_dir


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
