"""File systems that lack features, or that store a file only when it is closed."""

import itertools

import pytest

from tests import readers
from tests.pipeline.scripts import script, steps
from tests.sweeps import sampled

FEATURES = ["append", "overwrite", "rename", "delete"]
LACKS = [lacks for count in (1, 2, 3) for lacks in itertools.combinations(FEATURES, count)]


@pytest.mark.parametrize("flush_secs", [0, 0.3])
def test_no_file_stays_open_past_flush_secs_while_events_flow(tmp_path, flush_secs):
    code = f"""
        opened = []
        sys.addaudithook(lambda event, args: "tfevents" in str(args[:1]) and opened.append(event))
        writer, step = SummaryWriter(run, flush_secs={flush_secs}), 0
        while opened.count("open") < 4:
            assert step < 5000
            log(writer, [step := step + 1])
            writer.flush()
            time.sleep(0.01)
        print(step)
    """
    count = int(script(tmp_path, code).stdout)
    assert steps(tmp_path) == list(range(1, count + 1))
    assert len(readers.event_files(tmp_path)) == 1


def test_an_idle_writer_has_no_file_open_and_no_thread(tmp_path):
    code = """
        writer = SummaryWriter(run, flush_secs=1e9)
        writer.add_scalars("a", {"b": 1, "c": 2})
        writer.flush()
        assert len(open_event_files()) == 2
        until(lambda: not open_event_files() and threading.active_count() == 1)
    """
    script(tmp_path, code)


@pytest.mark.parametrize(
    ("lacks", "error"),
    [(lacks, "EPERM") for lacks in LACKS if lacks != ("overwrite", "rename", "delete")]
    + [(("append", "rename"), error) for error in ("ENOSYS", "ENOTSUP", "EINVAL", "EACCES", "EIO")],
    ids=str,
)
def test_all_is_stored_with_the_features_that_there_are(tmp_path, lacks, error):
    code = f"""
        lack(*{lacks}, code=errno.{error})
        writer = SummaryWriter(run, flush_secs=0, purge_step=0)
        for step in range(4):
            log(writer, [step])
            writer.add_scalars("loss", {{"x": 1}}, step)
            writer.add_embedding(np.eye(2), global_step=step)
            writer.flush()
        writer.close()
        assert not said, said
    """
    script(tmp_path, code)
    assert [point.step for point in readers.accumulator(tmp_path).Scalars("a")] == [0, 1, 2, 3]
    assert steps(tmp_path / "loss_x", "loss") == [0, 1, 2, 3]
    assert (len(readers.event_files(tmp_path)) > 1) == ("append" in lacks)
    assert (tmp_path / "projector_config.pbtxt").read_text().count("tensors.tsv") == 4
    assert len(list(tmp_path.rglob(".fastev*"))) <= ("delete" in lacks)


def test_where_no_file_can_change_only_later_embeddings_are_lost(tmp_path):
    code = f"""
        lack(*{FEATURES})
        with SummaryWriter(run, flush_secs=0) as writer:
            for step in range(3):
                log(writer, [step])
                writer.add_embedding(np.eye(2), global_step=step)
                writer.flush()
        assert warned("'default'") == len(said) == 2 and warned("2 events"), said
    """
    script(tmp_path, code)
    assert steps(tmp_path) == [0, 1, 2]
    assert (tmp_path / "projector_config.pbtxt").read_text().count("tensors.tsv") == 1


FAILURES = list(itertools.product([(), ("append",)], [None, 0, 310]))


@pytest.mark.parametrize(
    ("lacks", "keep", "then"),
    [(*one, "writer.close()") for one in FAILURES]
    + [(*one, "pass") for one in sampled(FAILURES, 2)],
    ids=str,
)
def test_what_a_failed_close_lost_is_written_again(tmp_path, lacks, keep, then):
    code = f"""
        from tests.pipeline.scripts import steps
        lack(*{lacks})
        # Lower descriptors, or the reader would get the one that the writer has yet to close.
        spare = [open(os.devnull) for _ in range(8)]
        writer = SummaryWriter(run, flush_secs=2)
        log(writer, range(20))
        writer.flush()
        spare.clear()
        fail_upload({keep})
        {then}
        until(lambda: len(steps(run)) == 20)
        log(writer, range(20, 30))
        writer.close()
    """
    script(tmp_path, code)
    assert steps(tmp_path) == list(range(30))


@pytest.mark.parametrize("lacks", [(), ("append",)], ids=str)
def test_a_size_that_shows_only_after_a_close_costs_no_file_for_each_write(tmp_path, lacks):
    code = f"""
        def stat(path, *args, real=os.stat, **kwargs):
            found = real(path, *args, **kwargs)
            is_open = any(path == name for _, name in open_event_files())
            return os.stat_result([*found[:6], 0, *found[7:]]) if is_open else found

        os.stat = stat
        lack(*{lacks})
        with SummaryWriter(run) as writer:
            for step in range(20):
                log(writer, [step])
                writer.flush()
        assert not said, said
    """
    script(tmp_path, code)
    assert steps(tmp_path) == list(range(20))
    assert len(readers.event_files(tmp_path)) == 1 + len(lacks)


def test_a_run_goes_on_past_the_largest_size_of_a_file(tmp_path):
    code = """
        limit_file_size(100_000)
        with SummaryWriter(run) as writer:
            log(writer, range(20_000))
        assert not said, said
    """
    script(tmp_path, code)
    assert steps(tmp_path) == list(range(20_000))


def test_a_name_that_another_machine_took_is_left_alone(tmp_path):
    code = """
        taken = []

        def audit(event, arguments):
            if event == "open" and "tfevents" in str(arguments[0]) and not taken:
                taken.append(arguments[0])
                os.mknod(arguments[0])

        sys.addaudithook(audit)
        with SummaryWriter(run) as writer:
            log(writer, range(3))
        assert not said and os.path.getsize(taken[0]) == 0
    """
    script(tmp_path, code)
    assert steps(tmp_path) == [0, 1, 2]
