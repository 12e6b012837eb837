"""A TensorBoard logger that is cheap enough to leave on.

The names in `__all__` and the modules of `fastev.integrations` are public. All else may change.
"""

from fastev.directories import unique_dir
from fastev.histogram import Histogram
from fastev.writer import SummaryWriter

__version__ = "0.1.0"

__all__ = ["Histogram", "SummaryWriter", "unique_dir"]
