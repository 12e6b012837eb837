"""However a process ends, what it was promised is on disk."""

import os
import random
import signal
import subprocess
import sys
import time

import pytest

from tests import readers
from tests.pipeline.scripts import script, source, steps

WORK = """
def work():
    global writer
    writer = SummaryWriter(run)
    log(writer, range(5))
    writer.add_histogram("h", np.ones(3_000_000))
"""
ENDINGS = {
    "normal exit": ("work()", 0),
    "sys.exit": ("work(); sys.exit(3)", 3),
    "uncaught exception": ("work(); raise KeyError", 1),
    "Ctrl-C": (  # A shell's background job begins with the signal ignored.
        "signal.signal(2, signal.default_int_handler); work(); signal.raise_signal(2)",
        -signal.SIGINT,
    ),
    "garbage collection": ("work(); del writer; os._exit(0)", 0),
    "a cycle": ("import gc; work(); writer.me = writer; del writer; gc.collect(); os._exit(0)", 0),
    "a thread that outlives main": ("threading.Timer(0.3, work).start()", 0),
    "a multiprocessing child": (
        "import multiprocessing as m; p = m.get_context('fork').Process(target=work); p.start()",
        0,
    ),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_everything_is_written_without_close(tmp_path, ending):
    code, status = ENDINGS[ending]
    done = script(tmp_path, WORK, code, check=False)
    assert done.returncode == status, done.stderr
    assert steps(tmp_path) == list(range(5))
    assert readers.histograms(tmp_path)["h"][0][1].num == 3_000_000


@pytest.mark.parametrize("frozen", ["anywhere", "after handing over"])
def test_logging_from_exit_hooks_and_destructors(tmp_path, frozen):
    code = """
        import atexit, sys, time

        @atexit.register  # Runs after ours.
        def late():
            worker = writer._pipeline._storer.worker
            if sys.argv[2] == "after handing over":
                # With globals of its own, or the sleeping thread would keep `trainer` alive.
                names = {"wake": worker.wake, "sleep": time.sleep, "ended": sys.is_finalizing}
                worker.wake = eval("lambda: (wake(), ended() or sleep(60))", names)
            writer.add_scalar("a", 1, 1)

        from fastev import SummaryWriter
        writer = SummaryWriter(sys.argv[1])
        writer.add_scalar("a", 0, 0)

        class Trainer:
            def __del__(self, writer=writer):
                writer.add_scalar("a", 2, 2)
                writer.close()

        trainer = Trainer()
    """
    assert readers.python(code, tmp_path, frozen, timeout=20).stderr == ""
    assert steps(tmp_path) == [0, 1, 2]


def test_ctrl_c_in_the_middle_of_any_call_spoils_nothing(tmp_path):
    code = """
        import random
        random.seed(0)
        writer = SummaryWriter(run, max_pending_bytes=1 << 20)
        values, step, returned = np.ones(20_000), 0, []
        writer.add_histogram("warm", values)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for _ in range(200):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 2e-3))
                for _ in range(1000):  # A destructor can swallow the interrupt.
                    step += 1
                    writer.add_histogram("h", values, step)
                    log(writer, [step])
                    returned.append(step)
                    if step % 3 == 0:
                        writer.flush()
            except KeyboardInterrupt:
                pass
        print(*returned)
    """
    returned = set(map(int, script(tmp_path, code).stdout.split()))
    for tag in ("a", "h"):
        found = steps(tmp_path, tag)
        assert found == sorted(set(found))
        assert returned and returned <= set(found)


def test_a_signal_handler_may_log_flush_and_close(tmp_path):
    code = """
        handlers = [signal.getsignal(number) for number in signal.valid_signals()]
        writer = SummaryWriter(run, max_pending_bytes=1 << 18)
        log(writer, [0])
        assert handlers == [signal.getsignal(number) for number in signal.valid_signals()]
        values, calls, step = np.ones(10_000), 0, 1

        def handler(*_):
            global calls
            log(writer, [calls], "handler")
            writer.add_histogram("h", values)
            writer.close() if calls % 10 == 0 else writer.flush()
            calls += 1
            if calls < 150:
                signal.setitimer(signal.ITIMER_REAL, 5e-4)

        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 5e-4)
        while calls < 150:
            log(writer, [step])
            writer.add_histogram("h", values)
            [writer.flush, writer.close, int][step % 3]()
            step += 1
        print(step)
    """
    count = int(script(tmp_path, code).stdout)
    assert steps(tmp_path) == list(range(count))
    assert steps(tmp_path, "handler") == list(range(150))


VICTIM = """
    writer = SummaryWriter(run)
    values = np.random.default_rng(0).standard_normal(20_000)
    for step in range(10**6):
        log(writer, [step])
        if step % 50 == 0:
            writer.add_histogram("h", values, step)
        if step % 170 == 0:
            writer.flush()
            os.write(1, b"%d\\n" % step)
"""


def start(run, code):
    return subprocess.Popen([sys.executable, "-c", source(code), run], stdout=subprocess.PIPE)


@pytest.mark.parametrize("seed", range(int(os.environ.get("FASTEV_TEST_KILLS", "8"))))
def test_a_killed_process_leaves_all_that_it_flushed(tmp_path, seed):
    with start(tmp_path, VICTIM) as victim:
        first = victim.stdout.readline()
        time.sleep(random.Random(seed).uniform(0, 0.08))
        victim.send_signal(signal.SIGTERM if seed % 2 else signal.SIGKILL)
        flushed = int((first + victim.stdout.read()).split()[-1])
    assert victim.returncode < 0
    found = steps(tmp_path)
    assert found == list(range(len(found)))
    assert len(found) > flushed
    assert steps(tmp_path, "h")[: flushed // 50 + 1] == list(range(0, flushed + 1, 50))


def test_a_killed_process_leaves_what_it_logged_a_second_before(tmp_path):
    code = """
        writer = SummaryWriter(run)
        log(writer, [0]); writer.flush(); log(writer, [1, 2])
        time.sleep(1)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    assert script(tmp_path, code, check=False).returncode == -signal.SIGKILL
    assert steps(tmp_path) == [0, 1, 2]
