import gzip
import html
import json
import re
import time

import fsspec
import pytest
import torch
from tensorboard.plugin_util import markdown_to_safe_html
from torch.profiler import profile, record_function, schedule, tensorboard_trace_handler

import fastev
from tests.readers import scalars, values

LABEL = "a|b <i>c</i> *d* __e__ `f` [g](h) \\ &amp;"


def train(handler, steps=8, label=LABEL, **options):
    """Steps 2, 3, 6 and 7 are recorded."""
    options = {"schedule": schedule(wait=1, warmup=1, active=2), **options}
    x = torch.ones(32, 32)
    with profile(on_trace_ready=handler, **options) as profiler:
        for _ in range(steps):
            with record_function(label):
                time.sleep(0.002)
                x @ x
            profiler.step()
    return profiler


def traces(run):
    return sorted(run.glob("*.pt.trace.json*"))


def marked_steps(file):
    events = json.loads(file.read_bytes())["traceEvents"]
    marks = [event for event in events if event["name"].startswith("ProfilerStep#")]
    return {int(event["name"].split("#")[1]): event["dur"] / 1000 for event in marks}


def tables(run):
    """{step: rows of cells} as TensorBoard renders them."""
    found = {}
    for step, value in values(run)["profile/operators/text_summary"]:
        rows = re.findall(
            r"<tr>(.*?)</tr>", markdown_to_safe_html(value.tensor.string_val[0]), re.S
        )
        cells = [re.findall(r"<t[dh][^>]*>([^<]*)</t[dh]>", row) for row in rows]
        found[step] = [[html.unescape(cell) for cell in row] for row in cells]
    return found


@pytest.mark.parametrize("options", [{}, {"worker_name": "rank 0", "use_gzip": True}])
def test_traces_are_named_as_by_torchs_handler_which_works_beside_ours(tmp_path, options):
    with fastev.SummaryWriter(tmp_path) as writer:
        train(fastev.trace_handler(writer, **options), steps=4, label="ours")
        train(tensorboard_trace_handler(writer.log_dir, **options), steps=4, label="torch's")
    files = traces(tmp_path)
    assert len({re.sub(r"\.\d{19}\.", ".", file.name) for file in files}) == 1
    for file, label in zip(files, ["ours", "torch's"], strict=True):
        trace = json.loads(gzip.decompress(file.read_bytes()) if options else file.read_bytes())
        assert {label, "aten::mm"} <= {event["name"] for event in trace["traceEvents"]}


@pytest.mark.parametrize("accumulate", [False, True])
def test_each_step_has_the_time_that_its_trace_shows(tmp_path, accumulate):
    with fastev.SummaryWriter(tmp_path) as writer:
        train(fastev.trace_handler(writer), acc_events=accumulate)
    first, second = map(marked_steps, traces(tmp_path))
    logged = scalars(tmp_path)["profile/step_time_ms"]
    assert [step for step, _ in logged] == [2, 3, 6, 7]
    assert dict(logged) == pytest.approx(first | second, rel=1e-3)


def test_what_follows_the_last_step_is_not_taken_for_a_step(tmp_path):
    with fastev.SummaryWriter(tmp_path) as writer:
        train(fastev.trace_handler(writer), steps=3)
    assert list(marked_steps(*traces(tmp_path))) == [2, 3]
    assert [step for step, _ in scalars(tmp_path)["profile/step_time_ms"]] == [2]


def test_without_a_schedule_the_mean_step_time_is_logged(tmp_path):
    with fastev.SummaryWriter(tmp_path) as writer:
        train(fastev.trace_handler(writer), steps=4, label="step", schedule=None)
    events = json.loads(traces(tmp_path)[0].read_bytes())["traceEvents"]
    first, *_, last = sorted((e["ts"], e["dur"]) for e in events if e["name"] == "step")
    mean = (sum(last) - first[0]) / 4000
    assert scalars(tmp_path)["profile/step_time_ms"] == [(4, pytest.approx(mean, rel=1e-3))]


def test_the_table_lists_the_costliest_operators_by_their_own_names(tmp_path):
    with fastev.SummaryWriter(tmp_path) as writer:
        profiler = train(fastev.trace_handler(writer))
    assert list(tables(tmp_path)) == [4, 8]
    header, *rows = tables(tmp_path)[8]
    assert header == ["Operator", "Calls", "Self CPU ms", "Total CPU ms"]
    expected = sorted(profiler.key_averages(), key=lambda row: -row.self_cpu_time_total)
    expected = [row for row in expected if row.key != "ProfilerStep*"]
    assert [(name, int(calls)) for name, calls, *_ in rows] == [(r.key, r.count) for r in expected]
    assert {LABEL, "aten::mm"} <= {row[0] for row in rows}
    own_times = [row.self_cpu_time_total / 1000 for row in expected]
    assert [float(row[2]) for row in rows] == pytest.approx(own_times, abs=1e-3)


def test_a_trace_goes_to_a_url(tmp_path):
    with fastev.SummaryWriter(f"memory://{tmp_path.name}") as writer:
        train(fastev.trace_handler(writer), steps=4)
    (file,) = fsspec.open_files(f"memory://{tmp_path.name}/*.pt.trace.json")
    with file as stream:
        assert "aten::mm" in {event["name"] for event in json.load(stream)["traceEvents"]}


def test_a_trace_that_cannot_be_saved_costs_a_warning(tmp_path, monkeypatch):
    with fastev.SummaryWriter(tmp_path) as writer:
        monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
        with pytest.warns(UserWarning, match="could not save the profiler's trace"):
            train(fastev.trace_handler(writer), steps=4)
    assert list(tables(tmp_path)) == [4]


def test_bad_arguments_raise_before_training(tmp_path):
    with pytest.raises(TypeError, match=r"needs a fastev\.SummaryWriter, got str"):
        fastev.trace_handler(str(tmp_path))
    with pytest.raises(ValueError, match="worker_name"):
        fastev.trace_handler(fastev.SummaryWriter(tmp_path), "../up")
