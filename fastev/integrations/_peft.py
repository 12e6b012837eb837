"""What to watch of a model that PEFT has given adapters."""

from __future__ import annotations

import sys

from torch import nn

from fastev.watching.selection import Selection


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside PEFT's wrappers, unless they hold parameters too, such as a prompt's."""
    peft = sys.modules.get("peft.peft_model")
    if peft and isinstance(model, peft.PeftModel):
        inner: nn.Module = model.get_base_model()
        if set(map(id, model.parameters())) <= set(map(id, inner.parameters())):
            return inner
    return model


def default_weights(model: nn.Module) -> Selection:
    """Beside adapters, the frozen base is left out."""
    adapted = any(hasattr(module, "peft_config") for module in model.modules())
    return _is_trainable if adapted else True


def _is_trainable(name: str, parameter: nn.Parameter) -> bool:
    return parameter.requires_grad
