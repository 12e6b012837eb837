"""When and how the compiled kernel is loaded. Its counts are checked in test_exactness.py."""

import os
import shutil
import sys
import textwrap
import threading
import types

import numpy as np
import pytest
import torch

from fastev import Histogram, SummaryWriter, watch
from fastev.histogram.edges import DEFAULT
from fastev.inputs.arrays import HostValues
from fastev.kernels import cpu, jit_cache, jit_loader, numpy_kernel, processes
from fastev.kernels.copy_kernel import host_row
from fastev.kernels.protocol import Plan
from tests import readers
from tests.kernels.oracle import assert_exact, expected_buckets

VALUES = np.random.default_rng(0).standard_normal(cpu.LARGE, np.float32)
PRELUDE = """
        import os, sys, time
        import numpy as np
        import fastev
        from fastev.kernels import cpu
        values = np.arange(cpu.LARGE, dtype=np.float32)

        def count():
            found = fastev.Histogram.of(values)
            assert (found.counts == np.histogram(values.astype(float), found.edges)[0]).all()
            return cpu.compiled_kernel() is not None
"""


@pytest.fixture(scope="module")
def first_cache(tmp_path_factory):
    root = tmp_path_factory.mktemp("cache")
    env = {"XDG_CACHE_HOME": str(root), "FASTEV_KERNEL": "numba"}  # Its earlier name.
    readers.python(PRELUDE + "        assert count()", env=env)
    return root / "fastev"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache's directory. This process is as new, and has default settings."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("FASTEV_KERNEL", "")
    for name, value in {"_may_load": True, "_values_seen": 0, "_compilation": None}.items():
        monkeypatch.setattr(cpu, name, value)
    return tmp_path / "cache" / "fastev"


@pytest.fixture
def entry(cache, first_cache):
    """The file in a cache that an earlier process has filled."""
    [file] = shutil.copytree(first_cache, cache).iterdir()
    return file


def counts_with_numpy_until_it_is_compiled():
    assert_exact(Histogram.of(VALUES), VALUES)
    assert cpu.compiled_kernel() is None
    cpu._compilation.result(wait=True)
    assert_exact(Histogram.of(VALUES), VALUES)
    assert cpu.compiled_kernel() is not None


def test_a_new_process_counts_its_first_large_tensor_with_it_and_needs_no_llvm(entry, tmp_path):
    code = """
        fastev.Histogram.of(values[:1000])
        assert "fastev.kernels.jit_kernel" not in sys.modules
        fastev.kernels.numpy_kernel.count = None
        with fastev.SummaryWriter(sys.argv[1]) as writer:
            writer.add_histogram("h", values)
        assert not {"llvmlite", "fastev.kernels.processes"} & set(sys.modules)
        os.environ["FASTEV_KERNEL"] = "numpy"
        assert cpu.compiled_kernel() is None
    """
    assert readers.python(PRELUDE + code, tmp_path).stderr == ""
    [(_, proto)] = readers.histograms(tmp_path)["h"]
    assert readers.occupied(proto) == expected_buckets(np.arange(cpu.LARGE))


@pytest.mark.usefixtures("entry")
def test_many_small_tensors_load_it_too(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        for step, part in enumerate(np.split(VALUES, 64)):
            assert cpu.compiled_kernel() is None
            writer.add_histogram("h", part, step)
    assert cpu.compiled_kernel() is not None


@pytest.mark.usefixtures("entry")
@pytest.mark.parametrize(("width", "loads"), [(100, True), (4, False)])
def test_watch_loads_it_for_the_first_step_unless_the_model_is_tiny(
    tmp_path, width, loads, monkeypatch
):
    model = torch.nn.Linear(width, width)
    with SummaryWriter(tmp_path) as writer, watch(model, writer, activations=False) as watcher:
        assert (cpu.compiled_kernel() is not None) == loads
        if loads:
            monkeypatch.setattr(numpy_kernel, "tally_spans", None)
        watcher.step()
    proto = dict(readers.histograms(tmp_path)["weights/weight"])[0]
    assert readers.occupied(proto) == expected_buckets(model.weight.detach())


@pytest.mark.usefixtures("entry")
def test_a_watcher_that_logs_no_step_does_not_load_it(tmp_path):
    model = torch.nn.Linear(100, 100)
    with (
        SummaryWriter(tmp_path) as writer,
        watch(model, writer, every=None, activations=False) as watcher,
        watcher.record(0),
    ):
        assert cpu.compiled_kernel() is None


def test_the_first_compilation_delays_no_call_fork_or_exit_and_serves_the_next(cache, tmp_path):
    """The compiler can get past its start only once the program that started it has ended."""
    gate = """
        import os, pathlib, time
        if "FASTEV_CALL" in os.environ:
            here = pathlib.Path(__file__).parent
            (here / "started").touch()
            for _ in range(1200):
                if not (here / "ended").exists():
                    time.sleep(0.05)
    """
    (tmp_path / "sitecustomize.py").write_text(textwrap.dedent(gate))
    code = """
        while not os.path.exists(sys.argv[1]):
            assert not count()
        if not (child := os.fork()):
            os._exit(count())
        assert os.waitpid(child, 0)[1] == 0
    """
    path = os.pathsep.join([str(tmp_path), str(readers.ROOT)])
    env = {"PYTHONPATH": path, "PYTHONWARNINGS": "error::ResourceWarning"}
    try:
        assert (
            readers.python(PRELUDE + code, tmp_path / "started", env=env, timeout=50).stderr == ""
        )
        assert jit_loader.cached() is None
    finally:
        (tmp_path / "ended").touch()
    readers.eventually(jit_loader.cached, 120)


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-100], lambda data: data[:999] + b"\xcc" + data[1000:]],
    ids=["empty", "cut short", "one byte"],
)
def test_a_damaged_file_is_not_loaded(entry, damage):
    assert jit_loader.cached()
    entry.write_bytes(damage(entry.read_bytes()))
    assert jit_loader.cached() is None


def test_a_damaged_file_is_replaced(entry):
    entry.write_bytes(os.urandom(5000))
    counts_with_numpy_until_it_is_compiled()
    assert jit_loader.cached()


@pytest.mark.parametrize("changed", ["source", "processor"])
def test_code_of_another_version_or_processor_is_not_loaded_under_any_name(
    entry, changed, monkeypatch
):
    if changed == "source":
        monkeypatch.setattr(jit_loader, "pkgutil", types.SimpleNamespace(get_data=lambda *_: b""))
    else:
        monkeypatch.setattr(jit_loader.platform, "machine", lambda: "another")
    assert jit_loader.cached() is None
    entry.rename(entry.with_name(jit_cache._name(jit_loader._key())))
    assert jit_loader.cached() is None


def test_a_processor_without_avx2_gets_code_of_its_own(entry):
    if jit_loader._processor() == "generic":  # This is one, and so the file is its own.
        assert jit_loader.cached()
        return
    env = {"NPY_DISABLE_CPU_FEATURES": "X86_V3 AVX2 FMA3", "FASTEV_KERNEL": "jit"}
    readers.python(PRELUDE + "        assert count()", env=env)
    assert len({file.read_bytes()[32:] for file in entry.parent.iterdir()}) == 2


def test_with_nowhere_to_keep_it_each_process_compiles_it(cache):
    cache.parent.touch()
    counts_with_numpy_until_it_is_compiled()


@pytest.mark.parametrize("mode", [0o020, 0o002])
@pytest.mark.parametrize("which", ["file", "directory"])
def test_nothing_that_other_users_can_write_is_loaded(entry, which, mode):
    path = entry if which == "file" else entry.parent
    assert jit_loader.cached()
    path.chmod(path.stat().st_mode | mode)
    assert jit_loader.cached() is None


def test_nothing_of_another_user_is_loaded_or_written_to(entry, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: entry.stat().st_uid + 1)
    assert jit_loader.cached() is None
    jit_cache.write(b"key", b"code")
    assert list(entry.parent.iterdir()) == [entry]


def test_eight_ranks_start_together_under_a_generous_umask(cache):
    code = """
        os.umask(0)
        ranks = []
        while len(ranks) < 8:
            if not (rank := os.fork()):
                while not count():
                    cpu._compilation.result(wait=True)
                os._exit(0)
            ranks.append(rank)
        assert [os.waitpid(rank, 0)[1] for rank in ranks] == [0] * 8
    """
    assert readers.python(PRELUDE + code).stderr == ""
    assert len(list(cache.iterdir())) == 1
    assert jit_loader.cached()


@pytest.mark.usefixtures("entry")
def test_ranks_get_equal_rows_whether_or_not_they_have_loaded_it():
    without = host_row(HostValues(VALUES), Plan(DEFAULT))
    assert Histogram.of(VALUES).sum != without[2]  # The kernels round differently.
    np.testing.assert_array_equal(host_row(HostValues(VALUES), Plan(DEFAULT)), without)


@pytest.mark.usefixtures("cache")
@pytest.mark.parametrize("fault", ["broken llvmlite", "frozen program"])
def test_a_compiler_that_cannot_run_leaves_numpy_with_one_warning(fault, tmp_path, monkeypatch):
    if fault == "frozen program":
        monkeypatch.setattr(sys, "frozen", True, raising=False)
        monkeypatch.setattr(processes, "subprocess", None)
    else:
        (tmp_path / "llvmlite.py").write_text("raise ImportError('no Python to run LLVM')")
        monkeypatch.syspath_prepend(tmp_path)

    def has_given_up():
        assert_exact(Histogram.of(VALUES), VALUES)
        return not cpu._may_load

    with pytest.warns(UserWarning, match="no Python to run.*going on with numpy") as said:
        readers.eventually(has_given_up, 120)
        has_given_up()
    assert len(said) == 1


@pytest.mark.usefixtures("entry")
def test_without_the_extra_numpy_counts_in_silence(monkeypatch):
    monkeypatch.setitem(sys.modules, "llvmlite", None)
    assert_exact(Histogram.of(VALUES), VALUES)
    assert cpu.compiled_kernel() is None
    monkeypatch.setenv("FASTEV_KERNEL", "jit")
    with pytest.raises(ImportError, match="`jit` extra"):
        Histogram.of(VALUES)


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
