"""When and how the compiled kernel is loaded. Its counts are checked in test_exactness.py."""

import threading

import numpy as np
import pytest

from fastev import Histogram
from tests import readers
from tests.kernels.oracle import assert_exact

PRELUDE = """
        import os, sys, threading, time
        import numpy as np
        from fastev import Histogram
        from fastev.kernels import cpu
        values = np.broadcast_to(np.float32(1), cpu.LOAD_AFTER_VALUES // 64)

        def work():
            for _ in range(64):
                assert Histogram.of(values).sum == values.size
"""


def test_numba_loads_in_the_background_once_it_would_repay_that():
    code = """
        Histogram.of(values)
        assert "numba" not in sys.modules
        importers = set()
        sys.addaudithook(
            lambda event, arguments: event == "import"
            and arguments[0].startswith("numba.")
            and importers.add(threading.current_thread().name)
        )
        work()
        if not os.fork():  # A fork waits for the loader, so as not to inherit its locks.
            os._exit(cpu.compiled_kernel() is None)
        assert os.wait()[1] == 0
        assert importers == {"fastev-load"}, importers
        os.environ["FASTEV_KERNEL"] = "numpy"
        assert cpu.compiled_kernel() is None
    """
    readers.python(PRELUDE + code, env={"FASTEV_KERNEL": ""})


def test_a_broken_numba_leaves_numpy(tmp_path):
    (tmp_path / "numba.py").write_text("raise ImportError('numba needs an older numpy')")
    done = readers.python(PRELUDE + "        work()", env={"PYTHONPATH": str(tmp_path)})
    assert "older numpy); going on with numpy" in done.stderr


def test_the_compiled_code_is_cached(monkeypatch):
    monkeypatch.setenv("FASTEV_KERNEL", "numba")
    Histogram.of([1.0])
    code = "import fastev; fastev.Histogram.of([1.0])"
    log = readers.python(code, env={"NUMBA_DEBUG_CACHE": "1"}).stdout
    assert "data loaded" in log
    assert "saved" not in log


def test_it_works_with_nowhere_to_cache(tmp_path):
    (tmp_path / "file").touch()
    env = {
        "FASTEV_KERNEL": "numba",
        "NUMBA_CACHE_DIR": str(tmp_path / "file" / "cache"),
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
        "NUMBA_DEBUG_CACHE": "1",
    }
    code = "import fastev; print(fastev.Histogram.of([1.0, 2.0]).sum)"
    assert readers.python(code, env=env).stdout == "3.0\n"


@pytest.mark.parametrize("name", ["FASTEV_KERNEL", "FASTEV_THREADS"])
def test_a_bad_setting_is_named(name, monkeypatch):
    monkeypatch.setenv(name, "many")
    with pytest.raises(ValueError, match=f"{name}.*many"):
        Histogram.of(np.ones(1 << 20))


def test_one_thread_can_be_asked_for(monkeypatch):
    monkeypatch.setenv("FASTEV_THREADS", "1")
    started = set()
    threading.setprofile(lambda *_: started.add(threading.current_thread().name))
    try:
        values = np.random.default_rng(0).standard_normal(1 << 20)
        assert_exact(Histogram.of(values), values)
    finally:
        threading.setprofile(None)
    assert "fastev-kernel" not in started
