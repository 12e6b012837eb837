"""Trackers that patch `SummaryWriter` itself. `make test-trackers` installs them and runs this.

None starts an experiment. They only apply their patches.
"""

from pathlib import Path

import pytest

from tests.readers import python, scalars

PATCH = {
    "Comet": "import comet_ml, torch.utils.tensorboard",
    "SwanLab": "import swanlab; swanlab.sync_tensorboard_torch(); swanlab.init(mode='disabled')",
}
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
    scripts = str(Path(__file__).parent / "scripts")
    start = f"import sys; sys.path.append({scripts!r}); import offline, fastev\n"
    patched = "print(hasattr(fastev.SummaryWriter.add_scalar, '__wrapped__'))"
    done = python(start + order.format(PATCH[tracker]) + LOG + patched, cwd=tmp_path)
    assert done.stderr.count("fastev: ") == done.stderr.count(f"{tracker} has patched") == warnings
    assert str(not warnings) in done.stdout.split()
    assert scalars(tmp_path / "b") == {"loss": [(2, 1)]}
