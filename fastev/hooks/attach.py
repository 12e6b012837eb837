"""Forward hooks that pickles and copies of a module leave out, and that compiled code skips."""

from __future__ import annotations

from collections.abc import Callable

from torch import nn

from fastev.torch_internals import AFTER, ALWAYS, BEFORE, WITH_KWARGS, HiddenHooks, eager_only


class Hooks(HiddenHooks):
    """A set of hooks. `traced` says whether `torch.compile` has met one of them."""

    def __init__(self) -> None:
        super().__init__()
        self.traced = False

    def before(
        self, module: nn.Module, hook: Callable[..., None], with_kwargs: bool = False
    ) -> None:
        self.add(module, eager_only(hook, self._notice), BEFORE, *[WITH_KWARGS] * with_kwargs)

    def after(
        self, module: nn.Module, hook: Callable[..., None], always_call: bool = False
    ) -> None:
        self.add(module, eager_only(hook, self._notice), AFTER, *[ALWAYS] * always_call)

    def _notice(self) -> None:
        self.traced = True
