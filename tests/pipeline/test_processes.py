"""Threads, forks, copies and resumed runs."""

import copy
import pickle
import threading

import numpy as np
import pytest

from fastev import SummaryWriter
from tests import readers
from tests.integrations.programs import launch
from tests.pipeline.scripts import script, source, steps


def test_each_threads_events_stay_in_order(tmp_path):
    def train(name):
        for step in range(500):
            writer.add_scalar(name, 1.0, step)
            if step % 25 == 0:
                writer.add_histogram(f"{name}/h", np.full(10_000, step), step)
                (writer.flush if step % 100 else writer.close)()

    with SummaryWriter(tmp_path, max_pending_bytes=300_000) as writer:
        threads = [threading.Thread(target=train, args=[name]) for name in "abcdef"]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    found = readers.values(tmp_path)
    for name in "abcdef":
        assert [step for step, _ in found[name]] == list(range(500))
        assert [value.histo.max for _, value in found[f"{name}/h"]] == list(range(0, 500, 25))


def test_forks_while_the_parent_is_busy(tmp_path):
    code = """
        writer = SummaryWriter(run, purge_step=0)
        for child in range(20):
            log(writer, range(200 * child, 200 * child + 200))
            writer.add_histogram("h", np.ones(200_000), child)
            if not (pid := os.fork()):
                log(writer, [child], "child")
                writer.add_histogram("child/h", np.ones(200_000), child)
                sys.exit() if child % 2 else os._exit(0)
            assert os.waitpid(pid, 0)[1] == 0
    """
    script(tmp_path, code)
    assert len(readers.event_files(tmp_path)) == 21
    assert steps(tmp_path) == list(range(4000))
    for tag in ("h", "child", "child/h"):
        assert sorted(steps(tmp_path, tag)) == list(range(20))
    assert sum(event.HasField("session_log") for event in readers.events(tmp_path)) == 2


def test_a_fork_in_the_middle_of_a_write(tmp_path):
    code = """
        writer = SummaryWriter(run)
        log(writer, [0])
        writer.flush()
        stall = Stall()
        log(writer, [1])
        time.sleep(0.5)
        if not (pid := os.fork()):
            log(writer, [0], "child")
            sys.exit()
        assert os.waitpid(pid, 0)[1] == 0
        closing = threading.Thread(target=writer.close)
        closing.start()
        stall.end()
    """
    script(tmp_path, code)
    assert (steps(tmp_path), steps(tmp_path, "child")) == ([0, 1], [0])


def test_a_child_that_never_logs_starts_no_thread_and_opens_no_file(tmp_path):
    code = """
        writer = SummaryWriter(run)
        log(writer, range(5))
        if not (pid := os.fork()):
            def audit(event, arguments):
                if event == "open" or event.startswith("_thread.start"):
                    os._exit(1)
            sys.addaudithook(audit)
            writer.flush()
            writer.close()
            sys.exit()
        assert os.waitpid(pid, 0)[1] == 0
    """
    script(tmp_path, code)
    assert len(readers.event_files(tmp_path)) == 1
    assert steps(tmp_path) == list(range(5))


@pytest.mark.parametrize(("method", "how"), [("fork", "None"), ("spawn", "writer")])
def test_pool_workers_lose_nothing_when_they_are_terminated(tmp_path, method, how):
    code = f"""
        import multiprocessing
        kept = []

        def task(step, given):
            kept.append(given or writer)
            log(kept[-1], [step])

        if __name__ == "__main__":
            writer = SummaryWriter(run)
            with multiprocessing.get_context({method!r}).Pool(2) as pool:
                pool.starmap(task, [(step, {how}) for step in range(20)])
    """
    (tmp_path / "main.py").write_text(source(code))
    readers.python(
        "import runpy, sys; runpy.run_path(sys.argv[2], run_name='__main__')",
        tmp_path / "run",
        tmp_path / "main.py",
    )
    assert sorted(steps(tmp_path / "run")) == list(range(20))


@pytest.mark.parametrize(
    "pool",
    [
        "multiprocessing.get_context('fork').Pool(2)",
        "multiprocessing.get_context('fork').Pool(2, own_writer)",
        "multiprocessing.get_context('spawn').Pool(2)",
        "multiprocessing.get_context('forkserver').Pool(2, own_writer, maxtasksperchild=2)",
        "concurrent.futures.ProcessPoolExecutor(2)",
    ],
)
def test_a_worker_with_its_own_writer_has_stored_all_when_its_task_ends(tmp_path, pool):
    code = f"""
        import concurrent.futures, functools, multiprocessing
        from tests.pipeline.scripts import steps

        @functools.cache
        def own_writer():
            return SummaryWriter(run)

        def task(first):
            log(own_writer(), range(first, first + 5))

        if __name__ == "__main__":
            with {pool} as pool:
                list(pool.map(task, range(0, 30, 5)))
                assert sorted(steps(run)) == list(range(30))
    """
    (tmp_path / "main.py").write_text(source(code))
    launch(tmp_path / "main.py", tmp_path / "run", cwd=tmp_path)
    assert sorted(steps(tmp_path / "run")) == list(range(30))


def test_a_workers_own_writer_does_not_wait_within_a_task(tmp_path):
    code = """
        import multiprocessing

        def task(_):
            writer = SummaryWriter(run)
            log(writer, [0])
            writer.flush()
            stall = Stall()
            log(writer, range(1, 10))
            threading.Thread(target=stall.end).start()

        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.map_async(task, [0]).get(20)
    """
    script(tmp_path, code)


def test_a_forked_child_keeps_no_event_file_open(tmp_path):
    code = """
        import gc
        gc.disable()
        writer = SummaryWriter(run)
        log(writer, [0])
        writer.flush()
        if not (pid := os.fork()):
            os._exit(len(open_event_files()))
        assert os.waitpid(pid, 0)[1] == 0 and event_file()
    """
    script(tmp_path, code)


def test_a_fork_while_an_embedding_is_written(tmp_path):
    code = """
        import gc
        writer = SummaryWriter(run)
        writer.add_embedding(np.full((3000, 1000), 0.5))
        until(lambda: os.path.exists(f"{run}/00000/default/tensors.tsv"))
        if not (pid := os.fork()):
            gc.collect()
            sys.exit()
        assert os.waitpid(pid, 0)[1] == 0
    """
    script(tmp_path, code)
    line = b"\t".join([b"0.5"] * 1000) + b"\n"
    assert (tmp_path / "00000/default/tensors.tsv").read_bytes() == line * 3000


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda w: pickle.loads(pickle.dumps(w))]
)
def test_a_copy_logs_to_a_file_of_its_own(tmp_path, clone):
    with SummaryWriter(tmp_path, filename_suffix=".x") as writer:
        writer.add_scalar("a", 0, 0)
        with clone(writer) as other:
            other.add_scalar("b", 0, 0)
        writer.add_scalar("a", 1, 1)
    assert [file.suffix for file in readers.event_files(tmp_path)] == [".x", ".x"]
    assert (steps(tmp_path), steps(tmp_path, "b")) == ([0, 1], [0])


def test_a_resumed_run_sorts_last_and_purges_though_its_clock_is_behind(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        for step in range(10):
            writer.add_scalar("a", 1, step)
    readers.event_files(tmp_path)[0].rename(tmp_path / "events.out.tfevents.9000000000.zz.1.0")
    script(tmp_path, "log(SummaryWriter(run, purge_step=5), [5, 6])")
    points = readers.accumulator(tmp_path).Scalars("a")
    assert [(point.step, point.value) for point in points] == [*enumerate([1, 1, 1, 1, 1, 5, 6])]
