"""`fastev run`: run a script or module as Python would, with fastev installed."""

from __future__ import annotations

import builtins
import os
import pkgutil
import runpy
import sys
from importlib.machinery import SourceFileLoader, SourcelessFileLoader
from types import ModuleType
from typing import NoReturn

from fastev.integrations._autowatch import watch_everything
from fastev.integrations._standin import install

_EVERY = 100
_USAGE = """\
usage: fastev run [--watch] [--every N] SCRIPT [ARGS ...]
       fastev run [--watch] [--every N] -m MODULE [ARGS ...]

Runs the program with fastev in place of the SummaryWriter of torch and of tensorboardX.

  --watch    also watch the PyTorch models that it trains, and print what goes wrong
  --every N  with --watch, log histograms at every Nth step (default: 100)"""


def run(argv: list[str], watch: bool = False, every: int | None = None) -> None:
    """Run what `argv` names. Its exceptions pass through, `SystemExit` included."""
    match argv:
        case ["-h" | "--help", *_]:
            print(_USAGE)
        case ["--watch", *rest]:
            run(rest, True, every)
        case [option, *rest] if option.startswith("--every="):
            run([*option.split("=", 1), *rest], watch, every)
        case ["--every", number, *rest]:
            if not (number.isdecimal() and len(number) < 19 and int(number)):
                _refuse(f"fastev run: --every takes a positive whole number, not {number!r}")
            run(rest, watch, int(number))
        case _ if every and not watch:
            _refuse("fastev run: --every needs --watch, and both go before the program")
        case ["-m", module, *arguments]:
            _run_module(module, arguments, watch and (every or _EVERY))
        case ["--", script, *arguments]:
            _run_script(script, arguments, watch and (every or _EVERY))
        case [script, *arguments] if not script.startswith("-"):
            run(["--", *argv], watch, every)
        case _:
            _refuse(_USAGE)


def _refuse(message: str) -> NoReturn:
    print(message, file=sys.stderr)
    raise SystemExit(2)


def _begin(argv: list[str], every: int) -> ModuleType:
    """A fresh `__main__` that stays. `runpy.run_path` would take it from threads and exit hooks.

    With an `every` of 0, nothing is watched.
    """
    install()
    if every:
        watch_everything(every)
    sys.argv[:] = argv
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    return main


def _run_module(module: str, arguments: list[str], every: int) -> None:
    _begin(["-m", *arguments], every)
    runpy._run_module_as_main(module)  # type: ignore[attr-defined]


def _run_script(script: str, arguments: list[str], every: int) -> None:
    if not os.path.exists(script):
        _refuse(f"fastev run: there is no file {script!r}; for a module, use -m")
    path = os.path.join(os.getcwd(), script)
    main = _begin([script, *arguments], every)
    automatic_entries = 0 if getattr(sys.flags, "safe_path", sys.flags.isolated) else 1
    if pkgutil.get_importer(path) is not None:  # A directory or a zip file.
        sys.path[:automatic_entries] = [path]
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
        return
    if automatic_entries:
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    if path.endswith(".pyc"):
        compiled = SourcelessFileLoader("__main__", path)
        main.__loader__, code = compiled, compiled.get_code("__main__")
    else:
        source = SourceFileLoader("__main__", path)
        main.__loader__, code = source, source.source_to_code(source.get_data(path), path)
    assert code is not None
    vars(main).update(__file__=path, __cached__=None)
    exec(code, vars(main))
