"""Storage that is full, broken, gone or silent."""

import re
import shutil

import pytest

from fastev import SummaryWriter
from fastev.inputs.arguments import stamp
from tests import readers
from tests.pipeline.scripts import script, steps


@pytest.mark.parametrize("room", [0, 1, 30, 2000])
def test_a_short_write_is_completed_when_there_is_room_again(tmp_path, room):
    code = f"""
        writer = SummaryWriter(run)
        for outage in (1, 2):
            first = 200 * (outage - 1)
            log(writer, [first])
            writer.flush()
            limit_file_size(os.path.getsize(event_file()[1]) + {room})
            for step in range(first + 1, first + 200):
                log(writer, [step])
                writer.flush()
            assert warned("cannot write") == len(said) == outage, said
            limit_file_size()
            writer.close()
    """
    script(tmp_path, code)
    assert steps(tmp_path) == list(range(400))
    assert len(readers.event_files(tmp_path)) == 2


@pytest.mark.parametrize(
    ("device", "cause"), [("/dev/full", "No space left"), ("/proc/self/mem", "Input/output error")]
)
def test_a_failed_write_is_retried_in_the_background(tmp_path, device, cause):
    code = f"""
        writer = SummaryWriter(run)
        log(writer, [0])
        writer.flush()
        path = event_file()[1]
        size = os.path.getsize(path)
        redirect({device!r})
        log(writer, range(1, 10))
        until(lambda: os.path.getsize(path) > size)
        assert warned({cause!r}) == len(said) == 1, said
    """
    script(tmp_path, code)
    assert steps(tmp_path) == list(range(10))


def test_close_does_not_give_up_on_a_failure_from_before_it(tmp_path):
    code = """
        writer = SummaryWriter(run, strict=True)
        store, failed = writer._pipeline._storer.store, threading.Event()

        def slow_to_report(*arguments, append=store.append):
            try:
                append(*arguments)
            except OSError:
                failed.set()
                time.sleep(0.3)
                raise

        store.append = slow_to_report
        limit_file_size(0)
        log(writer, range(10))
        failed.wait()
        limit_file_size()
        writer.close()
        os._exit(0)
    """
    script(tmp_path, code)
    assert steps(tmp_path) == list(range(10))


def test_close_in_an_outage_warns_and_exit_tries_again(tmp_path):
    code = """
        writer = SummaryWriter(run)
        limit_file_size(0)
        log(writer, range(10))
        writer.close()
        assert warned("10 events are not written yet") == 1, said
        limit_file_size()
    """
    script(tmp_path, code)
    assert steps(tmp_path) == list(range(10))


def test_strict_raises_but_never_over_the_users_exception(tmp_path):
    code = """
        import pytest
        writer = SummaryWriter(run, strict=True)
        limit_file_size(0)
        log(writer, range(3))
        for call in (writer.flush, writer.flush, writer.close):
            with pytest.raises(OSError, match="File too large.*3 events"):
                call()
        with pytest.raises(KeyError), writer:
            raise KeyError
        with pytest.raises(KeyError):
            try:
                raise KeyError
            finally:
                writer.close()
        limit_file_size()
        writer.flush()
        os._exit(0)
    """
    script(tmp_path, code)
    assert steps(tmp_path) == [0, 1, 2]


def test_snapshots_are_reduced_in_an_outage_so_nothing_is_dropped(tmp_path):
    code = """
        writer = SummaryWriter(run, max_pending_bytes=4 << 20)
        limit_file_size(0)
        for step in range(100):
            writer.add_histogram("h", np.ones(100_000), step)
            writer.flush()
        limit_file_size()
        writer.close()
        assert len(said) == 1, said
    """
    script(tmp_path, code)
    assert steps(tmp_path, "h") == list(range(100))


def test_a_full_backlog_drops_the_largest_events_and_counts_them(tmp_path):
    code = """
        import tracemalloc
        writer = SummaryWriter(run, max_pending_bytes=1 << 20)
        limit_file_size(0)
        tracemalloc.start()
        for step in range(200):
            writer.add_text("large", "x" * 100_000, step)
            writer.add_text("small", "x" * 500, step)
            log(writer, [step])
        most = 2 if getattr(sys, "_is_gil_enabled", lambda: True)() else 5  # MiB, of 19 logged.
        assert (peak := tracemalloc.get_traced_memory()[1]) < most << 20, peak
        limit_file_size()
        writer.close()
        assert warned("dropping events") == 1, said
        print(said[-1])
    """
    dropped = int(re.search(r"(\d+) events were dropped", script(tmp_path, code).stdout)[1])
    assert steps(tmp_path) == steps(tmp_path, "small/text_summary") == list(range(200))
    assert 0 < len(steps(tmp_path, "large/text_summary")) == 200 - dropped < 20


def test_scalars_too_are_dropped_in_the_end(tmp_path):
    code = """
        writer = SummaryWriter(run, max_pending_bytes=50_000)
        limit_file_size(0)
        log(writer, range(20_000))
        limit_file_size()
        writer.close()
        print(said[-1].replace(",", ""))
    """
    dropped = int(re.search(r"(\d+) events were dropped", script(tmp_path, code).stdout)[1])
    found = steps(tmp_path)
    assert found == sorted(set(found))
    assert found[-1] == 19_999
    assert 200 < len(found) == 20_000 - dropped < 2000


def test_a_deleted_directory_is_made_again(tmp_path):
    with SummaryWriter(tmp_path / "runs" / "x") as writer:
        writer.add_scalar("a", 0, 0)
        writer.flush()
        shutil.rmtree(tmp_path / "runs")
        with pytest.warns(UserWarning, match="deleted") as caught:
            writer.add_scalar("a", 1, 1)
            writer.flush()
    assert len(caught) == 1
    assert steps(tmp_path / "runs" / "x") == [1]
    assert readers.events(tmp_path / "runs" / "x")[0].file_version


def test_nothing_is_appended_to_a_file_that_was_cut(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        writer.add_scalar("a", 0, 0)
        writer.add_scalar("a", 1, 1)
        writer.flush()
        [file] = readers.event_files(tmp_path)
        file.write_bytes(file.read_bytes()[:-5])
        with pytest.warns(UserWarning, match="changed"):
            writer.add_scalar("a", 2, 2)
            writer.flush()
    assert steps(tmp_path) == [0, 2]


def test_slow_storage_holds_up_the_caller_only_once_the_backlog_is_full(tmp_path):
    code = """
        writer = SummaryWriter(run, max_pending_bytes=1 << 20, storage_timeout=60)
        log(writer, [0])
        writer.flush()
        stall, done = Stall(), []

        def train():
            for step in range(200):
                writer.add_text("t", "x" * 10_000, step)
                done.append(step)

        thread = threading.Thread(target=train)
        thread.start()
        until(lambda: len(done) > 80)
        thread.join(0.5)
        assert len(done) < 120 and not said, (len(done), said)
        stall.end()
        thread.join()
    """
    script(tmp_path, code)
    assert steps(tmp_path, "t/text_summary") == list(range(200))


STALLED = """
    writer = SummaryWriter(run, storage_timeout=0.5, max_pending_bytes=1 << 20)
    log(writer, [0])
    writer.flush()
    stall = Stall()
    log(writer, [1])
    writer.flush()
    assert warned("no answer for 0.5 s") == 1, said
    for step in range(2, 30):
        writer.add_text("t", "x" * 100_000, step)
        log(writer, [step])
        writer.flush()
"""


def test_silent_storage_hangs_neither_training_nor_exit(tmp_path):
    script(tmp_path, STALLED, "writer.close(); assert warned('not written yet') == 1")
    assert steps(tmp_path) == [0]


def test_the_first_call_does_not_wait_for_silent_storage(tmp_path):
    code = """
        answering = threading.Event()
        sys.addaudithook(lambda event, args: "tfevents" in str(args[:1]) and answering.wait())
        writer = SummaryWriter(run, storage_timeout=1000)
        log(writer, range(3))
        answering.set()
    """
    script(tmp_path, code, timeout=60)
    assert steps(tmp_path) == [0, 1, 2]


def test_an_outstanding_write_is_never_issued_again(tmp_path):
    script(tmp_path, STALLED, "stall.end()")
    assert steps(tmp_path) == list(range(30))


def test_one_bad_event_costs_no_other(tmp_path):
    with SummaryWriter(tmp_path) as writer, pytest.warns(UserWarning, match="'bad' at step 7"):
        writer.add_scalar("a", 0, 0)
        writer._recorder.defer("bad", lambda: [bytes(1 << 62)], stamp(7))
        writer.add_scalar("a", 1, 1)
        writer.flush()
    assert steps(tmp_path) == [0, 1]


def test_one_unusable_sub_run_costs_no_other(tmp_path):
    (tmp_path / "loss_bad").touch()
    with pytest.warns(UserWarning) as caught, SummaryWriter(tmp_path) as writer:
        for step in range(3):
            writer.add_scalars("loss", {"bad": 1, "good": 2}, step)
            writer.add_scalar("a", 0, step)
            writer.flush()
    first, last = (str(warning.message) for warning in caught)
    assert "'loss_bad'" in first and "3 events" in last
    assert steps(tmp_path) == steps(tmp_path / "loss_good", "loss") == [0, 1, 2]


def test_a_passing_filter_of_warnings_does_not_stay_with_the_background(tmp_path):
    code = """
        import shutil, warnings
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            writer = SummaryWriter(run)
            log(writer, [0])
            writer.flush()
        shutil.rmtree(run)
        log(writer, [1])
        writer.flush()
        print(warned("deleted"))
    """
    free_threaded = {"PYTHON_CONTEXT_AWARE_WARNINGS": "1", "PYTHON_THREAD_INHERIT_CONTEXT": "1"}
    assert script(tmp_path, code, env=free_threaded).stdout == "1\n"


def test_warnings_as_errors_stop_nothing(tmp_path):
    code = """
        import warnings
        warnings.simplefilter("error")
        writer = SummaryWriter(run)
        limit_file_size(0)
        log(writer, range(3))
        writer.flush()
        limit_file_size()
    """
    assert "cannot write" in script(tmp_path, code).stderr
    assert steps(tmp_path) == [0, 1, 2]
