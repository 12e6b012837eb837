"""`python -m fastev run`, beside `python` on the same program."""

import py_compile
import textwrap
import zipapp

import pytest

from tests.integrations.programs import launch, launch_without_tensorboard, torchrun, written_by
from tests.readers import ROOT, scalars

PROGRAM = """\
# coding: latin-1
import atexit, os, pickle, sys

class Mine: ...

print(__name__, __file__, sys.argv, sys.path[:2], __spec__ and __spec__.name, __package__, "\xe9")
print(sorted(globals()), type(__loader__).__name__, "torch" in sys.modules)
atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Mine()))) is Mine))
sys.exit(7)
"""
ARGUMENTS = ["--help", "-m", "two words", "", "--", "-h"]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    root = tmp_path_factory.mktemp("project")
    (root / "app").mkdir()
    for name in ("train.py", "__main__.py"):
        (root / "app" / name).write_text(PROGRAM, encoding="latin-1")
    (root / "link.py").symlink_to(root / "app" / "train.py")
    zipapp.create_archive(root / "app", root / "app.pyz")
    py_compile.compile(root / "app" / "train.py", root / "train.pyc")
    return root


@pytest.mark.parametrize(
    "program", ["app/train.py", "link.py", "train.pyc", "app", "app.pyz", "-m app.train", "-m app"]
)
def test_a_program_sees_what_python_would_show_it(project, program):
    command = [*program.split(), *ARGUMENTS]
    plain = launch(*command, cwd=project, check=False)
    ours = launch("-m", "fastev", "run", *command, cwd=project, check=False)
    assert plain.returncode == 7
    assert (ours.returncode, ours.stdout, ours.stderr) == (7, plain.stdout, "")


@pytest.mark.parametrize("ending", ["raise KeyError('mine')", "raise KeyboardInterrupt", "1 +"])
def test_a_failure_ends_it_as_under_python(tmp_path, ending):
    (tmp_path / "train.py").write_text(ending)
    plain = launch("train.py", cwd=tmp_path, check=False)
    ours = launch("-m", "fastev", "run", "train.py", cwd=tmp_path, check=False)
    assert ours.returncode == plain.returncode != 0
    assert ours.stderr.splitlines()[-2:] == plain.stderr.splitlines()[-2:]


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ([], 2, "usage:"),
        (["-m"], 2, "usage:"),
        (["--watch"], 2, "usage:"),
        (["--watch", "--every=0", "a.py"], 2, "a positive whole number, not '0'"),
        (["--every", "5", "a.py"], 2, "--every needs --watch"),
        (["absent.py"], 2, "no file 'absent.py'"),
        (["-m", "absent"], 1, "No module named absent"),
    ],
)
def test_a_wrong_command_line_is_explained(tmp_path, arguments, code, message):
    done = launch("-m", "fastev", "run", *arguments, cwd=tmp_path, check=False)
    assert done.returncode == code
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_spawned_children_get_fastev_too(tmp_path):
    script = """
        import multiprocessing
        from tensorboardX import SummaryWriter

        class Mine(SummaryWriter): ...

        def child():
            import fastev
            print(issubclass(Mine, fastev.SummaryWriter))

        if __name__ == "__main__":
            process = multiprocessing.get_context("spawn").Process(target=child)
            process.start()
            process.join()
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(script))
    done = launch_without_tensorboard("-m", "fastev", "run", "train.py", cwd=tmp_path)
    assert done.stdout == "True\n"


def test_under_torchrun(tmp_path):
    script = ROOT / "tests/integrations/scripts/two_ranks.py"
    torchrun("-m", "fastev", "run", script, "--out", "runs", cwd=tmp_path)
    for rank in (0, 1):
        assert written_by(tmp_path / "runs" / str(rank)) == {"fastev"}
        assert scalars(tmp_path / "runs" / str(rank)) == {"sum": [(rank, 3.0)]}
