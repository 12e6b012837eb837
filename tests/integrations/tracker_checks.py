"""Trackers that patch `SummaryWriter` itself. `make test-trackers` installs them and runs this.

None starts an experiment that reports anywhere.
"""

from pathlib import Path

import pytest

from tests.readers import python, scalars

SCRIPTS = str(Path(__file__).parent / "scripts")
START = f"import sys; sys.path.append({SCRIPTS!r}); import offline, fastev\n"
PATCH = {
    "Comet": "import comet_ml, torch.utils.tensorboard",
    "SwanLab": "import swanlab; swanlab.sync_tensorboard_torch(); swanlab.init(mode='disabled')",
}
EXPERIMENT = "comet_ml.OfflineExperiment(offline_directory='comet', log_env_details=False)"
LOG = """
for name in "ab":
    writer = fastev.SummaryWriter(name)
    writer.add_scalar("loss", 1, 2)
    writer.flush()
"""


@pytest.mark.parametrize("tracker", PATCH)
@pytest.mark.parametrize(
    ("order", "warnings"),
    [("{}", 1), ("{}; fastev.install()", 1), ("fastev.install(); {}", 0)],
)
def test_one_warning_unless_it_has_patched_ours(tmp_path, tracker, order, warnings):
    patched = "print(hasattr(fastev.SummaryWriter.add_scalar, '__wrapped__'))"
    done = python(START + order.format(PATCH[tracker]) + LOG + patched, cwd=tmp_path)
    assert done.stderr.count("fastev: ") == done.stderr.count(f"{tracker} has not") == warnings
    assert str(not warnings) in done.stdout.split()
    assert scalars(tmp_path / "b") == {"loss": [(2, 1)]}


@pytest.mark.parametrize(("then", "warnings"), [("pass", 0), (EXPERIMENT, 1)])
def test_comet_is_warned_of_where_torchs_writer_is_never_imported(tmp_path, then, warnings):
    unloaded = "assert 'torch.utils.tensorboard' not in sys.modules"
    done = python(f"{START}import comet_ml; {then}{LOG}{unloaded}", cwd=tmp_path)
    assert done.stderr.count("fastev: ") == done.stderr.count("Comet has not") == warnings
