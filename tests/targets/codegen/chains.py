"""Random chains of views, pointwise ops, reductions and kernels, which aim at the index arithmetic of loops."""

import math
import random
from contextlib import contextmanager
from unittest import mock

import torch
import torch.nn.functional as F
from helpers import Fn

from fxfusion.targets.codegen.blueprint import Blueprint

# x is the latest value and y an earlier one. a and b are axes of x, and n is from 1 to 4.
STEPS = [
    "x.transpose({a}, {b})", "x.movedim({a}, {b})", "x.flatten({a}, {b})", "x.reshape(-1, {n})", "x.flatten()",
    "x.unflatten({a}, ({n}, -1))", "x.unflatten({a}, (-1, {n}))", "x.reshape(x.shape[::-1])", "x.unsqueeze({a})",
    "x.reshape(x.shape[{a}], -1)", "x.flip({a})", "x.roll({n}, {a})", "x.select({a}, -{n})", "x.clone()",
    "x.narrow({a}, 1, x.shape[{a}] - 1)", "x[..., {n}:]", "x[..., ::{n}]", "x[:{n}]", "x[-{n}:]",
    "x.chunk(2, {a})[1]", "x.repeat_interleave({n}, {a})", "x.repeat({n}, *[1] * (x.ndim - 1))",
    "x[..., None].expand(*x.shape, {n})", "torch.cat([x, y], {a})", "torch.cat([-x, x.flip({b}), x], {a})",
    "torch.cat([x.flatten(), y.flatten()])", "torch.stack([x, x.sin()], {a})", "torch.stack([x, -x], -1)",
    "F.pad(x, ({n}, 1))", "F.pad(x, (1, -1, {n}, 0), value=2.0)", "F.pad(x, (1, {n}), 'reflect')",
    "F.pad(x, ({n}, 2), 'replicate')", "x.index_select({a}, torch.tensor([1, 0, 1]))", "x.tril({n} - 2)",
    "x.gather({a}, (x > 0.3).long())", "x + y", "x * y", "y - x", "x + y", "x.relu()", "x.tanh()", "x.clamp(-1, 1)",
    "torch.where(x > y, x, 0.5)", "x + x.transpose({a}, {b})", "x + x.flip({a})", "x * x.roll(1, {a})",
    "x.sum({a})", "x.amax({a}, True)", "x - x.mean({a}, True)", "x.mean(({a}, {b}))", "x.softmax({a})",
    "x.cumsum({a})", "F.rms_norm(x, x.shape[-1:], eps=0.1)", "F.glu(x, {a})",
    *[
        "F.linear(x, {w}({n} * 16, x.shape[-1]))", "F.linear(x, {w}(x.shape[-1], x.shape[-1]))", "x @ y.mT",
        "F.conv2d(x, {w}({n} * 3, x.shape[-3], 3, 3), padding=1)", "F.conv2d(x, {w}({n}, x.shape[-3], 1, 1))",
        "F.conv2d(x, {w}(x.shape[-3], 1, 3, 3), padding=1, groups=x.shape[-3])", "F.max_pool2d(x, 3, 1, 1)",
        "F.conv1d(x, {w}(x.shape[-2], x.shape[-2], 3), padding=1)", "F.avg_pool2d(x, 2, ceil_mode=True)",
        "F.scaled_dot_product_attention(x, y, y)",
    ] * 2,
]  # fmt: skip


def chain(seed, dynamic=False):
    """Its source, and a case. With ``dynamic``, the first size is the letter n, of which the example is 6."""
    choices, weights = random.Random(seed), {}
    shape = [6, *(choices.choice([1, 2, 3, 4, 4, 8, 9, 12]) for _ in range(choices.randint(1, 3)))]
    values, lines = [torch.randn(shape)], []

    def weight(name):
        return lambda *sizes: weights.setdefault(name, torch.randn(sizes) / math.prod(sizes[1:]) ** 0.5)

    for _ in range(choices.randint(4, 20)):
        x, earlier, name = values[-1], choices.randrange(len(values)), f"w{len(lines)}"
        axes = {axis: choices.randrange(x.ndim) for axis in "ab"}
        line = choices.choice(STEPS).format(**axes, n=choices.randint(1, 4), w="w")
        weights.pop(name, None)
        try:
            value = eval(line, {"torch": torch, "F": F, "x": x, "y": values[earlier], "w": weight(name)})
        except (RuntimeError, IndexError, ValueError, NotImplementedError):
            continue
        if 1 <= value.ndim <= 4 and 0 < value.numel() < 20_000:
            values.append(value)
            lines.append((line, earlier))
    returned = [-1, choices.randrange(len(values))][: choices.randint(1, 2)]

    def forward(m, x):
        made = [x * 2]
        for place, (line, earlier) in enumerate(lines):
            scope = {"torch": torch, "F": F, "x": made[-1], "y": made[earlier]}
            made.append(eval(line, scope | {"w": lambda *_, place=place: getattr(m, f"w{place}")}))
        return [made[place] for place in returned]

    source = f"{seed} {shape} {'; '.join(f'{line} [y={earlier}]' for line, earlier in lines)} {returned}"
    return source, (Fn(forward, **weights), [["n", *shape[1:]] if dynamic else shape])


@contextmanager
def grouped_at_random(seed):
    """Runs of calls count as the groups of ``match.fuse()``, as a user's pass might make them."""
    choices, original = random.Random(seed), Blueprint.of

    def of(region):
        blueprint, constants = original(region)
        group = 0
        for name in blueprint.sources:
            blueprint.groups[name] = group = group + (choices.random() < 0.1)
        return blueprint, constants

    with mock.patch.object(Blueprint, "of", of):
        yield
