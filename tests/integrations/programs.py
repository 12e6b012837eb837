"""Running whole programs."""

import os
import site
import subprocess
import sys
from pathlib import Path

from tests.readers import ROOT, events

OFFLINE = {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def launch(*arguments, cwd, env=None, check=True):
    """Run `python ARGUMENTS`."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **OFFLINE, **(env or {})},
        capture_output=True,
        text=True,
        timeout=500,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def launch_without_tensorboard(*arguments, cwd, env=None):
    """As `launch`, with every package installed but tensorboard, tensorboardX and TensorFlow."""
    packages = Path(cwd, "packages")
    packages.mkdir()
    for folder in {Path(folder).resolve() for folder in site.getsitepackages()}:
        for entry in folder.glob("*"):
            if not entry.name.startswith(("tensorboard", "tensorflow")):
                (packages / entry.name).symlink_to(entry)
    path = os.pathsep.join([str(ROOT), str(packages)])
    return launch("-S", *arguments, cwd=cwd, env={"PYTHONPATH": path, **(env or {})})


def written_by(run):
    """The libraries that the event files of a run name as their writers."""
    return {event.source_metadata.writer for event in events(run) if event.file_version}


def torchrun(*arguments, cwd):
    """Two ranks, which meet on the loopback interface."""
    ranks = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    loopback = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return launch(*ranks, *loopback, *arguments, cwd=cwd)


def runs_under(root):
    return sorted({file.parent for file in Path(root).rglob("*tfevents*")})
