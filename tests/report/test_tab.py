"""The Health tab in a real TensorBoard, which finds it in an installed copy of the checkout."""

import subprocess
import sys

import pytest

import fastev
from tests import readers
from tests.report.runs import train
from tests.tensorboard_server import serve

LISTING = "/data/plugins_listing"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    target = tmp_path_factory.mktemp("installed")
    install = ["pip", "install", "--no-deps", "--no-cache", "--python", sys.executable]
    command = [sys.executable, "-m", "uv", "--quiet", *install, "--target", target, readers.ROOT]
    subprocess.run(command, check=True)
    return target


@pytest.fixture(scope="module")
def logdir(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    train(root / "broken", breaks_at=43)
    train(root / "healthy [1]", prefix="critic")
    with fastev.SummaryWriter(root / "plain") as writer:
        writer.add_scalar("loss", 1, 0)
    return root


@pytest.fixture(autouse=True)
def only_the_installed_copy(installed, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(installed))
    monkeypatch.chdir(installed)


def test_the_tab_shows_the_watched_runs(logdir, window):
    with serve(logdir, True) as server:
        server.wait("/data/plugin/scalars/tags", lambda got: sum(map(bool, got.values())) == 3)
        window.goto(server.url)
        window.get_by_role("tab", name="Health").click()
        tab = window.frame_locator("iframe")
        page = tab.frame_locator("iframe")
        page.locator("#layers .plot.drawn").first.wait_for()
        assert page.locator("#runs label").all_inner_texts() == ["broken", "healthy [1]"]
        assert "step 43" in page.locator(".finding").inner_text()
        train(logdir / "healthy [1]", breaks_at=21, prefix="critic")
        tab.get_by_role("button", name="Read the runs again").click()
        page.locator(".finding", has_text="step 21").wait_for()


def test_it_is_inactive_for_other_runs(logdir):
    with serve(logdir / "plain", True) as server:
        server.wait(LISTING, lambda got: got["scalars"]["enabled"])
        assert server.get(LISTING)["fastev"]["enabled"] is False


def test_the_python_loader_and_named_directories(logdir):
    spec = f"--logdir_spec=one:{logdir / 'broken'},two:{logdir / 'plain'}"
    with serve("", False, spec) as server:
        server.wait(LISTING, lambda got: got["fastev"]["enabled"])
        page = server.get("/data/plugin/fastev/page")
    assert b'"runs":[{"name":"one"' in page and b'"name":"two"' not in page


def test_without_the_extra_it_says_what_to_install(logdir, installed, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['plotly'] = None")
    with serve(logdir, True, env={"PYTHONPATH": f"{tmp_path}:{installed}"}) as server:
        server.wait(LISTING, lambda got: got["fastev"]["enabled"] and got["scalars"]["enabled"])
        assert b".[report]" in server.get("/data/plugin/fastev/page")


def test_it_adds_one_module_to_the_start_and_leaves_the_fast_loader(logdir):
    code = """
        import sys
        from tensorboard import default, program
        board = program.TensorBoard(default.get_plugins())
        board.configure(logdir=sys.argv[1], host="127.0.0.1", port=0)
        board.launch()
        print(*(name for name in sys.modules if "fastev" in name or "plotly" in name))
        print(type(board._ingester).__name__)
    """
    said = readers.python(code, logdir).stdout.split()
    assert said == ["_fastev_plugin", "SubprocessServerDataIngester"]
