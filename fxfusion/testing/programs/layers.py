"""Convs and linears: with what can be folded into them, and side by side."""

from __future__ import annotations

from torch import nn

from fxfusion.testing.programs.builder import Builder, fragment
from fxfusion.testing.programs.steps import (
    ACTIVATIONS,
    activation,
    batch_norm,
    channel_axis,
    conv,
    layer,
    linear,
    pooled,
    residual,
    scaled,
    shifted,
)


@fragment("FoldBatchNorm", "OneDnnConv", "ChannelsLast", "Epilogue")
def conv_block(b: Builder) -> str | list[str]:
    x = conv(b, b.pick(b.usually(4, 3, 5)))
    for step, probability in ((batch_norm, 0.6), (residual, 0.4), (activation, 0.7), (pooled, 0.2)):
        x = step(b, x) if b.chance(probability) else x
    return x


@fragment("Winograd", "InvertedResidual", "ConvPool", "SqueezeExcitation")
def widening_block(b: Builder) -> str | list[str]:
    channels = b.shape(x := b.pick(4))[1]
    wide, kernel = b.usually(2, 1) * channels, b.one_of(1, 3)
    x = b.let(f"{b.part(nn.Conv2d(channels, wide, kernel, padding=kernel // 2))}({x})")
    x = activation(b, x) if b.chance(0.8) else x
    if b.chance(0.4):
        return pooled(b, x)
    x = b.let(f"{b.part(nn.Conv2d(wide, wide, 3, b.one_of(1, 2), 1, groups=b.usually(wide, 1)))}({x})")
    if b.chance(0.6):
        x = b.let(f"{x} * {x}.mean({b.usually((2, 3), 1, 3)}, keepdim=True).sigmoid()")
    return b.let(f"{b.part(nn.Conv2d(wide, channels, 1))}({x})")


@fragment("MatMulToLinear", "MklLinear")
def linear_block(b: Builder) -> str | list[str]:
    x = linear(b, b.pick(2, 3))
    for step, probability in ((batch_norm, 0.3), (activation, 0.5), (residual, 0.4)):
        x = step(b, x) if b.chance(probability) else x
    return x


@fragment("FoldScale")
def scale_after_layer(b: Builder) -> str | list[str]:
    x = layer(b, source := b.pick())
    if b.chance(0.3):
        x = b.let(f"{x} + {layer(b, source)}")
    for _ in range(b.one_of(0, 1, 2)):
        x = b.one_of(shifted, activation, activation, pooled)(b, x)
    return b.one_of(scaled, scaled, shifted)(b, x)


@fragment("FoldScale")
def scale_before_layer(b: Builder) -> str | list[str]:
    x = b.one_of(scaled, scaled, scaled, shifted, batch_norm)(b, b.pick())
    for _ in range(b.one_of(0, 0, 1, 2)):
        x = b.one_of(shifted, activation, pooled)(b, x)
    return [layer(b, x) for _ in range(b.one_of(1, 1, 2))]


@fragment("FoldPadding")
def padded_conv(b: Builder) -> str | list[str]:
    widths = b.one_of(
        (1, 1, 1, 1), (1, 1, 1, 1), (1, 1), (0, 1, 0, 1), (2, 2, 1, 1), (-1, -1, 1, 1), (1,) * 6
    )
    options = b.usually("", ", value=1.0", ", mode='replicate'")
    return conv(b, b.let(f"F.pad({b.pick(4)}, {widths}{options})"))


@fragment("FoldNormAffine")
def norm_before_linears(b: Builder) -> str | list[str]:
    x = b.pick(2, 3)
    shape = b.usually(b.shape(x)[-1:], b.shape(x)[1:])
    norm = b.let(f"{b.part(b.one_of(nn.LayerNorm, nn.RMSNorm)(shape, eps=1e-3))}({x})")
    return [linear(b, norm) for _ in range(b.one_of(1, 2, 3))]


@fragment("MergeLinears")
def siblings(b: Builder) -> str | list[str]:
    x, kernel = b.pick(2, 3, 4), b.one_of(1, 3)
    outputs = b.one_of(None, b.width)
    results = [
        conv(b, x, kernel, plain=b.chance(0.8)) if len(b.shape(x)) == 4 else linear(b, x, outputs)
        for _ in range(b.one_of(2, 3))
    ]
    if b.chance(0.5):
        spelling = b.one_of(*ACTIVATIONS)
        results = [b.let(b.usually(spelling, "{}.sin()").format(result)) for result in results]
    return b.let(f"torch.cat([{', '.join(results)}], {channel_axis(b, x)})") if b.chance(0.3) else results


@fragment("BatchLinears")
def experts(b: Builder) -> str | list[str]:
    x, spelling = b.pick(2, 2, 3), b.one_of(*ACTIVATIONS)
    shared, depth, results = b.chance(0.6), b.one_of(1, 2, 2), []
    for _ in range(b.one_of(2, 3, 4)):
        hidden = x if shared else b.like(x)
        for _ in range(depth):
            expert = b.part(nn.Linear(b.shape(hidden)[-1], b.width, bias=b.usually(True, False)))
            hidden = b.let(b.usually(spelling, "{}.sin()").format(b.let(f"{expert}({hidden})")))
        results.append(hidden)
    joined = f"torch.{b.usually('stack', 'cat')}([{', '.join(results)}], {b.one_of(1, -1)})"
    return b.let(joined) if b.chance(0.6) else results


@fragment("LinearsAsConvs")
def wide_block(b: Builder) -> str | list[str]:
    """A feed-forward block or experts, in the widths that ONNX Runtime's blocked convs take."""
    x, spelling = linear(b, b.pick(2, 3), b.usually(16, 24)), b.one_of(*ACTIVATIONS)
    count, results = b.one_of(1, 1, 3), []
    for _ in range(count):
        hidden = x
        for width in (1024 if count == 1 else 32, *[16] * b.one_of(1, 2)):
            hidden = b.let(spelling.format(linear(b, hidden, width)))
        results.append(hidden)
    return b.let(f"torch.stack([{', '.join(results)}], 1)") if count > 1 else results


@fragment("SliceEarly")
def one_token(b: Builder) -> str | list[str]:
    x = b.pick(3)
    y = b.let(f"F.layer_norm({x}, {b.shape(x)[b.usually(-1, -2) :]})") if b.chance(0.5) else x
    y = linear(b, activation(b, linear(b, y)), b.shape(x)[-1])
    y = b.let(f"{y} + {b.usually(x, b.weight(*b.shape(x)[1:]), f'{y}.mean(1, keepdim=True)')}")
    return b.let(y + b.usually(b.one_of("[:, 0]", "[:, -1]", "[:, -2:]", "[:, ::2]"), "[..., 0]", "[:1]"))


@fragment("OnePixelConv")
def squeeze_and_excite(b: Builder) -> str | list[str]:
    x = b.pick(4)
    gate = conv(b, activation(b, conv(b, b.let(f"{x}.mean((2, 3), keepdim=True)"), 1)), 1)
    return b.let(f"{x} * {gate}.sigmoid()")


@fragment("OneDnnLinear")
def wide_linear(b: Builder) -> str | list[str]:
    """Only a large linear is lowered."""
    x = linear(b, activation(b, linear(b, b.pick(2, 3), 512)), 512)
    for step in b.one_of([], [activation], [residual], [residual, activation]):
        x = step(b, x)
    return linear(b, x, b.width) if b.chance(0.7) else x


@fragment("UnflattenLinear")
def flattened_linear(b: Builder) -> str | list[str]:
    x = b.pick(3)
    _, tokens, width = b.shape(x)
    # One line, since the rows in between have no batch axis.
    rows = f"{b.usually(x, f'{x}.mT')}.reshape(-1, {width})"
    return b.let(f"F.linear({rows}, {b.weight(6, width)}, {b.weight(6)}).view(-1, {tokens}, 6)")


@fragment("MatMulAdd")
def product_plus_addend(b: Builder) -> str | list[str]:
    x = b.pick(2)
    product = b.let(f"{x} @ {b.weight(b.shape(x)[1], b.width)}")
    return b.let(f"{product} + {b.like(product) if b.chance(0.5) else b.weight(b.width)}")


@fragment("FoldBias")
def bias_after_layer(b: Builder) -> str | list[str]:
    return shifted(b, layer(b, b.pick()))


@fragment("SumOfChannels", "MeanOfRows", "MeanOfPixels")
def sum_after_layer(b: Builder) -> str | list[str]:
    x = b.pick(3, 4)
    is_image = len(b.shape(x)) == 4
    wide = b.one_of(nn.Conv2d, nn.ConvTranspose2d)(b.shape(x)[1], 16, 3, b.one_of(1, 2), b.one_of(1, 2))
    y = b.let(f"{b.part(wide)}({x})") if is_image else linear(b, x, 16)
    axes = b.one_of(1, (2, 3), (1, 2, 3), 2) if is_image else b.one_of(1, 1, -1, (1, 2))
    return b.let(f"{y}.{b.one_of('sum', 'mean')}({axes}, keepdim={b.chance(0.5)})")


@fragment("PoolBeforeConv")
def transition(b: Builder) -> str | list[str]:
    x = b.pick(4)
    y = b.let(f"{b.part(nn.Conv2d(b.shape(x)[1], 8, 1, padding=b.usually(0, 1)))}({x})")
    return b.let(f"F.avg_pool2d({y}, 2, padding={b.usually(0, 1)}, ceil_mode={b.chance(0.5)})")


@fragment("MergeConvs")
def sibling_convs(b: Builder) -> str | list[str]:
    x, kernel = b.pick(3, 4, 4), b.one_of(1, 3)
    results = [conv(b, x, kernel, plain=b.chance(0.8)) for _ in range(b.one_of(2, 3))]
    results = [activation(b, result) for result in results] if b.chance(0.5) else results
    return b.let(f"torch.cat([{', '.join(results)}], 1)") if b.chance(0.3) else results
