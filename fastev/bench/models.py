"""The models that the benchmark trains, each on one batch."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional


class Training:
    def __init__(self, kind: str, device: str) -> None:
        torch.manual_seed(0)
        model, batch, optimizer = MODELS[kind]()
        self.model, self._batch = model.to(device), batch.to(device)
        self.optimizer = optimizer(self.model.parameters(), lr=1e-3 if kind == "GPT-2" else 1e-2)

    def step(self, *after_backward: Callable[[], None]) -> None:
        self.optimizer.zero_grad()
        output = self.model(self._batch)
        if self._batch.is_floating_point():
            loss = output.square().mean()
        else:
            loss = functional.cross_entropy(output.flatten(0, 1), self._batch.roll(-1).flatten())
        loss.backward()
        for call in after_backward:
            call()
        self.optimizer.step()


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.ln_1, self.ln_2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.ln_1(x)).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return torch.add(x, self.mlp(self.ln_2(x)))


class _GPT2(nn.Module):
    def __init__(self, words: int, length: int, width: int, depth: int) -> None:
        super().__init__()
        self.wte, self.wpe = nn.Embedding(words, width), nn.Parameter(torch.zeros(length, width))
        self.h = nn.ModuleList(_Block(width) for _ in range(depth))
        self.ln_f, self.lm_head = nn.LayerNorm(width), nn.Linear(width, words, bias=False)
        self.lm_head.weight = self.wte.weight
        nn.init.normal_(self.wte.weight, std=0.02)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.wte(tokens) + self.wpe
        for block in self.h:
            x = block(x)
        logits: torch.Tensor = self.lm_head(self.ln_f(x))
        return logits


_Made = tuple[nn.Module, torch.Tensor, Callable[..., torch.optim.Optimizer]]


def _cnn() -> _Made:
    blocks = [
        nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU())
        for _ in range(8)
    ]
    return nn.Sequential(*blocks), torch.randn(16, 32, 32, 32), torch.optim.SGD


def _gpt2() -> _Made:
    return _GPT2(4096, 128, 256, 4), torch.randint(4096, (4, 128)), torch.optim.AdamW


def _mlp() -> _Made:
    layers = nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
    return nn.Sequential(*layers), torch.randn(32, 64), torch.optim.SGD


MODELS = {"CNN": _cnn, "GPT-2": _gpt2, "MLP": _mlp}
