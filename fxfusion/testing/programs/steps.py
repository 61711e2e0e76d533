"""Single steps that fragments share. Each writes its op in one of several spellings, or a near miss of it."""

from __future__ import annotations

from torch import nn

from fxfusion.testing.programs.builder import Builder

ACTIVATIONS = [
    "{}.relu()", "F.relu({})", "F.relu({}, inplace=True)", "F.relu6({})", "F.leaky_relu({}, 0.2)", "F.gelu({})",
    "F.gelu({}, approximate='tanh')", "F.silu({})", "F.hardswish({})", "{}.tanh()", "{}.sigmoid()",
    "F.hardtanh({}, -0.5, 1.0)", "F.hardsigmoid({})", "{}.clamp(min=0.1)", "F.leaky_relu({}, -0.5)", "F.elu({})",
]  # fmt: skip


def activation(b: Builder, x: str) -> str:
    return b.let(b.one_of(*ACTIVATIONS[:3], *ACTIVATIONS).format(x))


def channel_axis(b: Builder, x: str) -> int:
    return 1 if len(b.shape(x)) > 3 else -1


def per_channel(b: Builder, x: str, axis: int, positive: bool = False) -> str:
    shape = b.shape(x)
    axis = b.usually(axis, -1, 1) % len(shape)
    return b.weight(shape[axis], *[1] * (len(shape) - axis - 1), positive=positive)


def linear(b: Builder, x: str, outputs: int | None = None) -> str:
    inputs = b.shape(x)[-1]
    outputs = outputs or b.one_of(inputs, inputs, b.width, 1, 6)
    spelling = b.one_of("module", "functional", "functional", "matmul", "transposed")
    if spelling == "module":
        return b.let(f"{b.part(nn.Linear(inputs, outputs, bias=b.chance(0.7)))}({x})")
    if spelling == "functional":
        return b.let(f"F.linear({x}, {b.weight(outputs, inputs)}, {b.usually(b.weight(outputs), None)})")
    weight = b.weight(inputs, outputs) if spelling == "matmul" else f"{b.weight(outputs, inputs)}.t()"
    product = b.let(f"{x} @ {weight}")
    bias = b.usually(b.weight(outputs), b.weight(1), b.weight(*b.shape(product)[1:]))
    return b.let(b.usually("{} + {}", "{1} + {0}", "torch.add({}, {}, alpha=3)", "{}").format(product, bias))


def conv(b: Builder, x: str, kernel: int | None = None, plain: bool = False) -> str:
    rank, channels = len(b.shape(x)) - 2, b.shape(x)[1]
    kernel = kernel or b.one_of(1, 3)
    options = {"padding": kernel // 2}
    if plain:
        return b.let(
            f"{b.part(getattr(nn, f'Conv{rank}d')(channels, channels, kernel, bias=b.chance(0.7), **options))}({x})"
        )
    options |= b.one_of({}, {}, {}, {"groups": channels}, {"groups": 2 - channels % 2})
    options |= b.one_of(*[{}] * 5, {"stride": 2}, {"dilation": 2}, {"padding": 0})
    transposed = b.chance(0.15)
    if not transposed:
        options |= b.usually({}, {"padding_mode": "replicate"}, {"padding": "same", "stride": 1})
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{rank}d")
    return b.let(
        f"{b.part(kind(channels, b.usually(1, 2) * channels, kernel, bias=b.chance(0.7), **options))}({x})"
    )


def layer(b: Builder, x: str) -> str:
    return conv(b, x) if len(b.shape(x)) > 3 or (len(b.shape(x)) == 3 and b.chance(0.2)) else linear(b, x)


def batch_norm(b: Builder, x: str) -> str:
    kind = getattr(nn, f"BatchNorm{max(len(b.shape(x)) - 2, 1)}d")
    options = b.usually({}, {"affine": False}, {"eps": 0.1}, {"track_running_stats": False})
    return b.let(f"{b.part(kind(b.shape(x)[1], **options))}({x})")


def scaled(b: Builder, x: str) -> str:
    factor = b.one_of(
        2,
        0.25,
        b.one_of(-2.0, 3),
        *(per_channel(b, x, channel_axis(b, x), sign) for sign in (True, b.chance(0.5))),
    )
    return b.let(b.usually(b.one_of("{} * {}", "{1} * {0}"), "{} / 4", "{}.mul_({})").format(x, factor))


def shifted(b: Builder, x: str) -> str:
    shift = b.usually(per_channel(b, x, channel_axis(b, x)), 1.5)
    return b.let(b.usually("{} + {}", "{} - {}", "{1} - {0}", "torch.add({}, {}, alpha=2)").format(x, shift))


def pooled(b: Builder, x: str) -> str:
    if len(b.shape(x)) != 4:
        return x
    pools = "F.max_pool2d({}, 3, 1, 1)", "F.avg_pool2d({}, 3, 1, 1)", "F.adaptive_avg_pool2d({}, 2)"
    return b.let(b.one_of(*pools, "{}.mean((2, 3))").format(x))


def residual(b: Builder, x: str) -> str:
    return b.let(b.usually("{} + {}", "{1} + {0}", "{}.add_({})", "{} - {}", "{} * {}").format(x, b.like(x)))
