"""The page in Chromium."""

import io

import numpy as np
import pytest
from PIL import Image
from torch.utils import tensorboard

import fastev
from tests import readers
from tests.chromium import wait_until_drawn
from tests.report.conftest import report
from tests.report.runs import train

ALARM, DARKEST = (208, 17, 43), (8, 29, 88)
PIXEL = """(plot, [x, y]) => {
    const { xaxis, yaxis } = plot._fullLayout;
    return { x: xaxis._offset + xaxis.d2p(x), y: yaxis._offset + yaxis.d2p(y) };
}"""


@pytest.fixture
def show(window, tmp_path):
    """Opens the page of a directory. It may ask for nothing else, and have nothing refused."""
    path, troubles = tmp_path / "page.html", []
    window.context.set_offline(True)
    window.on("request", lambda one: one.url.startswith(("data:", "file:")) or troubles.append(one))
    window.on("console", lambda line: line.type == "error" and troubles.append(line.text))

    def opened(logdir):
        assert report(logdir, "--html", path)[0] == 0
        window.goto(path.as_uri())
        wait_until_drawn(window)
        return path

    yield opened
    assert troubles == []


def plot(window, section, title=""):
    heading = window.locator("h3", has_text=title)
    return window.locator(f"#{section} .chart", has=heading).locator(".plot")


def point_at(window, chart, x, y):
    """Returns what the page then says."""
    box, at = chart.bounding_box(), chart.evaluate(PIXEL, [float(x), float(y)])
    window.mouse.move(0, 0)
    window.locator("#tip").wait_for(state="hidden")
    window.mouse.move(box["x"] + at["x"], box["y"] + at["y"])
    window.locator("#tip").wait_for()
    return window.locator("#tip").inner_text()


def pixels(part, colour):
    picture = np.asarray(Image.open(io.BytesIO(part.screenshot())).convert("RGB"))
    return int((picture == colour).all(axis=2).sum())


def test_a_healthy_run(window, show, tmp_path):
    _, start = train(tmp_path, updates=True)
    show(tmp_path)
    assert window.locator("#findings").inner_text().startswith("No findings")
    assert pixels(window, ALARM) == 0
    titles = [text.split()[0] for text in window.locator("#layers h3").all_inner_texts()]
    assert titles == ["Weights", "Gradients", "Activations", "Updates"]
    losses = [value for _, value in readers.scalars(tmp_path)["train/loss"]]
    assert plot(window, "curves", "Loss").evaluate("plot => plot.data[0].y") == losses

    weights, name = plot(window, "layers", "Weights"), "body.10.0.weight"
    assert "10.0.weight" in weights.locator(".ytick text").all_text_contents()
    rms = np.sqrt(np.square(start[name]).mean())
    said = point_at(window, weights, 0, list(start).index(name))
    assert said == f"weights/{name}\nstep 0: RMS {rms:.3g}"
    scales = window.locator("#layers .plot").evaluate_all(
        "plots => plots.map(({ data }) => `${data[0].zmin} ${data[0].zmax}`)"
    )
    assert len(set(scales)) == 1

    window.mouse.down()
    window.mouse.up()
    chosen = plot(window, "distribution", f"weights/{name}")
    chosen.get_by_text("smallest normal").wait_for()
    assert {"-0.01", "0", "0.01"} <= set(chosen.locator(".ytick text").all_text_contents())
    height = -(np.log10(-start[name].min()) + 12.6)
    *_, low, _, high = point_at(window, chosen, 0, height).split()
    assert float(low) <= start[name].min() < float(high)

    window.get_by_label("Colour").select_option("change")
    wait_until_drawn(window)
    assert point_at(window, weights, 0, 3).endswith(", 1 times its first value")


def test_an_incident_of_a_watcher_with_a_prefix(window, show, tmp_path):
    [finding], _ = train(tmp_path, breaks_at=43, prefix="critic")
    train(tmp_path, prefix="actor")
    show(tmp_path)
    assert finding.message in window.locator("section").first.text_content()
    for title in ("Loss", "Gradient norm"):
        assert plot(window, "curves", title).evaluate("plot => plot.layout.shapes[0].x0") == 43
    outputs = plot(window, "incidents", "critic/Activations")
    at = outputs.evaluate("plot => plot.layout.shapes[0].x0")
    assert point_at(window, outputs, at, 4) == "critic/body.4\nstep 43: norm NaN"
    assert "NaN" not in point_at(window, outputs, at, 3) + point_at(window, outputs, at - 1, 4)
    assert pixels(plot(window, "layers", "critic/Gradients"), ALARM) > 10_000
    assert window.locator("#distribution h3").inner_text() == f"critic/weights/{finding.where[0]}"
    blamed = ".ytick tspan[style*=bold]"
    assert plot(window, "layers", "critic/Weights").locator(blamed).text_content() == "4.0.weight"
    assert plot(window, "layers", "actor/Weights").locator(blamed).count() == 0


@pytest.mark.parametrize(
    ("rates", "axis"),
    [(np.maximum(1, 1.2 ** np.arange(-50, 50)), "log"), (np.linspace(1, 1e-6, 100), "linear")],
)
def test_a_rate_that_runs_away_gets_a_log_axis(window, show, tmp_path, rates, axis):
    with fastev.SummaryWriter(tmp_path) as writer:
        for step, rate in enumerate(rates):
            writer.add_scalar("train/learning_rate", rate, step)
    show(tmp_path)
    assert plot(window, "curves").evaluate("plot => plot.layout.yaxis.type") == axis


def test_runs_side_by_side(window, show, tmp_path):
    for number in range(4):
        with tensorboard.SummaryWriter(tmp_path / f"run{number}") as writer:
            for step in range(3):
                writer.add_scalar("loss", np.nan if number == 3 else 1 / (step + 1), step)
                writer.add_histogram("fc", np.full(5, 10.0**number), step, bins=10)
    show(tmp_path)
    assert window.locator("#layers .run").all_inner_texts() == ["run0", "run1", "run3"]
    window.get_by_label("run0").uncheck()
    window.get_by_label("run2").check()
    wait_until_drawn(window)
    maps = plot(window, "layers").all()
    assert len({one.bounding_box()["y"] for one in maps}) == 1
    assert [point_at(window, one, 1, 0).split()[-1] for one in maps] == ["10", "100", "1000"]


def test_one_runs_findings_do_not_crowd_out_anothers(window, show, tmp_path):
    for run in "abc":
        with fastev.SummaryWriter(tmp_path / run) as writer:
            for step, loss in enumerate([1] * 50 + [99, np.nan]):
                writer.add_scalar("loss", loss, step)
    show(tmp_path)
    heads = window.locator(".finding:visible b")
    assert heads.all_inner_texts() == [f"{run} #1 spike, step 50" for run in "abc"]
    window.get_by_text("More findings (3)").click()
    assert heads.count() == 6


def test_tags_stay_text(window, show, tmp_path):
    odd = ["<b>a</b> &amp; %{y} $x$", "</script><!--", '<a href="x">损</a>']
    with fastev.SummaryWriter(tmp_path / "<i>run") as writer:
        for tag in odd:
            writer.add_scalar(f"loss {tag}", np.nan, 0)
            writer.add_histogram(tag, [1.0], 0)
    show(tmp_path)
    assert window.locator("h1").inner_text() == "<i>run"
    assert f"loss {odd[0]} was NaN" in window.locator(".finding").inner_text()
    assert set(plot(window, "layers").locator(".ytick text").all_text_contents()) == set(odd)
    assert window.locator(".legendtext").all_text_contents() == [f"loss {tag}" for tag in odd]
    assert point_at(window, plot(window, "layers"), 0, 0).startswith(odd[0])
    assert window.locator("a").count() == 0


def test_a_run_with_nothing_to_draw(window, show, tmp_path):
    with fastev.SummaryWriter(tmp_path) as writer:
        writer.add_text("note", "hello")
    show(tmp_path)
    assert window.locator("section:visible").all_inner_texts()[0].startswith("Nothing to check")
    assert window.locator("section:visible").count() == 1


def test_one_spike_and_one_nan_in_a_million_reach_the_screen(window, show, tmp_path):
    sizes = np.random.default_rng(0).lognormal(-7, 0.2, (1000, 1000))
    sizes[333, 501], sizes[777, 123] = 1e6, np.nan
    tags = [f"health/rms/grads/layers.{row}.weight" for row in range(1000)]
    with fastev.SummaryWriter(tmp_path) as writer:
        for step, column in enumerate(sizes.T.tolist()):
            for tag, size in zip(tags, column, strict=True):
                writer.add_scalar(tag, size, step)
    assert show(tmp_path).stat().st_size < 20e6
    gradients = plot(window, "layers")
    assert 6 <= pixels(gradients, ALARM) < 60 and 6 <= pixels(gradients, DARKEST) < 60
    said = point_at(window, gradients, 501 // 8, 333)
    assert said == "grads/layers.333.weight\nsteps 496 to 503: largest RMS 1e6"
