"""What the Health tab asks of TensorBoard's server. `plugin.py` is the way in."""

from __future__ import annotations

import html
import re
from typing import Any

from tensorboard.backend.http_util import Respond
from tensorboard.context import RequestContext
from werkzeug.wrappers import Request

from fastev.reading.read import read
from fastev.report.contents import Contents, has_watcher
from fastev.report.page import page, plotly_script

_SCRIPT = """
export function render() {
  const make = (name, properties) => Object.assign(document.createElement(name), properties);
  const frame = make("iframe", {
    title: "Health",
    style: "position: fixed; inset: 0; width: 100%; height: 100%; border: 0",
    onload: () => Object.assign(button, { disabled: false, textContent: "Read the runs again" }),
  });
  const button = make("button", {
    style: "position: fixed; top: 14px; right: 28px",
    onclick() {
      Object.assign(button, { disabled: true, textContent: "Reading the runs..." });
      frame.src = "page";
    },
  });
  button.onclick();
  document.body.append(frame, button);
}
"""
_NAMED = re.compile("(?![a-zA-Z][a-zA-Z0-9.+-]*://|/|[a-zA-Z]:)([^:]+):(.+)")


def watched_runs(context: Any) -> list[str]:
    """Their names in TensorBoard, of those that it has loaded so far."""
    runs = context.data_provider.list_scalars(
        RequestContext(), experiment_id="", plugin_name="scalars"
    )
    return [name for name, scalars in runs.items() if has_watcher(scalars)]


def script(context: Any, environ: Any) -> Any:
    return Respond(Request(environ), _SCRIPT, "text/javascript")


def report(context: Any, environ: Any) -> Any:
    """TensorBoard keeps only a sample of each tag, so the files are read anew."""
    request, source = Request(environ), context.flags.logdir or context.flags.logdir_spec
    try:
        plotly_script()
        if not (runs := _runs(context)):
            raise FileNotFoundError(f"fastev.watch has written no run in {source}")
        made = page(source, runs)
    except (ImportError, OSError) as error:
        text = f'<p style="font-family: sans-serif; margin: 3em">{html.escape(str(error))}</p>'
        return Respond(request, text, "text/html")
    return Respond(request, made.html, "text/html", csp_scripts_sha256s=made.script_hashes)


def _runs(context: Any) -> dict[str, Contents]:
    if context.flags.logdir:
        names = [name.replace("\\", "/") for name in watched_runs(context)]
        found = dict(read(context.flags.logdir, runs=names, overlaps="replace")) if names else {}
    else:
        found = {}
        for part in context.flags.logdir_spec.split(","):
            label, path = named.groups() if (named := _NAMED.fullmatch(part)) else (part, part)
            for name, run in read(path, overlaps="replace").items():
                found[label if name == "." else f"{label}/{name}"] = run
    return {name: Contents(run) for name, run in found.items() if has_watcher(run.scalars)}
