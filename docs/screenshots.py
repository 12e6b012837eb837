"""Photographs each dashboard of `examples/everything.py`: `python -m docs.screenshots [DIR]`.

All the pictures go to DIR, by default `build/screenshots`. Those that the README shows are also
copied to `docs/images`. Needs `make chromium`.
"""

import os
import runpy
import sys
import tempfile
from pathlib import Path

from PIL import Image

from tests import chromium
from tests.tensorboard_server import serve

ROOT = Path(__file__).resolve().parent.parent
IN_README = {"images": 660, "graphs": 1000}  # How much of each, from the top.
HEIGHTS = {"timeseries": 1750, "scalars": 1400, "images": 1200, "graphs": 1000, "mesh": 1500}
WEBGL = "--enable-unsafe-swiftshader"  # The projector and meshes need it, also without a GPU.

# For each dashboard, what is on the page once its data is drawn.
DRAWN = {
    "timeseries": "scalar-card line-chart",
    "scalars": "tf-scalar-card svg path",
    "custom_scalars": "tf-custom-scalar-margin-chart-card svg path",
    "images": "tf-image-loader img",
    "audio": "tf-audio-loader audio",
    "graphs": "tf-graph-scene g.node",
    "distributions": "tf-distribution-loader svg path",
    "histograms": "tf-histogram-loader svg path",
    "text": "tf-text-loader strong",
    "pr_curves": "tf-pr-curve-card svg path",
    "hparams": "tf-hparams-table-view vaadin-grid-cell-content",
    "mesh": "tf-mesh-loader canvas",
    "projector": "iframe",
}


def photograph(page, url, dashboard, path):
    page.goto(f"{url}/?forceSVG=true#{dashboard}")  # Without a GPU, WebGL lines come late.
    page.locator(DRAWN[dashboard]).first.wait_for(state="attached")
    if dashboard == "timeseries":
        for group in ("accuracy", "digits", "head", "loss"):  # The first two start open.
            page.locator("metrics-card-group-toolbar button", has_text=group).click()
    if dashboard == "graphs":
        page.wait_for_timeout(1000)
        page.locator('g.node[data-name="Classifier"]').dblclick()
        page.wait_for_timeout(1000)
        page.locator('g.node[data-name="Classifier/Sequential[block]"]').dblclick()
        page.wait_for_timeout(1000)
        page.locator("tf-graph-controls paper-button", has_text="Fit to screen").click()
        page.evaluate("getSelection().removeAllRanges()")
    if dashboard == "projector":
        frame = page.frame_locator("iframe").frame_locator("iframe")
        frame.get_by_text("Total variance described").wait_for()
        frame.locator("iron-overlay-backdrop").wait_for(state="detached")
    page.wait_for_timeout(2500)  # For animations to end.
    page.screenshot(path=path)


def main(out):
    example = runpy.run_path(str(ROOT / "examples/everything.py"))
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, chromium.launch(WEBGL) as browser:
        os.chdir(scratch)  # The dashboards show the log directory as it was given.
        example["main"]("runs/everything")
        with serve("runs", True) as server:
            server.wait("/data/plugins_listing", lambda got: got["projector"]["enabled"])
            for dashboard in DRAWN:
                size = {"width": 1500, "height": HEIGHTS.get(dashboard, 900)}
                with browser.new_page(viewport=size) as page:
                    page.set_default_timeout(120_000)
                    photograph(page, server.url, dashboard, out / f"{dashboard}.png")
                print(out / f"{dashboard}.png")
    for dashboard, height in IN_README.items():
        whole = Image.open(out / f"{dashboard}.png").convert("RGB")
        small = whole.crop((0, 0, whole.width, height)).quantize(256)
        small.save(ROOT / "docs/images" / f"{dashboard}.png", optimize=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve() if len(sys.argv) > 1 else ROOT / "build/screenshots")
