"""Forward hooks that pickles and copies of a module leave out, and that compiled code skips."""

from __future__ import annotations

from collections.abc import Callable

from torch import nn

from fastev.torch_internals import HiddenHooks, eager_only


class Hooks(HiddenHooks):
    """A set of hooks. `traced` says whether `torch.compile` has met one of them."""

    def __init__(self) -> None:
        super().__init__()
        self.traced = False

    def before(self, module: nn.Module, hook: Callable[..., None], **options: bool) -> None:
        self.add(module.register_forward_pre_hook(eager_only(hook, self._notice), **options))

    def after(self, module: nn.Module, hook: Callable[..., None], **options: bool) -> None:
        self.add(module.register_forward_hook(eager_only(hook, self._notice), **options))

    def _notice(self) -> None:
        self.traced = True
