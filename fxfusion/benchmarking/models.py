"""Small models with random weights, written the ordinary way, that need no download."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from fxfusion.support.randomness import own_draws

Example = tuple[nn.Module, tuple[Tensor, ...]]


class ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(channels)
        self.conv2 = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(channels)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        out += x
        return self.relu(out)


class ResidualCNN(nn.Sequential):
    def __init__(self, widths: tuple[int, ...] = (32, 64, 128), classes: int = 10) -> None:
        super().__init__()
        for before, after in zip((3, *widths), widths):
            down = nn.Conv2d(before, after, 3, stride=2, padding=1, bias=False)
            self.extend([down, nn.BatchNorm2d(after), nn.ReLU(inplace=True), ResidualBlock(after)])
        self.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], classes)])


class TransformerBlock(nn.Module):
    """A pre-norm encoder block whose attention is written out."""

    def __init__(self, width: int = 256, heads: int = 4) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.dropout = nn.Dropout(0.1)

    def forward(self, x: Tensor) -> Tensor:
        batch, tokens, width = x.shape
        normed = self.attention_norm(x)
        query, key, value = (
            project(normed).view(batch, tokens, self.heads, -1).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        scores = query @ key.transpose(-2, -1) / math.sqrt(width // self.heads)
        attended = self.dropout(scores.softmax(-1)) @ value
        x = x + self.out(attended.transpose(1, 2).reshape(batch, tokens, width))
        return x + self.mlp(self.mlp_norm(x))


class MMoE(nn.Module):
    """A multi-gate mixture of experts: each task has a gate over the shared experts, and a tower."""

    def __init__(self, features: int = 128, width: int = 64, experts: int = 8, tasks: int = 2) -> None:
        super().__init__()
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(features, 2 * width), nn.ReLU(), nn.Linear(2 * width, width), nn.ReLU())
            for _ in range(experts)
        )
        self.gates = nn.ModuleList(nn.Linear(features, experts) for _ in range(tasks))
        self.towers = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width // 2), nn.ReLU(), nn.Linear(width // 2, 1))
            for _ in range(tasks)
        )

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        experts = torch.stack([expert(x) for expert in self.experts], dim=1)
        mixtures = [(gate(x).softmax(-1).unsqueeze(-1) * experts).sum(1) for gate in self.gates]
        return tuple(torch.sigmoid(tower(mixture)) for tower, mixture in zip(self.towers, mixtures))


@torch.no_grad()
def randomize_norms(model: nn.Module) -> nn.Module:
    """A new norm has gain 1 and shift 0, which would hide a wrong fold."""
    for layer in model.modules():
        if isinstance(layer, (nn.BatchNorm2d, nn.LayerNorm)):
            for name, tensor in layer.state_dict().items():
                if tensor.is_floating_point():
                    tensor.uniform_(*((0.5, 1.5) if name in ("weight", "running_var") else (-0.5, 0.5)))
    return model


def _example(build: Callable[[], nn.Module], *shape: int) -> Example:
    """The same weights and input every time, without disturbing the caller's random numbers."""
    with own_draws():
        return randomize_norms(build()).eval(), (torch.randn(shape),)


def cnn() -> Example:
    return _example(ResidualCNN, 1, 3, 96, 96)


def transformer() -> Example:
    return _example(TransformerBlock, 1, 64, 256)


def mmoe() -> Example:
    return _example(MMoE, 16, 128)


EMBEDDED: dict[str, Callable[[], Example]] = {"cnn": cnn, "transformer": transformer, "mmoe": mmoe}
