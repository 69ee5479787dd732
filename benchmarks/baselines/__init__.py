"""The originals' training steps, for whole_steps.py. Each module has `write_data`, `settings` and `baselines`."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Weights(dict[str, Tensor]):
    """A copy of a network's tensors, and plain layers that take them by name."""

    def __init__(self, network: nn.Module) -> None:
        trained = dict(network.named_parameters())
        super().__init__({k: v.clone().requires_grad_(k in trained) for k, v in network.state_dict().items()})

    def linear(self, name: str, x: Tensor) -> Tensor:
        return F.linear(x, self[f"{name}.weight"], self[f"{name}.bias"])

    def norm(self, name: str | None, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], self.get(f"{name}.weight"), self.get(f"{name}.bias"), 1e-6)

    def rms_norm(self, name: str, x: Tensor) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], self[f"{name}.weight"], 1e-6)


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """[B, N, heads, d] each, to [B, N, heads·d]."""
    return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), mask).transpose(1, 2).flatten(2)


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary positions on adjacent channel pairs."""
    even, odd = x[..., 0::2], x[..., 1::2]
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)


def sinusoids(times: Tensor, width: int) -> Tensor:
    angles = times[..., None] * 10_000 ** (-torch.arange(width // 2) / (width // 2))
    return torch.cat([angles.cos(), angles.sin()], -1)


class Baseline(ABC):
    """A bare loop: load, backward, clip each group, fused AdamW, and the average if the run keeps one."""

    def __init__(self, learn: Any, *groups: Sequence[Tensor]) -> None:
        self.config, self.feed, self.loading = learn.config, learn.dls.train.dataset, []
        self.groups = [[weight for weight in group if weight.requires_grad] for group in groups]
        self.weights = sum(self.groups, [])
        self.optimizer = torch.optim.AdamW(self.weights, 1e-5, weight_decay=self.config.weight_decay, fused=True)
        self.average = [weight.detach().clone() for weight in self.weights if self.config.ema_decay]

    @abstractmethod
    def load(self, step: int) -> tuple:
        """The arguments of `loss`, for the samples that our run has in that step."""

    @abstractmethod
    def loss(self, *batch: Any) -> Tensor: ...

    @abstractmethod
    def check(self, micro_batch: dict[str, Any], ours: Tensor) -> None:
        """Raise unless our first batch gives our loss."""

    def step(self, step: int) -> None:
        began = time.perf_counter()
        batch = self.load(step)
        self.loading.append(time.perf_counter() - began)
        self.loss(*batch).backward()
        for group in self.groups if self.config.clip_norm else ():
            nn.utils.clip_grad_norm_(group, self.config.clip_norm, foreach=True)
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.average:
            with torch.no_grad():
                torch._foreach_lerp_(self.average, self.weights, 1 - self.config.ema_decay)
