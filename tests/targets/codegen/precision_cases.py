"""Calls for the kernels in int8 and bfloat16. Eager runs the ops' own bodies."""

import torch
import torch.nn.functional as F
from targets.codegen.together import case

from fxfusion.targets.codegen.precision.layers import our

KINDS = "tame", "wild", "bfloat16"


def weights(kind, *shape):
    """With inputs of 255, tame ones just fill a 16-bit sum of eight, and wild ones overflow a sum of two."""
    parts = {"bias": torch.randn(shape[0]), "scales": torch.rand(shape[0]) / 1e4}
    if kind == "bfloat16":
        return parts | {"w": torch.randn(shape).bfloat16(), "scales": None}
    limit = 16 if kind == "tame" else 64
    w = torch.randint(-limit, limit + 1, shape, dtype=torch.int8)
    w[0, : shape[1] // 2], w[-1, shape[1] // 2 :] = (16, -16) if kind == "tame" else (127, -128)
    return parts | {"w": w}


def narrowed(kind, x, zero):
    """A third of the numbers are clipped at 255."""
    return (our.to_bfloat16(x), 0) if kind == "bfloat16" else (our.quantize(x, 256.0, zero, 0, 255), zero)


def linear(kind, rows, depth, columns, zero=0):
    def forward(m, x):
        q, own_zero = narrowed(kind, x, zero)
        return our.quantized_linear(q, m.w, m.bias, m.scales, own_zero)

    return case(forward, [rows, depth], **weights(kind, columns, depth))


def by_rows(kind, *shape):
    def forward(m, x):
        q, steps, lows = our.quantize_rows(x)
        return F.gelu(our.quantized_linear(q, m.w, m.bias, m.scales, 0, steps, lows))

    return case(forward, list(shape), **weights(kind, 37, shape[-1]))


def only_weights(rows, depth):
    parts = weights("wild", 37, depth)
    return case(lambda m, x: our.quantized_linear(x, m.w, m.bias, m.scales), [rows, depth], **parts)


def blocks_of(bits, columns, depth):
    """Every code occurs, and the first column has the extreme ones."""
    codes = torch.randint(256, (columns, depth // 32, 4 * bits), dtype=torch.uint8)
    codes[0, 0], codes[0, -1] = 0, 255
    scales = (torch.randn(columns, depth // 32, 1) / 2**bits).bfloat16()
    return torch.cat([scales.view(torch.uint8), codes], -1)


def in_groups(bits, rows, depth, columns, then=lambda y: y):
    def forward(m, x):
        return then(our.grouped_linear(x, m.blocks, m.factors, m.bias))

    x = torch.randn(rows, depth) * torch.rand(rows, depth // 32).repeat_interleave(32, 1)
    x[0, :32], x[-1, -32:] = 3.0, 0.0
    parts = {"factors": torch.rand(depth) + 0.5, "bias": torch.randn(columns)}
    return case(forward, x, blocks=blocks_of(bits, columns, depth), **parts)


def table(bits, is_tied):
    def forward(m, ids, x):
        rows = our.grouped_embedding(m.blocks, ids)
        return (rows, our.grouped_linear(x, m.blocks, m.ones, None)) if is_tied else rows

    return case(
        forward,
        torch.randperm(150).view(2, 75),
        [3, 96],
        blocks=blocks_of(bits, 150, 96),
        ones=torch.ones(96),
    )


def products_in_groups():
    cases = {}
    for bits in (4, 8):
        sizes = (1, 37), (2, 16), (3, 21), (8, 64), (61, 150)
        cases |= {f"int{bits}, {rows} rows": in_groups(bits, rows, 96, columns) for rows, columns in sizes}
        cases |= {
            f"int{bits}, several chunks": in_groups(bits, 5, 9024, 70, then=F.gelu),
            f"int{bits} table": table(bits, False),
            f"int{bits} tied table": table(bits, True),
        }
    return cases


def conv(kind, channels, kernel, zero, stride=1, padding=1, dilation=1, then=lambda y: y):
    def forward(m, x):
        q, own_zero = narrowed(kind, x, zero)
        window = [[each] * 2 for each in (stride, padding, dilation)]
        return then(our.quantized_conv2d(q, m.w, m.bias, m.scales, own_zero, *window))

    return case(forward, [2, channels, 9, 11], **weights(kind, 21, channels, kernel, kernel))


def after_a_kernel(kind, layer, *shape):
    """The kernel in front makes the narrow copy. Its results are exact, so that no rounding can differ."""

    def forward(m, x):
        y = layer(x.round(), m.first).relu()
        q, zero = (our.to_bfloat16(y * 1), 0) if kind == "bfloat16" else (our.quantize(y, 0.5, 3, 2, 9), 3)
        return our.quantized_conv2d(q, m.w, m.bias, m.scales, zero, [1, 1], [1, 1], [1, 1]), y

    first = torch.randint(-2, 3, shape).float()
    return case(forward, [2, 19, 5, 6], first=first, **weights(kind, 9, 19, 3, 3))


def narrow_products():
    cases = {f"only weights, {rows} rows": only_weights(rows, 19) for rows in (1, 5)}
    cases["only weights, several chunks"] = only_weights(3, 4201)
    for kind in KINDS:
        cases |= {f"{kind}, {rows} rows": linear(kind, rows, 19, 37, zero=rows) for rows in (1, 3, 8, 61)}
        cases |= {f"{kind}, several chunks": linear(kind, 5, 9000, 33, zero=128)}
        cases |= {
            f"{kind} conv": conv(kind, 32, 3, 0, then=F.relu),
            f"{kind} conv, padded with its zero": conv(kind, 19, 3, 77, stride=2, padding=2, dilation=2),
            f"{kind} conv of one tap": conv(kind, 16, 1, 5, padding=0),
            f"{kind} stem": conv(kind, 3, 7, 120, 2, 3, then=lambda y: F.max_pool2d(y.relu(), 3, 2, 1)),
            f"{kind} after a conv": after_a_kernel(kind, F.conv2d, 19, 19, 1, 1),
            f"{kind} after a depthwise conv": after_a_kernel(
                kind, lambda x, w: F.conv2d(x, w, groups=19), 19, 1, 3, 3
            ),
        }
    cases |= {f"{kind}, by rows": by_rows(kind, 2, 7, 45) for kind in KINDS[:2]}
    return cases | products_in_groups() | {"by rows, several chunks": by_rows("tame", 3, 9000)}
