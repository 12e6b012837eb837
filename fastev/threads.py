"""fastev's own threads."""

import sys
import threading
from collections.abc import Callable

_PREFIX = "fastev-"


def start_thread(
    name: str, target: Callable[..., object], *args: object
) -> threading.Thread | None:
    """Start a daemon thread, or return None where Python cannot, as while it shuts down."""
    if sys.is_finalizing():
        return None
    thread = threading.Thread(target=target, args=args, name=_PREFIX + name, daemon=True)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread


def on_own_thread() -> bool:
    """Whether this is one of our threads, where finalizers can run too and must not wait."""
    return threading.current_thread().name.startswith(_PREFIX)
