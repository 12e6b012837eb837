"""Every private name of Lightning that fastev uses, and what is done without it.

`tests/integrations/test_internals.py` hides each name in turn. Nothing of Lightning is patched.
"""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fastev.runtime.diagnostics import warn
from fastev.watching import trainer_internals

if (
    TYPE_CHECKING
    or "lightning.pytorch" in sys.modules
    or ("pytorch_lightning" not in sys.modules and importlib.util.find_spec("lightning"))
):
    import lightning.pytorch as pl
    from lightning.fabric.loggers.logger import rank_zero_experiment
    from lightning.fabric.utilities import logger as utilities
    from lightning.fabric.utilities.cloud_io import get_filesystem
else:
    import pytorch_lightning as pl
    from lightning_fabric.loggers.logger import rank_zero_experiment
    from lightning_fabric.utilities import logger as utilities
    from lightning_fabric.utilities.cloud_io import get_filesystem

__all__ = ["flat_hyperparameters", "initialize", "logged_step", "pl", "rank_zero_experiment"]


def _lacks(name: str) -> str:
    return f"this version of Lightning lacks {name}"


def initialize(logger: Any, **given: Any) -> None:
    """Run the stock logger's constructor or, since that needs tensorboard, do what it would do.

    Missing: without tensorboard, the constructor raises as the stock one does.
    """
    stock = pl.loggers.TensorBoardLogger
    if importlib.util.find_spec("tensorboard"):
        stock.__init__(logger, **given)
        return
    root = os.fspath(given["save_dir"])
    state = {
        "_root_dir": root,
        "_fs": get_filesystem(root),
        "_name": given["name"] or "",
        "_version": given["version"],
        "_prefix": given["prefix"],
        "_sub_dir": None if given["sub_dir"] is None else os.fspath(given["sub_dir"]),
        "_log_graph": given["log_graph"],
    }
    codes = (getattr(vars(kind).get("__init__"), "__code__", None) for kind in stock.__mro__)
    if unknown := state.keys() - {name for code in codes if code for name in code.co_names}:
        raise ModuleNotFoundError(
            f"{_lacks(', '.join(unknown))}, so fastev's TensorBoardLogger needs tensorboard: "
            "run `pip install tensorboard`"
        )
    vars(logger).update(state, hparams={})


def flat_hyperparameters(logger: Any, params: Any) -> dict[str, Any] | None:
    """As the stock logger shows them. Missing: None, and a warning."""
    for owner, name in (
        (utilities, "_convert_params"),
        (utilities, "_flatten_dict"),
        (logger, "_sanitize_params"),
    ):
        if not hasattr(owner, name):
            warn(f"hyperparameters go only to hparams.yaml: {_lacks(name)}; try a newer fastev")
            return None
        params = getattr(owner, name)(params)
    return dict(params)


def logged_step(trainer: pl.Trainer) -> Callable[[], int]:
    """Gives the loggers' step."""
    trainer_internals.check_steps(trainer)
    return functools.partial(trainer_internals.logged_step, trainer)
