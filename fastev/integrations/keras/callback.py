"""The callback: its arguments, and what it logs at each of Keras's calls."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import keras

from fastev._proto.wire_pb2 import DT_STRING, TensorProto
from fastev.checks.findings import Finding
from fastev.checks.runner import chosen_kinds
from fastev.inputs.arguments import positive_int, stamp
from fastev.inputs.arrays import to_float, to_reals
from fastev.integrations.keras.checks import Checks
from fastev.integrations.keras.profiling import PROFILERS, batch_range
from fastev.integrations.keras.weights import named_layers, named_weights, picture, values_of
from fastev.outlet import Outlet
from fastev.runtime.diagnostics import WarnOnce, require, warn
from fastev.summaries.tensors import plugin_summary
from fastev.writer import SummaryWriter

_Logs = Mapping[str, Any] | None

_batches_before: dict[str, dict[int, int]] = {}
"""For each directory, how many batches came before each epoch. A new callback goes on from it."""


class TensorBoard(keras.callbacks.Callback):  # type: ignore[misc]
    """Logs `fit` and `evaluate` to the runs `train` and `validation` in `log_dir`.

    Args:
        log_dir: A directory or an fsspec URL.
        histogram_freq: Log a histogram of each weight every this many epochs; never if 0.
        write_graph: Log the layers of a Functional or Sequential model as a graph.
        write_images: Draw each weight too, whenever its histogram is logged.
        write_steps_per_second: Log the speed of training.
        update_freq: "epoch", or to log batches too, "batch" or every how many batches.
        profile_batch: The batch to profile, counted from 1, or the first and the last; none if 0.
        embeddings_freq: Log each `Embedding` layer every this many epochs; never if 0.
        embeddings_metadata: A TSV file of labels, relative to `log_dir`, or {layer's name: file}.
        write_grads: With each epoch's weights, log the gradients of its first update. torch only.
        write_activations: Likewise the outputs of the layers in its first batch. torch only.
        checks: Whether `fit` is checked for faults, or the kinds of finding to look for. The loss
            is always checked, and weights, gradients and activations where they are logged.

    Attributes:
        findings: What the checks have found in all fits of the current model.
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str] = "logs",
        histogram_freq: int = 0,
        write_graph: bool = True,
        write_images: bool = False,
        write_steps_per_second: bool = False,
        update_freq: str | int = "epoch",
        profile_batch: int | str | tuple[int, int] | list[int] = 0,
        embeddings_freq: int = 0,
        embeddings_metadata: str | os.PathLike[str] | Mapping[str, Any] | None = None,
        *,
        write_grads: bool = False,
        write_activations: bool = False,
        checks: bool | Collection[str] = True,
    ) -> None:
        super().__init__()
        self.log_dir = str(log_dir)
        self.histogram_freq = _period(histogram_freq, "histogram_freq")
        self.write_graph = write_graph
        self.write_images = write_images
        self.write_steps_per_second = write_steps_per_second
        self.update_freq = _update_period(update_freq)
        self.embeddings_freq = _period(embeddings_freq, "embeddings_freq")
        self.embeddings_metadata = embeddings_metadata
        self.write_grads = write_grads
        self.write_activations = write_activations
        self.findings: list[Finding] = []
        self._kinds = chosen_kinds(checks)
        self._checks: Checks | None = None
        self._profiled = batch_range(profile_batch)
        self._check_arguments()
        self._writers: dict[str, SummaryWriter] = {}
        self._warn_once = WarnOnce()
        self._profiling = contextlib.ExitStack()
        self._profiler_step: Callable[[], None] | None = None
        self._fitting = self._has_history = False
        self._batch = self._epoch_first_iteration = 0  # `_batch` counts those of this `fit`.
        self._earlier_batches = 0
        self._batch_began = self._epoch_began = 0.0

    def _check_arguments(self) -> None:
        backend = keras.backend.backend()
        if self._profiled and backend not in PROFILERS:
            raise ValueError(f"profile_batch must be 0: the {backend} backend has no profiler")
        for name in ("write_grads", "write_activations"):
            if getattr(self, name) and backend != "torch":
                raise ValueError(f"{name} needs the torch backend, and this is {backend}")
        for name in ("write_images", "write_grads", "write_activations"):
            if getattr(self, name) and not self.histogram_freq:
                warn(f"{name} has no effect while histogram_freq is 0")
        if self.write_images and self.histogram_freq:
            require("PIL", "media", "write_images")

    def set_model(self, model: Any) -> None:
        self._finish()  # Keras does not tell its callbacks when a `fit` is interrupted.
        if model is not self.model:
            self.findings = []
        super().set_model(model)
        self._has_history = "://" in self.log_dir or os.path.isdir(self._path("train"))
        if self.write_graph and isinstance(self.model, keras.Function | keras.Sequential):
            outlet = Outlet(self._writer("train"))
            with self._surviving("the model's graph"):
                layers = TensorProto(dtype=DT_STRING, string_val=[self.model.to_json().encode()])
                summary = plugin_summary("keras", "graph_keras_model", layers, b"1")
                outlet.write("keras", lambda: [summary], stamp(0), summary.ByteSize())

    def on_train_begin(self, logs: _Logs = None) -> None:
        self._check_model()
        self._fitting, self._batch = True, 0
        writer = self._writer("train")  # An unusable directory raises now, not after an epoch.
        self._checks = Checks(self._kinds, Outlet(writer), self.findings)
        if self._probing:
            self._checks.trace(lambda: self.model, self.write_grads, self.write_activations)
        elif self.histogram_freq and self._kinds:
            self._checks.sample(lambda: self.model, self.histogram_freq)

    def on_train_end(self, logs: _Logs = None) -> None:
        if self._checks:
            self._checks.conclude()
        self._finish()

    def on_epoch_begin(self, epoch: int, logs: _Logs = None) -> None:
        if not self._batch:
            self._earlier_batches = self._count_batches_before(epoch)
        if self._checks:
            self._checks.begin_epoch(self._step + 1, epoch)
        if self.write_steps_per_second:
            self._epoch_first_iteration = self._iterations()
            self._epoch_began = time.perf_counter()
        if self._checks and self._checks.histograms and _due(epoch, self.histogram_freq):
            self._checks.histograms.begin_epoch()

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        self._batches_before[epoch + 1] = self._step
        if self._checks:
            self._checks.end_epoch(self._step, epoch, logs or {})
        if logs:
            train = {name: value for name, value in logs.items() if not name.startswith("val_")}
            validation = {name[4:]: value for name, value in logs.items() if name not in train}
            with self._surviving("the learning rate"):
                train.update(_learning_rates(self._optimizer))
            if self.write_steps_per_second:
                steps = self._iterations() - self._epoch_first_iteration
                train["steps_per_second"] = steps / (time.perf_counter() - self._epoch_began)
            self._log_scalars("train", "epoch_{}", train, epoch)
            self._log_scalars("validation", "epoch_{}", validation, epoch)
        if _due(epoch, self.histogram_freq):
            self._log_weights(epoch)
        if self._checks and self._checks.histograms:
            self._checks.histograms.end_epoch(epoch)
        if _due(epoch, self.embeddings_freq):
            self._log_embeddings(epoch)

    # The two batch methods seldom touch `self.model`, which makes JAX gather the model's state.

    def on_train_batch_begin(self, batch: int, logs: _Logs = None) -> None:
        self._batch += 1
        if self._profiled and self._batch == self._profiled.start:
            with self._surviving("the profile"):
                profiler = PROFILERS[keras.backend.backend()](self._writer("train"), self._profiled)
                self._profiler_step = self._profiling.enter_context(profiler)
        if self._checks:
            self._checks.before_batch(self._step)
        self._batch_began = time.perf_counter()

    def on_train_batch_end(self, batch: int, logs: _Logs = None) -> None:
        step = self._step
        if isinstance(self.update_freq, int) and step % self.update_freq == 0:
            scalars = dict(logs or {})
            if self.write_steps_per_second:
                scalars["steps_per_second"] = 1 / (time.perf_counter() - self._batch_began)
            self._log_scalars("train", "batch_{}", scalars, step)
        if self._checks:
            self._checks.after_batch(step, logs or {})
        if self._profiler_step is not None:
            with self._surviving("the profile"):
                self._profiler_step()
            if self._batch == self._profiled[-1]:
                self._stop_profiling()

    def on_test_end(self, logs: _Logs = None) -> None:
        if logs and hasattr(self._optimizer, "iterations"):
            self._log_scalars("validation", "evaluation_{}_vs_iterations", logs, self._iterations())
        if not self._fitting:
            self._finish()

    def on_predict_end(self, logs: _Logs = None) -> None:
        if not self._fitting:
            self._finish()

    @property
    def _step(self) -> int:
        return self._earlier_batches + self._batch

    @property
    def _batches_before(self) -> dict[int, int]:
        where = self.log_dir if "://" in self.log_dir else os.path.realpath(self.log_dir)
        return _batches_before.setdefault(where, {})

    def _count_batches_before(self, epoch: int) -> int:
        """A `fit` that goes on from `initial_epoch` must not log the earlier steps again."""
        if not epoch:
            return 0
        if self._has_history and epoch in self._batches_before:
            return self._batches_before[epoch]
        updates = self._iterations()  # 0 after a new `compile`, or if only weights were loaded.
        if not (updates or self._has_history):
            return 0
        together = getattr(self.model, "steps_per_execution", None) or 1
        steps = (self.params or {}).get("steps") or 0
        return max(epoch * -(-steps // together), updates // together)

    def _writer(self, run: str) -> SummaryWriter:
        if run not in self._writers:
            self._writers[run] = SummaryWriter(self._path(run))
        return self._writers[run]

    def _path(self, name: str | os.PathLike[str]) -> str:
        if "://" in self.log_dir and not os.path.isabs(name):
            return f"{self.log_dir.rstrip('/')}/{name}"
        return os.path.join(self.log_dir, name)

    def _finish(self) -> None:
        self._stop_profiling()
        self._fitting, self._checks = False, None
        while self._writers:
            self._writers.popitem()[1].close()

    def _stop_profiling(self) -> None:
        self._profiler_step = None
        with self._surviving("the profile"):
            self._profiling.close()

    @contextlib.contextmanager
    def _surviving(self, what: str) -> Iterator[None]:
        """What cannot be logged costs one warning, not the training run."""
        try:
            yield
        except Exception as error:
            self._warn_once(f"{what} is not logged: {type(error).__name__}: {error}", what)

    @property
    def _probing(self) -> bool:
        return bool(self.histogram_freq and (self.write_grads or self.write_activations))

    def _check_model(self) -> None:
        model = self.model
        if self._probing and model.jit_compile and not model.run_eagerly:
            raise ValueError(
                "write_grads and write_activations cannot see into a compiled training step; "
                "pass jit_compile=False to model.compile"
            )
        if self.embeddings_freq and isinstance(self.embeddings_metadata, Mapping) and model.built:
            layers = self._embeddings()
            names = {*layers, *(layer.name for layer in layers.values())}
            if unknown := [name for name in self.embeddings_metadata if name not in names]:
                raise ValueError(
                    f"embeddings_metadata names {unknown}, but the Embedding layers are {[*layers]}"
                )

    @property
    def _optimizer(self) -> Any:
        return getattr(self.model, "optimizer", None)

    def _iterations(self) -> int:
        return int(keras.ops.convert_to_numpy(getattr(self._optimizer, "iterations", 0)))

    def _log_scalars(self, run: str, pattern: str, scalars: Mapping[str, Any], step: int) -> None:
        for name, value in scalars.items():
            with self._surviving(f"the metric {name!r}"):
                self._writer(run).add_scalar(pattern.format(name), value, step)

    def _log_weights(self, epoch: int) -> None:
        writer, when = self._writer("train"), stamp(epoch)
        for name, weight in named_weights(self.model).items():
            with self._surviving(f"the weight {name!r}"):
                values = values_of(weight)
                Outlet(writer).add_weight(f"{name}/histogram", values, when)
                if self.write_images and all(values.shape):
                    pixels = picture(to_reals(values))
                    writer.add_image(f"{name}/image", pixels, epoch, dataformats="HW")

    def _embeddings(self) -> dict[str, Any]:
        layers = named_layers(self.model).items()
        return {path: layer for path, layer in layers if isinstance(layer, keras.layers.Embedding)}

    def _log_embeddings(self, epoch: int) -> None:
        for path, layer in self._embeddings().items():
            file = self.embeddings_metadata
            if isinstance(file, Mapping):
                file = file.get(path, file.get(layer.name))
            labels: dict[str, Any] = {}
            if file is not None:
                with self._surviving(f"the metadata of {path!r}"):
                    labels = _read_labels(self._path(file), layer.input_dim)
            with self._surviving(f"the embedding {path!r}"):
                vectors = keras.ops.convert_to_numpy(layer.embeddings)
                self._writer("train").add_embedding(vectors, global_step=epoch, tag=path, **labels)


def _period(value: Any, what: str) -> int:
    return positive_int(value, f"{what}, unless 0,") if value else 0


def _update_period(value: Any) -> str | int:
    if value in ("epoch", "batch"):
        return "epoch" if value == "epoch" else 1
    return positive_int(value, "update_freq, unless 'epoch' or 'batch',")


def _due(epoch: int, period: int) -> bool:
    return bool(period) and epoch % period == 0


def _learning_rates(optimizer: Any) -> dict[str, float]:
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    if hasattr(optimizer, "optimizers"):
        named = {f"learning_rate_{part.name}": part for part in optimizer.optimizers}
    else:
        named = {"learning_rate": optimizer} if isinstance(optimizer, keras.Optimizer) else {}
    return {
        name: to_float(keras.ops.convert_to_numpy(part.learning_rate))
        for name, part in named.items()
    }


def _read_labels(path: str, count: int) -> dict[str, Any]:
    """`add_embedding`'s arguments for a projector's TSV file. Several columns have a header."""
    opener = require("fsspec", "remote", f"reading {path}").open if "://" in path else open
    with opener(path, "rt", encoding="utf-8-sig") as file:
        rows = [line.rstrip("\r\n").split("\t") for line in file]
    header = rows.pop(0) if rows and len(rows[0]) > 1 else None
    while len(rows) > count and rows[-1] == [""]:
        rows.pop()
    if len(rows) != count:
        raise ValueError(f"{path} has {len(rows)} labels for {count} vectors{_separator(rows)}")
    return {"metadata": rows if header else [row[0] for row in rows], "metadata_header": header}


def _separator(rows: list[list[str]]) -> str:
    """Advice for a table that was saved without tabs, so that its header counts as a label."""
    lines = [row[0] for row in rows if row != [""]]
    for mark, name in {";": "semicolons", ",": "commas", "|": "bars"}.items():
        if lines and all(mark in line for line in lines):
            return (
                f"; its columns are separated by {name} ({mark!r}), but the separator must be a tab"
            )
    return ""
