"""A device that is slow, hangs or fails. Only the calls into CUDA are replaced."""

import signal
import subprocess
import sys
import textwrap
import threading

import numpy as np
import pytest
import torch

from fastev import Histogram, SummaryWriter, watch
from fastev.kernels import checks, cuda, downloads
from tests.readers import ROOT, eventually, histograms, python, scalars
from tests.watching.models import batch, mlp, said, sgd

SKIPPED = "values on {} are skipped until that device works again"


class Device:
    """Stands for the stream and its events. Copies land when `run` is called."""

    def __init__(self, patch):
        self.queued, self.error = [], None
        patch.setenv("FASTEV_KERNEL", "torch")
        assert checks.usable(torch.device("cpu"))
        patch.setattr(downloads, "_start", cuda.PinnedCopy)
        patch.setattr(downloads, "_stuck", {})
        patch.setattr(cuda, "_send", self.send)

    def send(self, tensor):
        landing = np.zeros(tensor.numel() + 1)
        self.queued.append((landing, [*tensor.flatten().tolist(), 1]))
        return landing, self

    def run(self):
        while self.queued:
            np.copyto(*self.queued.pop(0))

    def query(self):
        if self.error:
            raise self.error


@pytest.fixture
def device(monkeypatch):
    return Device(monkeypatch)


def test_earlier_events_are_stored_during_a_wait_that_makes_no_cuda_call(tmp_path, device):
    device.error = RuntimeError("a capture is spoilt")
    with pytest.MonkeyPatch.context() as patch, SummaryWriter(tmp_path) as writer:
        patch.setattr(downloads, "_ASK_AFTER_SECONDS", 600)
        writer.add_scalar("host", 1.0, 0)
        writer.add_scalar("device", torch.tensor(2.0), 0)
        writer.add_scalar("host", 3.0, 1)
        eventually(lambda: scalars(tmp_path) == {"host": [(0, 1)]})
        device.run()
    assert scalars(tmp_path) == {"host": [(0, 1), (1, 3)], "device": [(0, 2)]}


@pytest.mark.parametrize("fails", [False, True])
def test_one_wait_and_one_warning_and_the_rest_goes_on(
    tmp_path, device, monkeypatch, recwarn, fails
):
    waits, wait = [], downloads.Download._await
    monkeypatch.setattr(downloads.Download, "_await", lambda *a: waits.append(1) or wait(*a))
    monkeypatch.setattr(downloads, "_ASK_AFTER_SECONDS" if fails else "_PATIENCE_SECONDS", 0.05)
    device.error = (
        RuntimeError("CUDA error: an illegal memory access\nand advice") if fails else None
    )
    with SummaryWriter(tmp_path) as writer:
        for step in range(20):
            writer.add_scalar("device", torch.tensor(2.0), step)
            writer.add_histogram("h", torch.ones(3), step)
            writer.add_scalar("host", 1.0, step)
    [warning] = said(recwarn)
    assert SKIPPED.format("cpu") in warning
    assert warning.endswith("illegal memory access" if fails else "no result for 0.05 s")
    assert len(waits) == 1
    assert scalars(tmp_path) == {"host": [(step, 1) for step in range(20)]}
    assert not histograms(tmp_path)


def test_a_device_that_comes_back_is_waited_for_again(tmp_path, device, monkeypatch, recwarn):
    with SummaryWriter(tmp_path) as writer:
        with monkeypatch.context() as patch:
            patch.setattr(downloads, "_PATIENCE_SECONDS", 0.01)
            writer.add_scalar("device", torch.tensor(1.0), 0)
            eventually(lambda: said(recwarn))
        device.run()
        writer.add_scalar("device", torch.tensor(2.0), 1)
        threading.Timer(0.5, device.run).start()
    assert scalars(tmp_path) == {"device": [(1, 2)]}
    assert len(said(recwarn)) == 1


def test_a_caller_who_wants_the_result_waits_for_it_or_gets_the_error(device, monkeypatch):
    monkeypatch.setattr(downloads, "_PATIENCE_SECONDS", 0)
    monkeypatch.setattr(downloads, "_ASK_AFTER_SECONDS", 0.01)
    monkeypatch.setattr(device, "query", device.run)
    assert Histogram.of(torch.ones(3)).num == 3
    monkeypatch.setattr(device, "query", lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        Histogram.of(torch.ones(3))


def test_no_other_thread_calls_torch_for_a_device_that_is_not_cuda(tmp_path, monkeypatch):
    """CPU tensors take the path that those of MPS take."""

    def note(frame, event, function):
        owner, module = (getattr(function, name, None) for name in ("__self__", "__module__"))
        if event == "c_call" and (torch.is_tensor(owner) or str(module).startswith("torch")):
            calls.append(function)
        profiled.add(threading.current_thread().name)

    monkeypatch.setenv("FASTEV_KERNEL", "torch")
    monkeypatch.setattr(checks, "_verdicts", {})
    calls, profiled, model = [], set(), mlp()
    optimizer = sgd(model)
    threading.setprofile(note)
    try:
        with SummaryWriter(tmp_path) as writer, watch(model, writer, optimizer=optimizer, every=5):
            for step in range(20):
                optimizer.zero_grad()
                loss = model(batch()).square().mean()
                loss.backward()
                optimizer.step()
                writer.add_scalar("loss", loss, step)
                writer.add_histogram("h", model[0].weight, step)
    finally:
        threading.setprofile(None)
    assert "fastev-encode" in profiled
    assert calls == []
    assert len(scalars(tmp_path)["loss"]) == len(histograms(tmp_path)["h"]) == 20


PRELUDE = """
        import gc, os, sys, time, numpy, pytest, torch, fastev
        from fastev.kernels import downloads
        from tests.kernels.test_downloads import Device
        device = Device(pytest.MonkeyPatch())
        writer = fastev.SummaryWriter(sys.argv[1])
"""


def test_ctrl_c_while_the_device_hangs(tmp_path):
    code = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        downloads._PATIENCE_SECONDS, downloads._PATIENCE_AT_EXIT_SECONDS = 600, 0.1
        writer.add_scalar("host", 1.0, 0)
        writer.add_scalar("device", torch.tensor(2.0), 0)
        writer.add_scalar("host", 3.0, 1)
        time.sleep(600)
    """
    command = [sys.executable, "-c", textwrap.dedent(PRELUDE + code), tmp_path]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as program:
        try:
            eventually(lambda: scalars(tmp_path), 120)
            program.send_signal(signal.SIGINT)
            _, errors = program.communicate(timeout=120)
        finally:
            program.kill()
    assert errors.count("has given no result") == 1
    assert scalars(tmp_path) == {"host": [(0, 1), (1, 3)]}


@pytest.mark.sweep(1)
@pytest.mark.parametrize("state", ["pending", "spent"])
def test_a_forked_child_frees_nothing_of_its_parents(tmp_path, state):
    code = """
        class Watched(numpy.ndarray):
            def __del__(self, getpid=os.getpid, parent=os.getpid(), abort=os.abort):
                if getpid() != parent:
                    abort()

        send = device.send
        fastev.kernels.cuda._send = lambda t: (send(t)[0].view(Watched), device)
        for step in range(2):
            device.run()
            writer.add_scalar("device", torch.tensor(2.0), step)
        if sys.argv[2] == "spent":
            device.run()
            writer.flush()
        if not os.fork():
            writer.add_scalar("child", 1.0, 0)
            writer.close()
            gc.collect()
            fastev.kernels.cuda._held.clear()  # As the end of the interpreter may.
            sys.exit()
        device.run()
        sys.exit(os.wait()[1] != 0)
    """
    python(PRELUDE + code, tmp_path, state, cwd=ROOT)
    assert scalars(tmp_path) == {"device": [(0, 2), (1, 2)], "child": [(0, 1)]}
