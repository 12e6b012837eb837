"""The GPU's figures, and then its tests, in under eight minutes: `python -m benchmarks.gpu`.

Run it in a clone, with any Python that has torch for CUDA, Triton, tensorboard, rich, pillow,
pytest, pytest-timeout, pytest-xdist and hypothesis. It downloads nothing, and brings a crc32c if
none is installed. Each part runs in a process of its own, for a bounded time, and each figure is
saved as it arrives. So a part that hangs or ends its CUDA context loses only the rest of itself.
"""

import argparse
import contextlib
import functools
import importlib.util
import json
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
SECONDS = 450  # For all parts together.


def bring_crc32c():
    """Also to the programs that the tests start. Say which it is."""
    if importlib.util.find_spec("crc32c"):
        return "installed"
    paths = [str(ROOT / "benchmarks" / "bare"), os.environ.get("PYTHONPATH")]
    sys.path.append(paths[0])
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return f"a stand-in in {importlib.import_module('crc32c').language}"


def tests(shrunk):
    import pytest

    os.chdir(ROOT)
    chosen = ["-n", str(min(os.cpu_count(), 8)), "-m", "gpu", "tests/test_gpu.py", "tests/kernels"]
    if shrunk:
        chosen = ["--disable-plugin-autoload", "tests/test_gpu.py::test_deterministic_algorithms"]
        chosen += ["-k", "torch and default"]
    status = int(pytest.main(["-q", "-p", "no:cacheprovider", *chosen]))
    yield "exit status", status
    if status:
        raise RuntimeError("tests failed")


def run_part(part, seconds, note):
    """Give `note` each name and figures that `part` yields. Say how it ended."""

    def work():
        os.setsid()  # So that whatever it starts ends with it.
        for figures in part():
            sender.send(figures)

    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=work)
    deadline = time.monotonic() + seconds
    process.start()
    try:
        while (running := process.is_alive()) or receiver.poll():
            if receiver.poll(0.05 * running):
                note(*receiver.recv())
            elif running and time.monotonic() > deadline:
                return f"stopped after {seconds:.0f} s"
        return f"failed with status {process.exitcode}" if process.exitcode else "finished"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.join(5)


def run_parts(parts, report, path, deadline):
    """`parts` has the most seconds for each, and its generator. Say whether all finished."""

    def note(part, name, figures):
        report.setdefault(part, {})[name] = figures
        print(f"{part}: {name}: {json.dumps(figures)}", flush=True)
        draft = path.with_name(path.name + ".part")
        draft.write_text(json.dumps(report, indent=2))
        draft.replace(path)

    for name, (seconds, part) in parts.items():
        left = max(min(seconds, deadline - time.monotonic()), 0)
        note(name, "outcome", run_part(part, left, functools.partial(note, name)))
    return all(report[name]["outcome"] == "finished" for name in parts)


def main():
    deadline = time.monotonic() + SECONDS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", metavar="FILE", default="gpu.json", type=Path)
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("--shrunk", action="store_true", help="tiny work on the CPU, as a test")
    options = parser.parse_args()
    os.environ.update(FASTEV_KERNEL="", TRITON_INTERPRET=str(int(options.shrunk)))
    report = {"crc32c": bring_crc32c()}
    from benchmarks import gpu_figures  # It imports torch, and leaves CUDA to the parts.

    figures = gpu_figures.Figures(gpu_figures.SHRUNK if options.shrunk else gpu_figures.FULL)
    if not run_parts({"hardware": (30, figures.hardware)}, report, options.json, deadline):
        parser.error("torch finds no CUDA device that works")
    parts = {
        "default watch, eager": (60, functools.partial(figures.watching, compiled=False)),
        "torch's operations": (60, functools.partial(figures.kernel, "torch")),
        "fused kernel": (70, functools.partial(figures.kernel, "triton")),
        "default watch, compiled": (140, functools.partial(figures.watching, compiled=True)),
    }
    if not options.no_tests:
        parts["tests"] = SECONDS, functools.partial(tests, options.shrunk)
    sys.exit(0 if run_parts(parts, report, options.json, deadline) else 1)


if __name__ == "__main__":
    main()
