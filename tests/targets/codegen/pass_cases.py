"""For each pass of the target, models on which it fires, and near misses that it must leave alone."""

import torch
import torch.nn.functional as F
from helpers import weight
from targets.codegen.together import case
from torch import nn

IMAGE = [2, 6, 9, 8]


def layers(*parts, shape=IMAGE):
    return case(nn.Sequential(*parts), shape)


def read_twice(first, second):
    return case(lambda m, x: (m.second(y := m.first(x).relu()), y), IMAGE, first=first, second=second)


def depthwise(channels, size=3, stride=1):
    return nn.Conv2d(channels, channels, size, stride, size // 2, groups=channels)


def winograd():
    def conv(*geometry, **keywords):
        return layers(nn.Conv2d(12, 20, *geometry, **keywords), shape=[2, 12, 9, 8])

    return {
        "padded": conv(3, padding=1),
        "same": conv(3, padding="same", bias=False),
        "with a residual": case(
            lambda m, x: (m.conv(x) + x).relu(), [1, 17, 7, 8], conv=nn.Conv2d(17, 17, 3, padding=1)
        ),
        "with SiLU": layers(nn.Conv2d(6, 19, 3), nn.SiLU()),
    }, {
        "strided": conv(3, (1, 2)),
        "dilated": conv(3, dilation=(2, 1)),
        "grouped": conv(3, groups=2),
        "3x2": conv((3, 2)),
        "counts the holes in a mask": case(
            lambda m, x: F.conv2d((x > 2.4).float(), m.ones) == 0,
            [2, 12, 9, 8],
            ones=torch.ones(20, 12, 3, 3),
        ),
        "one pixel": layers(nn.Conv2d(12, 20, 3), shape=[1, 12, 3, 3]),
    }


def inverted_residual():
    return {
        "ReLU6": layers(nn.Conv2d(6, 36, 1), nn.ReLU6(), depthwise(36), nn.ReLU6()),
        "SiLU, strided": layers(nn.Conv2d(6, 70, 1), nn.SiLU(), depthwise(70, 5, 2), nn.SiLU()),
        "no activation": layers(nn.Conv2d(6, 13, 2, 2, 1), depthwise(13, 7)),
        "several bands": layers(nn.Conv2d(2, 16, 1), nn.Hardswish(), depthwise(16), shape=[1, 2, 40, 90]),
    }, {
        "not wide enough": layers(nn.Conv2d(6, 11, 1), nn.ReLU(), depthwise(11)),
        "grouped first": layers(nn.Conv2d(6, 36, 1, groups=2), nn.ReLU(), depthwise(36)),
        "not depthwise": layers(nn.Conv2d(6, 12, 1), nn.ReLU(), nn.Conv2d(12, 12, 3, groups=6)),
        "two for each channel": layers(nn.Conv2d(6, 12, 1), nn.ReLU(), nn.Conv2d(12, 24, 3, groups=12)),
        "read twice": read_twice(nn.Conv2d(6, 12, 1), depthwise(12)),
    }


def conv_pool():
    return {
        "stem": layers(nn.Conv2d(3, 21, 7, 2, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1), shape=[2, 3, 21, 30]),
        "negative values": layers(nn.Conv2d(6, 16, 1), nn.Hardtanh(-9, -0.1), nn.MaxPool2d(3, 1, 1)),
        "average": layers(nn.Conv2d(6, 18, 2), nn.GELU(), nn.AvgPool2d(3, 2, 1, True, False), nn.Tanh()),
    }, {
        "not wide enough": layers(nn.Conv2d(6, 11, 1), nn.ReLU(), nn.MaxPool2d(2)),
        "softmax between": layers(nn.Conv2d(6, 12, 1), nn.Softmax(1), nn.MaxPool2d(2)),
        "read twice": read_twice(nn.Conv2d(6, 12, 1), nn.MaxPool2d(2)),
    }


def squeeze_excitation():
    def gated(conv, gate=(2, 6, 1, 1), forward=lambda m, x, gate: m.conv(x * gate)):
        return case(forward, IMAGE, gate, conv=conv)

    def block(m, x):
        return m.conv(m.squeeze(x.mean((2, 3), True)).sigmoid() * x) + x

    return {
        "block": case(block, [3, 19, 5, 4], squeeze=nn.Conv2d(19, 19, 1), conv=nn.Conv2d(19, 19, 1)),
        "strided": gated(nn.Conv2d(6, 20, 1, 2)),
        "padded": gated(nn.Conv2d(6, 5, 1, padding=1)),
        "one gate for all images": gated(nn.Conv2d(6, 5, 1), (1, 6, 1, 1)),
    }, {
        "a gate for each pixel": gated(nn.Conv2d(6, 5, 1), (2, 1, 9, 8)),
        "2x2": gated(nn.Conv2d(6, 5, 2)),
        "grouped": gated(nn.Conv2d(6, 4, 1, groups=2)),
        "read twice": gated(nn.Conv2d(6, 5, 1), forward=lambda m, x, gate: (m.conv(y := x * gate), y)),
    }


def gated_mlp():
    def halves(join, columns=128, rows=7):
        return case(lambda m, x: join(*m.both(x).chunk(2, -1)), [rows, 10], both=nn.Linear(10, columns))

    def two(m, x):
        return F.silu(m.gate(x)) * m.up(x)

    return {
        "two linears": case(two, [2, 5, 12], gate=nn.Linear(12, 192), up=nn.Linear(12, 192)),
        "second half gates": halves(lambda a, b: a * F.gelu(b)),
        "one row": halves(lambda a, b: a.relu() * b, 256, 1),
        "halves that end inside a panel": halves(lambda a, b: F.silu(a) * b, 42),
    }, {
        "a sum": halves(lambda a, b: F.silu(a) + b),
        "one half twice": halves(lambda a, b: a.tanh() * a),
        "a half is read again": halves(lambda a, b: (F.silu(a) * b, b.sin())),
    }


def rotary():
    def rotated(turn, depth=12):
        def forward(m, x, cos, sin):
            x = x.transpose(1, 2)
            return x * cos + torch.cat(turn(x[..., : depth // 2], x[..., depth // 2 :]), -1) * sin

        return case(forward, [2, 5, 3, depth], [5, depth], [5, depth])

    return {
        "heads": rotated(lambda a, b: (-b, a)),
        "wide": rotated(lambda a, b: (-b, a), 70),
    }, {
        "the other sign": rotated(lambda a, b: (b, -a)),
        "not swapped": rotated(lambda a, b: (-a, b)),
    }


def epilogue():
    def after_linear(finish, *shapes):
        def forward(m, x, y=None):
            return finish(m.layer(x), y)

        return case(forward, [2, 7, 9], *shapes, layer=nn.Linear(9, 21))

    def per_channel(m, x, y):
        return F.prelu(m.conv(x), m.slopes) * y

    return {
        "residual and clamp": after_linear(lambda x, y: (y + x).clamp(-0.5, 0.7), [2, 7, 21]),
        "clamp and residual": after_linear(lambda x, y: x.relu() + y, [2, 7, 21]),
        "transposed residual": after_linear(lambda x, y: x + y.mT, [2, 21, 7]),
        "one number for each row": after_linear(lambda x, y: y - F.gelu(x), [7, 1]),
        "through a transpose": after_linear(lambda x, y: x.transpose(0, 2).tanh() * y, [21, 1, 2]),
        "for each channel": case(
            per_channel, IMAGE, [9, 8], conv=nn.Conv2d(6, 34, 1, groups=2), slopes=weight(34)
        ),
        "batched": case(lambda m, x, y: (x @ y).sigmoid(), [3, 4, 5], [3, 5, 18]),
        "depthwise": case(lambda m, x: (m.conv(x) + x).relu(), IMAGE, conv=depthwise(6)),
        "pooling": layers(nn.MaxPool2d(2), nn.Mish()),
    }, {
        "read twice": after_linear(lambda x, _: (x.relu(), x)),
        "a reduction": after_linear(lambda x, _: x.softmax(-1)),
        "another type": after_linear(lambda x, _: x > 100),
    }


PASSES = {
    "builtin.Winograd": winograd,
    "builtin.InvertedResidual": inverted_residual,
    "builtin.ConvPool": conv_pool,
    "builtin.SqueezeExcitation": squeeze_excitation,
    "builtin.GatedMlp": gated_mlp,
    "builtin.Rotary": rotary,
    "builtin.Epilogue": epilogue,
}
