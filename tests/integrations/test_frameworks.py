"""Hugging Face's Trainer, accelerate and stable-baselines3, with torch's writer and with ours."""

import pytest
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

from tests.integrations.programs import launch, launch_without_tensorboard, written_by
from tests.readers import ROOT, histograms, occupied, scalars, values

SCRIPT = ROOT / "tests/integrations/scripts/frameworks.py"
CLOCKS = ("runtime", "per_second", "time/fps")
HPARAMS = "_hparams_/session_start_info"


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    stock, ours = tmp_path_factory.mktemp("stock"), tmp_path_factory.mktemp("ours")
    launch(SCRIPT, "trainer", "accelerate", "sb3", cwd=stock, warm=True)
    done = launch(
        "-m", "fastev", "run", SCRIPT, "trainer", "accelerate", "sb3", cwd=ours, warm=True
    )
    assert "fastev:" not in done.stderr
    return stock, ours


def content(run):
    """All that a run shows, but for the values of timings."""
    found = {
        tag: [(step, None if tag.endswith(CLOCKS) else number) for step, number in points]
        for tag, points in scalars(run).items()
    }
    for tag, points in histograms(run).items():
        found[tag] = [(step, h.min, h.max, h.num, occupied(h)) for step, h in points]
    for tag, points in values(run).items():
        if tag.endswith("text_summary"):
            found[tag] = [(step, list(value.tensor.string_val)) for step, value in points]
    return found


def hparams(root):
    (summary,) = (
        value
        for run in {file.parent for file in root.rglob("*tfevents*")}
        for _, value in values(run).get(HPARAMS, [])
    )
    info = parse_session_start_info_plugin_data(summary.metadata.plugin_data.content)
    return {name: getattr(v, v.WhichOneof("kind")) for name, v in info.hparams.items()}


@pytest.mark.parametrize(
    ("run", "some_tags"),
    [
        ("trainer", {"train/loss", "eval/loss", "model_config/text_summary"}),
        ("accelerate", {"loss", "note/text_summary"}),
        ("accelerate/parts_norm", {"parts"}),
        ("sb3/PPO_1", {"train/loss", "rollout/ep_rew_mean", "policy"}),
    ],
)
def test_the_same_tags_and_values_as_before(roots, run, some_tags):
    stock, ours = (root / run for root in roots)
    assert written_by(ours) == {"fastev"} != written_by(stock)
    assert content(ours) == content(stock)
    assert some_tags <= set(content(ours))


@pytest.mark.parametrize(
    ("folder", "expected"),
    [("accelerate", {"lr": 0.1, "optimizer": "sgd"}), ("sb3", {"gamma": 0.99})],
)
def test_the_same_hyperparameters_as_before(roots, folder, expected):
    assert [hparams(root / folder) for root in roots] == [expected, expected]


def test_the_trainer_logs_where_tensorboard_is_not_installed(roots, tmp_path):
    launch_without_tensorboard("-m", "fastev", "run", SCRIPT, "trainer", cwd=tmp_path, warm=True)
    assert content(tmp_path / "trainer") == content(roots[0] / "trainer")
