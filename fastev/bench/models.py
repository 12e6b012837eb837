"""The models that the benchmark trains, each on one batch."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional

Setup = tuple[nn.Module, torch.Tensor, Callable[..., torch.optim.Optimizer]]
"""A model, its batch, and what makes its optimizer from its parameters."""

_SGD = functools.partial(torch.optim.SGD, lr=1e-2)


class Training:
    def __init__(self, make: Callable[[], Setup], device: str, autocast: bool = False) -> None:
        torch.manual_seed(0)
        with torch.device(device):
            self.model, self._batch, optimizer = make()
        self.optimizer = optimizer(self.model.parameters())
        self._precision: contextlib.AbstractContextManager[object] = (
            torch.autocast(device, torch.bfloat16) if autocast else contextlib.nullcontext()
        )

    def step(self, *after_backward: Callable[[], None]) -> None:
        self.optimizer.zero_grad()
        with self._precision:
            output = self.model(self._batch)
            if self._batch.is_floating_point():
                loss = output.square().mean()
            else:
                targets = self._batch.roll(-1).flatten()
                loss = functional.cross_entropy(output.flatten(0, 1), targets)
        loss.backward()
        for call in after_backward:
            call()
        self.optimizer.step()


class _Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.split = 3, heads, -1
        self.ln_1, self.ln_2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.ln_1(x)).unflatten(2, self.split).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return torch.add(x, self.mlp(self.ln_2(x)))


class _GPT2(nn.Module):
    def __init__(self, words: int, length: int, width: int, depth: int, heads: int) -> None:
        super().__init__()
        self.wte, self.wpe = nn.Embedding(words, width), nn.Parameter(torch.zeros(length, width))
        self.h = nn.ModuleList(_Block(width, heads) for _ in range(depth))
        self.ln_f, self.lm_head = nn.LayerNorm(width), nn.Linear(width, words, bias=False)
        self.lm_head.weight = self.wte.weight
        nn.init.normal_(self.wte.weight, std=0.02)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.wte(tokens) + self.wpe
        for block in self.h:
            x = block(x)
        logits: torch.Tensor = self.lm_head(self.ln_f(x))
        return logits


def cnn() -> Setup:
    blocks = [
        nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU())
        for _ in range(8)
    ]
    return nn.Sequential(*blocks), torch.randn(16, 32, 32, 32), _SGD


def gpt2(words: int, width: int, depth: int, heads: int, batch: tuple[int, int]) -> Setup:
    model = _GPT2(words, batch[1], width, depth, heads)
    return model, torch.randint(words, batch), functools.partial(torch.optim.AdamW, lr=1e-3)


def small_gpt2() -> Setup:
    return gpt2(4096, 256, 4, 4, (4, 128))


def narrow_gpt2() -> Setup:
    """GPT-2's 12 layers and 148 parameters, with 1/16 of its width and vocabulary, on 8 tokens.

    Its step is nearly all calls, like that of a loop that launches bound.
    """
    return gpt2(50257 // 16, 768 // 16, 12, 12, (1, 8))


def mlp() -> Setup:
    layers = nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
    return nn.Sequential(*layers), torch.randn(32, 64), _SGD
