"""A run that pins the bytes we write, and that every later release's readers must open."""

from pathlib import Path

import numpy as np

import fastev
from fastev import SummaryWriter
from fastev.format.records import file_header
from tests import readers

GOLDEN = Path(__file__).parent / "golden"


def log(run):
    """Only values whose sums are exact, so that the order of adding cannot show."""
    with SummaryWriter(run) as writer:
        for step in (0, 1, 200, -1):
            writer.add_scalar("train/损失", step / 8, step, 1000.5)
        writer.add_scalar("tensor", 0.25, 3, 1001, new_style=True)
        values = np.arange(-6, 12, dtype=np.float32) / 4
        writer.add_histogram("default", np.append(values, np.nan), 4, walltime=1002)
        writer.add_histogram("even", values, 5, bins=4, walltime=1003)
        writer.add_histogram_raw("raw", 0, 2, 3, 4, 6, [1, 2], [1, 2], 6, 1004)
        writer.add_text("notes", "**é**", 7, 1005)
        writer.add_pr_curve("pr", [0, 1, 1, 0], [0.1, 0.9, 0.4, 0.6], 8, 3, walltime=1006)
        writer.add_audio("sound", values / 4, 9, 8000, 1007)


def test_the_bytes_are_those_of_the_golden_run(tmp_path):
    log(tmp_path)
    [written], [golden] = readers.event_files(tmp_path), readers.event_files(GOLDEN)
    header = len(file_header(1.0))  # Which holds the time of day.
    assert written.read_bytes()[header:] == golden.read_bytes()[header:]
    ours, pinned = readers.events(tmp_path)[0], readers.events(GOLDEN)[0]
    ours.wall_time = pinned.wall_time
    assert ours == pinned


def test_tensorboard_opens_the_golden_run():
    assert readers.scalars(GOLDEN) == {
        "train/损失": [(0, 0), (1, 0.125), (200, 25), (-1, -0.125)],
        "default/nonfinite": [(4, 1)],
    }
    assert {tag: h.num for tag, [(_, h)] in readers.histograms(GOLDEN).items()} == {
        "default": 18,
        "even": 18,
        "raw": 3,
    }
    assert len(readers.values(GOLDEN)) == 9


def test_the_findings_of_format_2_open_whole():
    run = fastev.read(GOLDEN / "format2")["."]
    first, second = run.findings
    assert (first.kind, first.step, first.where) == ("nonfinite", 1, ("weight",))
    assert (first.prefix, first.rank, first.numbers) == ("critic", None, {})
    assert first.message.startswith("NaN was in weight when this step began")
    assert second == fastev.Finding("spike", 7, ("fc",), "it leapt", rank=1, prefix="a/b")
    assert "NaN or infinite values at step 1" in run.text["critic/health/nonfinite"].values[0]
    assert run.coverage == []
