"""Running a few lines against a writer in a process of their own."""

import textwrap

from tests import readers

PRELUDE = f"""
import os, signal, sys, threading, time
sys.path.insert(0, {str(readers.ROOT)!r})
import numpy as np
from fastev import SummaryWriter
from tests.pipeline.faults import *

def log(writer, steps, tag="a"):
    for step in steps:
        writer.add_scalar(tag, float(step), step)
"""


def source(*parts):
    return PRELUDE + "\n".join(map(textwrap.dedent, parts))


def script(run, *parts, **options):
    return readers.python(source(*parts), run, **options)


def steps(run, tag="a"):
    return [step for step, _ in readers.values(run).get(tag, [])]
