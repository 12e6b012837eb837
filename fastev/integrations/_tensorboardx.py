"""fastev's writer with tensorboardX's parameters, for `install`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import json
import os
import re
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from xml.etree import ElementTree

from fastev import writer
from fastev._proto.graph_pb2 import GraphDef
from fastev._proto.wire_pb2 import Event
from fastev.inputs.arguments import items, label_text, stamp, tag_text
from fastev.inputs.arrays import describe, to_float, to_numpy
from fastev.pipeline.destination import Destination
from fastev.pipeline.pipeline import Pipeline
from fastev.recording.paths import run_path
from fastev.recording.plugins import log_mesh
from fastev.recording.scalars import log_scalars
from fastev.runtime.diagnostics import naming, warn
from fastev.runtime.directories import default_dir
from fastev.summaries.scalars import scalar_summary

_Base: Any = writer.SummaryWriter  # The overrides differ from it on purpose.
# Trackers wrap the methods of both classes. Through `super()` they would see each call twice.
_plain: Any = types.SimpleNamespace(**vars(_Base))


@functools.lru_cache(maxsize=1 << 12)
def _respelled(tag: str) -> str:
    return re.sub(r"[^\w./-]", "_", tag).lstrip("/")


def _tag(tag: Any) -> Any:
    """The tag that tensorboardX gives a scalar, histogram or image, so that old curves go on."""
    return _respelled(tag) if isinstance(tag, str) else tag


class SummaryWriter(_Base):  # type: ignore[misc]
    """`fastev.SummaryWriter`, called as `tensorboardX.SummaryWriter` is."""

    def __init__(
        self,
        logdir: str | os.PathLike[str] | None = None,
        comment: str = "",
        purge_step: int | None = None,
        max_queue: int = 10,
        flush_secs: float = 120,
        filename_suffix: str = "",
        write_to_disk: bool = True,
        log_dir: str | os.PathLike[str] | None = None,
        comet_config: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if comet_config is not None and comet_config.get("disabled") is not True:
            warn("comet_config has no effect: fastev does not forward to Comet")
        self.scalar_dict: dict[str, list[list[float | None]]] = {}
        self._defaults: dict[str, Any] = {}
        where = logdir or log_dir or default_dir(comment)
        options = (max_queue, flush_secs, filename_suffix)
        if write_to_disk:
            _plain.__init__(self, where, comment, purge_step, *options, **kwargs)
        else:
            self._open_to_trackers = False
            _plain.__init__(self, os.sep, comment, None, *options, **kwargs)  # It exists already.
            self.log_dir = where
            self._connect(Pipeline(_Nowhere(*self._pipeline.destination), None, synchronous=False))

    @contextlib.contextmanager
    def use_metadata(
        self, *, global_step: int | None = None, walltime: float | None = None
    ) -> Iterator[SummaryWriter]:
        """Within the block, these stand in for a step or a time that is not given."""
        outer = self._defaults
        given = {"global_step": global_step, "walltime": walltime}
        self._defaults = outer | {name: value for name, value in given.items() if value is not None}
        try:
            yield self
        finally:
            self._defaults = outer

    def add_scalar(
        self,
        tag: str,
        scalar_value: Any,
        global_step: int | None = None,
        walltime: float | None = None,
        display_name: str = "",
        summary_description: str = "",
    ) -> None:
        if not (display_name or summary_description):
            _plain.add_scalar(self, _tag(tag), scalar_value, global_step, walltime)
            return
        with naming(tag):
            tag = self._recorder.tag(_tag(tag), "scalar")
            summary = scalar_summary(tag, to_float(scalar_value))
            metadata = summary.value[0].metadata
            metadata.display_name = tag_text(display_name)
            metadata.summary_description = tag_text(summary_description)
            self._recorder.write(tag, summary, stamp(global_step, walltime))

    def add_scalars(
        self,
        main_tag: str,
        tag_scalar_dict: Mapping[str, Any],
        global_step: int | None = None,
        walltime: float | None = None,
    ) -> None:
        with naming(main_tag):
            when, folder = stamp(global_step, walltime), tag_text(main_tag)
            given = items(tag_scalar_dict, "tag_scalar_dict")
            runs = {run_path(f"{folder}/{label_text(key)}"): to_float(v) for key, v in given}
        log_scalars(self._recorder, [(run, _tag(folder), v) for run, v in runs.items()], when)
        for run, value in runs.items():
            self._recorder.group_runs[run] = None
            points = self.scalar_dict.setdefault(os.path.join(self.log_dir, run), [])
            points.append([when.wall_time, None if global_step is None else when.step, value])

    def export_scalars_to_json(self, path: str | os.PathLike[str]) -> None:
        """Save and forget what `add_scalars` was given: {run: [[time, step, value], ...]}."""
        with open(path, "w") as file:
            json.dump(self.scalar_dict, file)
        self.scalar_dict = {}

    def add_hparams(
        self,
        hparam_dict: Mapping[str, Any],
        metric_dict: Mapping[str, Any],
        name: str | None = None,
        global_step: int | None = None,
    ) -> None:
        _plain.add_hparams(self, hparam_dict, metric_dict, None, name, global_step)

    def _sub_writer(self, run: str) -> SummaryWriter:
        sub: SummaryWriter = super()._sub_writer(run)
        sub.__class__, sub._defaults = SummaryWriter, {}
        return sub

    def add_histogram(
        self,
        tag: str,
        values: Any,
        global_step: int | None = None,
        bins: Any = "tensorflow",
        walltime: float | None = None,
        max_bins: int | None = None,
    ) -> None:
        _plain.add_histogram(self, _tag(tag), values, global_step, bins, walltime, max_bins)

    def add_image(
        self,
        tag: str,
        img_tensor: Any,
        global_step: int | None = None,
        walltime: float | None = None,
        dataformats: str = "CHW",
    ) -> None:
        _plain.add_image(self, _tag(tag), img_tensor, global_step, walltime, dataformats)

    def add_images(
        self,
        tag: str,
        img_tensor: Any,
        global_step: int | None = None,
        walltime: float | None = None,
        dataformats: str = "NCHW",
    ) -> None:
        if isinstance(img_tensor, list) and "N" not in dataformats.upper():
            dataformats = "N" + dataformats  # For a list it describes one image.
        _plain.add_images(self, _tag(tag), img_tensor, global_step, walltime, dataformats)

    def add_image_with_boxes(
        self,
        tag: str,
        img_tensor: Any,
        box_tensor: Any,
        global_step: int | None = None,
        walltime: float | None = None,
        dataformats: str = "CHW",
        labels: Any = None,
        **kwargs: Any,
    ) -> None:
        options = {"dataformats": dataformats, "labels": labels, **kwargs}
        _plain.add_image_with_boxes(
            self, tag, img_tensor, box_tensor, global_step, walltime, **options
        )

    def add_video(
        self,
        tag: str,
        vid_tensor: Any,
        global_step: int | None = None,
        fps: float = 4,
        walltime: float | None = None,
        dataformats: str = "NTCHW",
    ) -> None:
        with naming(tag):
            video, axes = to_numpy(vid_tensor), dataformats.upper()
            if sorted(axes) != sorted("NTCHW") or video.ndim != 5:
                raise ValueError(
                    "a video needs five axes, and dataformats their order, such as 'NTHWC'; "
                    f"got {describe(video)} and {dataformats!r}"
                )
        video = video.transpose([axes.index(axis) for axis in "NTCHW"])
        _plain.add_video(self, _tag(tag), video, global_step, fps, walltime)

    def add_mesh(
        self,
        tag: str,
        vertices: Any,
        colors: Any = None,
        faces: Any = None,
        config_dict: Mapping[str, Any] | None = None,
        global_step: int | None = None,
        walltime: float | None = None,
    ) -> None:
        with naming(tag):
            when = stamp(global_step, walltime)
            log_mesh(self._recorder, tag, vertices, colors, faces, config_dict, when, numbered=True)

    def add_onnx_graph(self, onnx_model_file: Any) -> None:
        _plain.add_onnx_graph(self, onnx_model_file)

    def add_openvino_graph(self, xmlname: str | os.PathLike[str]) -> None:
        """Log the layers of an OpenVINO model, from its XML file."""
        network, graph = ElementTree.parse(xmlname).getroot(), GraphDef()
        graph.versions.producer = 22
        nodes = {
            layer.attrib["id"]: graph.node.add(name=layer.attrib["name"], op=layer.get("type"))
            for layer in network.iterfind("layers/layer")
        }
        for edge in network.iterfind("edges/edge"):
            nodes[edge.attrib["to-layer"]].input.append(nodes[edge.attrib["from-layer"]].name)
        self._recorder.write("graph", Event(graph_def=graph.SerializeToString()), stamp(None))


def _with_defaults(method: Callable[..., Any]) -> Callable[..., Any]:
    """`method`, heeding `use_metadata`."""
    signature = inspect.signature(method)

    @functools.wraps(method)
    def call(self: SummaryWriter, *args: Any, **kwargs: Any) -> Any:
        if not self._defaults:
            return method(self, *args, **kwargs)
        bound = signature.bind(self, *args, **kwargs)
        for name, value in self._defaults.items():
            if name in signature.parameters and bound.arguments.get(name) is None:
                bound.arguments[name] = value
        return method(*bound.args, **bound.kwargs)

    return call


for _name, _method in inspect.getmembers(SummaryWriter, inspect.isfunction):
    _is_timed = "walltime" in inspect.signature(_method).parameters and _name.startswith("add_")
    setattr(SummaryWriter, _name, _with_defaults(_method) if _is_timed else _method)


class _Nowhere(Destination):
    """For `write_to_disk=False`."""

    def store(self, purge_step: int | None) -> _Discard:
        return _Discard()


class _Discard:
    linger = 0.0
    batch_bytes = large_bytes = 1 << 20

    def __init__(self) -> None:
        self.newest: dict[str, str] = {}

    def _ignore(self, *args: Any, **kwargs: Any) -> None:
        pass

    append = append_large = publish = publish_in = close = forget = _ignore

    def unpublished(self) -> int:
        return 0

    def read(self, path: str) -> bytes:
        return b""

    def put(self, path: str, data: object) -> Iterator[None]:
        return iter(())
