"""Runs Python command lines in forks of a process that has imported the slow frameworks.

Each line of input is a JSON list of programs, which run side by side. The answer is their exit
statuses. A fork ends as any interpreter does, with its exit hooks. It has imported neither fastev
nor a writer, so that a program still decides in which order those come.
"""

import gc
import importlib
import json
import os
import runpy
import signal
import sys

FRAMEWORKS = [
    "torch._dynamo",
    "transformers.trainer",
    "transformers.models.gpt2.modeling_gpt2",
    "torchmetrics",  # Most of Lightning's time.
]
UNLOADED = {"fastev", "tensorboardX", "torch.utils.tensorboard"}


def serve():
    """Returns only in a fork, with its program."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    gc.disable()
    for name in FRAMEWORKS:
        importlib.import_module(name)
    assert not UNLOADED & set(sys.modules)
    gc.freeze()
    gc.enable()
    for line in sys.stdin:
        children = []
        for program in json.loads(line):
            if not (child := os.fork()):
                answers.close()
                return program
            children.append(child)
        statuses = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
        print(json.dumps(statuses), file=answers)
    os._exit(0)


def run(arguments, cwd, env, outputs, timeout):
    signal.alarm(timeout)
    for descriptor, path in enumerate([os.devnull, *outputs]):
        os.dup2(os.open(path, os.O_RDWR | os.O_CREAT), descriptor)
    os.chdir(cwd)
    os.environ.update(env)
    sys.path[:1] = [os.getcwd(), *filter(None, env.get("PYTHONPATH", "").split(os.pathsep))]
    main = vars(sys.modules["__main__"])
    match arguments:
        case ["-m", module, *rest]:
            sys.argv[:] = ["-m", *rest]
            runpy._run_module_as_main(module)
        case ["-c", code, *rest]:
            sys.argv[:] = ["-c", *rest]
            exec(code, main)
        case [script, *_]:
            sys.argv[:], main["__file__"] = arguments, (path := os.path.abspath(script))
            sys.path[0] = os.path.dirname(path)
            with open(path, "rb") as file:
                code = compile(file.read(), path, "exec")
            exec(code, main)
