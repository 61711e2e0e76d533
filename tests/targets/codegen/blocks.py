"""Random blocks of real networks, at sizes that cut the kernels' tiles, panels and bands anywhere."""

import random

import torch
import torch.nn.functional as F
from helpers import Fn
from torch import nn

ACTIVATIONS = [nn.Identity, nn.ReLU, nn.ReLU6, nn.SiLU, nn.GELU, nn.Hardswish]


def _size(choices, most):
    """Small ones are likelier."""
    return round(most ** choices.random())


def _window(choices):
    size = choices.choice([1, 2, 3, 3, 3, 5, 7])
    return size, choices.choice([1, 1, 2, 3]), choices.randint(0, size // 2)


def _images(choices, dynamic):
    narrow = _size(choices, 70)
    wide, last = 2 * narrow + _size(choices, 100), _size(choices, 150)
    middle = choices.choice(
        [
            nn.Conv2d(wide, wide, *_window(choices), groups=wide),
            nn.Conv2d(wide, wide, 3, padding=choices.randint(0, 2)),
            nn.MaxPool2d(*_window(choices), ceil_mode=choices.random() < 0.5),
            nn.AvgPool2d(*_window(choices), choices.random() < 0.5, choices.random() < 0.5),
        ]
    )
    first, second, third = (choices.choice(ACTIVATIONS)() for _ in range(3))
    body = nn.Sequential(nn.Conv2d(narrow, wide, *_window(choices)), first, middle, second)
    is_gated, has_residual = choices.random() < 0.5, choices.random() < 0.5

    def forward(m, x):
        x = m.body(x)
        y = m.last(x * x.mean((2, 3), True).sigmoid() if is_gated else x)
        return third(y + x if has_residual else y)

    model = Fn(forward, body=body, last=nn.Conv2d(wide, wide if has_residual else last, 1))
    return model, [
        [_size(choices, 3), narrow, "n" if dynamic else choices.randint(25, 50), choices.randint(25, 60)]
    ]


def _text(choices, dynamic):
    shared, sharing, depth = _size(choices, 3), _size(choices, 3), _size(choices, 80)
    width, hidden = shared * sharing * depth, choices.choice([64 * _size(choices, 6), _size(choices, 400)])
    kind, activation = choices.choice(["plain", "causal", "mask", "cache"]), choices.choice(ACTIVATIONS)()
    batch, length, cached = _size(choices, 3), "n" if dynamic else _size(choices, 250), _size(choices, 250)

    def forward(m, x, cache):
        q, k, v = (layer(x).unflatten(-1, (-1, depth)).transpose(1, 2) for layer in (m.q, m.k, m.v))
        if kind == "cache":
            k, v = torch.cat([cache, k], 2), torch.cat([cache.sin(), v], 2)
        mask = x[:, None, None, :, 0] > 0 if kind == "mask" else None
        y = F.scaled_dot_product_attention(3 * q, k, v, mask, is_causal=kind == "causal", enable_gqa=True)
        x = x + y.transpose(1, 2).flatten(2)
        return x + m.down(activation(m.gate(x)) * m.up(x))

    sizes = {"q": width, "k": shared * depth, "v": shared * depth, "gate": hidden, "up": hidden}
    model = Fn(
        forward, down=nn.Linear(hidden, width), **{name: nn.Linear(width, n) for name, n in sizes.items()}
    )
    exact_in = choices.choice([torch.float32, torch.bfloat16, torch.float16])
    return model.to(exact_in).float(), [[batch, length, width], [batch, shared, cached, depth]]


def block(seed, dynamic=False):
    """A name, and a case. With ``dynamic``, one size is the letter n, which must be at least 25."""
    choices = random.Random(seed)
    model, shapes = choices.choice([_images, _text])(choices, dynamic)
    return " ".join(f"{seed} {model} {shapes}".split()), (model, shapes)
