"""The real trackers, offline, get from our writer what they get from torch's."""

import collections
import json
from pathlib import Path

import pytest

from tests.integrations.programs import launch, written_by
from tests.readers import python, scalars

SCRIPTS = Path(__file__).parent / "scripts"


@pytest.mark.parametrize("tracker", ["wandb", "clearml", "mlflow"])
def test_a_tracker_gets_the_same(tmp_path, tracker):
    done = launch(SCRIPTS / "tracked.py", tracker, cwd=tmp_path, warm=True)
    got = json.loads((tmp_path / "got.json").read_text())
    rows = {way: sorted(map(str, found)) for way, found in got.items()}
    assert rows["import"] == rows["torch"] == rows["install"]
    assert sum("loss" in row for row in rows["torch"]) == 5
    assert sum("pair" in row for row in rows["torch"]) >= 10
    assert sum("grad_norm'" in row for row in rows["watched"]) == 3
    for way in ("import", "install"):
        for run in ("run", "run/pair_a"):
            assert written_by(tmp_path / way / run) == {"fastev"}
    if tracker == "mlflow":
        assert got["late"] == [["old", 1, 1], ["old", 2, 2], ["old", 3, 3], ["runs", 1]]
        assert ["runs", 1] in got["watched"]
        for run in ("odd", "stuck"):
            keys = collections.Counter(key for key, *_ in got[run] if key != "runs")
            stored = scalars(tmp_path / run)
            assert sorted(keys.values()) == sorted(map(len, stored.values()))
            assert any("relu()" in tag for tag in stored)
        assert sorted(row[2] for row in got["odd"][:-1]) == list(range(13))
        assert ["relu__", 0, 2] in got["odd"]
    if tracker == "clearml":
        numbers = [row for row in got["stuck"] if row[2] == "training_stats_scalar"]
        assert len(numbers) >= sum(map(len, scalars(tmp_path / "stuck").values())) > 0
        assert "['TB_hparams/lr', '0.5']" in rows["import"]
        assert scalars(tmp_path / "failing") == {"loss": [(0, 0), (1, 1), (2, 2)]}
        assert "a tracker may miss what is logged (ZeroDivisionError" in done.stderr
    assert done.stderr.count("fastev: ") == (tracker == "clearml")


def test_with_no_tracker_nothing_is_imported(tmp_path):
    code = """
        import sys, fastev
        with fastev.SummaryWriter(sys.argv[1]) as writer:
            writer.add_hparams({"lr": 1}, {"loss": 2})
        print(*{name.partition(".")[0] for name in sys.modules})
    """
    loaded = set(python(code, tmp_path).stdout.split())
    assert "fastev" in loaded
    assert not loaded & {"wandb", "clearml", "mlflow", "torch", "tensorboard", "tensorboardX"}
