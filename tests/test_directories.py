import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest

from fastev import unique_dir


def test_directories_are_numbered(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert [unique_dir(p) for p in ("runs/exp", "runs/exp/")] == ["runs/exp", "runs/exp_1"]
    (tmp_path / "runs/exp_2").touch()
    assert unique_dir(tmp_path / "runs/exp") == str(tmp_path / "runs/exp_3")
    assert os.path.isdir("runs/exp_3")


def test_racing_processes_get_a_directory_each(tmp_path):
    with ProcessPoolExecutor(4, get_context("spawn")) as pool:
        made = list(pool.map(unique_dir, [tmp_path / "runs" / "exp"] * 200))
    assert len(set(made)) == len(os.listdir(tmp_path / "runs")) == 200


def test_a_url_is_refused():
    with pytest.raises(ValueError, match="local directory"):
        unique_dir("memory://bucket/exp")
