"""An entry that cannot be stored holds back no other. A limit on file sizes is the small disk."""

import random
import re
import shutil
import types

import numpy as np
import pytest

from fastev import SummaryWriter
from tests import readers
from tests.pipeline.scripts import script, steps

LARGE = {
    "embedding": "writer.add_embedding(np.full((500, 500), 0.123), global_step=step, tag='big')",
    "tensor": "writer.add_tensor('big', np.zeros(200_000), step)",
}
START = """
    writer = SummaryWriter(run, strict=False)
    limit_file_size(1_000_000)
    log(writer, [0])
    step = 0
"""


def listed(run):
    config = run / "projector_config.pbtxt"
    return re.findall(r'tensor_name: "(.*)"', config.read_text()) if config.exists() else []


@pytest.mark.parametrize("kind", LARGE)
def test_later_events_go_on_and_the_loss_is_reported(tmp_path, kind):
    code = """
        from tests.pipeline.scripts import steps
        log(writer, range(1, 100))
        writer.add_embedding(np.eye(2), global_step=1, tag="big")
        writer.flush()
        assert steps(run) == list(range(100))
        assert warned("cannot store 'big'") == warned("File too large") == len(said) == 1, said
        writer.close()
        assert warned("1 events could not be stored") == 1 and len(said) == 2, said
        until(lambda: threading.active_count() == 1)
    """
    script(tmp_path, START, LARGE[kind], code)
    assert listed(tmp_path) == ["big:00001"]
    assert sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) < 20_000


@pytest.mark.parametrize("then", ["writer.close()", "until(lambda: stored() > 1_500_000)"])
@pytest.mark.parametrize("kind", LARGE)
def test_it_is_stored_when_there_is_room_again(tmp_path, kind, then):
    code = f"""
        from pathlib import Path
        stored = lambda: sum(path.stat().st_size for path in Path(run).rglob("*"))
        writer.flush()
        limit_file_size()
        {then}
        assert len(said) == 1, said
    """
    script(tmp_path, START, LARGE[kind], code)
    assert (listed(tmp_path), steps(tmp_path, "big")) in [(["big:00000"], []), ([], [0])]


def test_an_embedding_that_waits_keeps_its_values(tmp_path):
    code = """
        writer, vectors = SummaryWriter(run, max_pending_bytes=100_000), np.ones((500, 500))
        limit_file_size(100_000)
        writer.add_embedding(vectors)
        vectors[:] = 2
        limit_file_size()
    """
    script(tmp_path, code)
    assert np.array_equal(np.loadtxt(tmp_path / "00000/default/tensors.tsv"), np.ones((500, 500)))


@pytest.mark.parametrize("kind", LARGE)
def test_strict_raises_until_it_is_stored_or_given_up(tmp_path, kind):
    code = f"""
        import pytest
        for call in (writer.flush, writer.flush, writer.close):
            with pytest.raises(OSError, match="'big'.*File too large.*1 events"):
                call()
        writer.close()
        {LARGE[kind]}
        with pytest.raises(OSError):
            writer.flush()
        limit_file_size()
        writer.flush()
    """
    script(tmp_path, START.replace("False", "True"), LARGE[kind], code)
    assert len(listed(tmp_path) + steps(tmp_path, "big")) == 1


def test_what_is_set_aside_is_bounded(tmp_path):
    code = """
        import tracemalloc
        writer = SummaryWriter(run, max_pending_bytes=8 << 20)
        limit_file_size(100_000)
        tracemalloc.start()
        for step in range(60):
            writer.add_tensor(str(step), np.zeros(100_000), step)
            writer.add_embedding(np.full((400, 500), 0.123), global_step=step)
            writer.flush()
        assert tracemalloc.get_traced_memory()[1] < 12 << 20
        writer.close()
        assert warned("120 events") == 1 and len(said) < 8, said
    """
    script(tmp_path, code)


@pytest.mark.parametrize("seed", range(6))
def test_each_tag_stays_in_order_and_each_event_is_stored_or_counted(tmp_path, seed):
    rng = random.Random(seed)
    sizes, limits = [10, 20_000, 60_000], [None, 100_000, 300_000]
    calls = [(rng.choice("xy"), rng.choice(sizes), rng.choice(limits)) for _ in range(40)]
    code = f"""
        with SummaryWriter(run) as writer:
            for step, (tag, size, limit) in enumerate({calls}):
                limit_file_size(limit)
                writer.add_tensor(tag, np.zeros(size), step)
                log(writer, [step])
                writer.flush()
            limit_file_size()
        print(said)
    """
    lost = sum(map(int, re.findall(r"in all, (\d+) events", script(tmp_path, code).stdout)))
    assert steps(tmp_path) == list(range(40))
    x, y = steps(tmp_path, "x"), steps(tmp_path, "y")
    assert (x, y) == (sorted(set(x)), sorted(set(y)))
    assert len(x + y) == 40 - lost < 40
    fitting = {step for step, (_, size, limit) in enumerate(calls) if size == 10 or not limit}
    assert fitting <= {*x, *y}


def test_an_event_larger_than_the_free_space_is_not_even_begun(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=100_000))
    with pytest.warns(UserWarning), SummaryWriter(tmp_path) as writer:
        writer.add_tensor("big", np.zeros(20_000))
        writer.add_scalar("a", 1)
    assert list(readers.values(tmp_path)) == ["a"]
    assert len(readers.event_files(tmp_path)) == 1
