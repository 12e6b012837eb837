"""Every private name of torch that fastev uses, and what is done where it is missing."""

from __future__ import annotations

import contextlib

import torch
from torch.utils._python_dispatch import _disable_current_modes


def without_autocast() -> contextlib.AbstractContextManager[object]:
    """A block whose operations keep their dtypes."""
    return torch._C._DisableAutocast()


def without_modes() -> contextlib.AbstractContextManager[object]:
    """A block that no dispatch mode sees, so that its tensors are real."""
    return _disable_current_modes()
