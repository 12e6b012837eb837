"""Running whole programs.

With `warm=True`, a program is forked from a process that has imported torch and transformers, which
saves up to 15 seconds. That is for programs whose point is not what they import. A full sweep
starts each of them afresh.
"""

import atexit
import concurrent.futures
import functools
import json
import os
import site
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.readers import ROOT, events
from tests.sweeps import FULL_SWEEP

TIMEOUT = 500
OFFLINE = {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def launch(*arguments, cwd, env=None, check=True, warm=False):
    """Run `python ARGUMENTS`."""
    [done] = _run(arguments, cwd, [env or {}], check, warm)
    return done


def launch_without_tensorboard(*arguments, cwd, env=None, warm=False):
    """As `launch`, with every package installed but tensorboard, tensorboardX and TensorFlow."""
    [done] = _run(arguments, cwd, [env or {}], True, warm, tensorboard=False)
    return done


def launch_ranks(*arguments, cwd):
    """Two warm ranks, with the variables that torchrun would give them."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    group |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    ranks = [{**group, "RANK": rank, "LOCAL_RANK": rank} for rank in "01"]
    return _run(arguments, cwd, ranks, check=True, warm=True)


def _run(arguments, cwd, envs, check, warm, tensorboard=True):
    """One process for each of `envs`, side by side."""
    arguments = list(map(str, arguments))
    if warm and not FULL_SWEEP:
        results = _forked(arguments, cwd, envs, tensorboard)
    else:
        python, common = _interpreter(tensorboard)
        options = {"cwd": cwd, "capture_output": True, "text": True, "timeout": TIMEOUT}

        def start(env):
            return subprocess.run([*python, *arguments], env={**common, **env}, **options)

        with concurrent.futures.ThreadPoolExecutor() as pool:
            results = list(pool.map(start, envs))
    for done in results:
        assert not check or done.returncode == 0, done.stdout + done.stderr
    return results


def _interpreter(tensorboard):
    """Its command and its environment."""
    # torch's threads spin while they wait for each other, so on a busy machine one is faster.
    env = {**os.environ, **OFFLINE, "OMP_NUM_THREADS": "1"}
    if tensorboard:
        return [sys.executable], env
    path = os.pathsep.join([str(ROOT), _packages_without_tensorboard().name])
    return [sys.executable, "-S"], {**env, "PYTHONPATH": path}


@functools.cache
def _packages_without_tensorboard():
    packages = tempfile.TemporaryDirectory()
    atexit.register(packages.cleanup)
    for folder in {Path(folder).resolve() for folder in site.getsitepackages()}:
        for entry in folder.glob("*"):
            if not entry.name.startswith(("tensorboard", "tensorflow")):
                Path(packages.name, entry.name).symlink_to(entry)
    return packages


_servers = {}


def _forked(arguments, cwd, envs, tensorboard):
    server = _servers.pop(tensorboard, None) or _start_server(tensorboard)
    with tempfile.TemporaryDirectory() as scratch:
        outputs = [[Path(scratch, f"{n}.{fd}") for fd in (1, 2)] for n in range(len(envs))]
        common = {"arguments": arguments, "cwd": cwd, "timeout": TIMEOUT}
        programs = [{**common, "env": e, "outputs": o} for e, o in zip(envs, outputs, strict=True)]
        print(json.dumps(programs, default=str), file=server.stdin, flush=True)
        statuses = json.loads(server.stdout.readline())
        _servers[tensorboard] = server  # One that a test has left in mid-answer is not used again.
        return [
            subprocess.CompletedProcess(arguments, status, out.read_text(), err.read_text())
            for status, (out, err) in zip(statuses, outputs, strict=True)
        ]


def _start_server(tensorboard):
    python, env = _interpreter(tensorboard)
    code = "from tests import fork_server; fork_server.run(**fork_server.serve())"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    server = subprocess.Popen([*python, "-c", code], cwd=ROOT, env=env, **pipes)
    atexit.register(server.communicate)
    return server


def written_by(run):
    """The libraries that the event files of a run name as their writers."""
    return {event.source_metadata.writer for event in events(run) if event.file_version}


def torchrun(*arguments, cwd):
    """Two ranks, which start afresh and meet on the loopback interface."""
    ranks = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    loopback = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return launch(*ranks, *loopback, *arguments, cwd=cwd, warm=True)


def runs_under(root):
    return sorted({file.parent for file in Path(root).rglob("*tfevents*")})
