"""Sizes, strides and values at which a rewrite or a kernel that is usually right goes wrong."""

from __future__ import annotations

import torch
from torch import nn

from fxfusion.testing.programs.builder import Builder, hazard
from fxfusion.testing.programs.steps import activation, batch_norm, conv, linear, pooled

NAN_TESTS = [
    "torch.where({0} != {0}, -1.0, {0})", "torch.where({0} == {0}, {0}, 7.0)", "{0}.masked_fill({0}.isnan(), 3.0)",
    "{0}.nan_to_num(-2.0)", "{0}.nan_to_num()", "{0}.isfinite()", "{0}.isnan().sum(1)", "{0} >= -1e4",
    "torch.where({0} < 1e4, {0}, 5.0)", "torch.fmax({0}, {0}.new_full((), -9.0)).nan_to_num(4.0)", "{0}.nansum(-1)",
]  # fmt: skip


@hazard
def squeezed_batch(b: Builder) -> str | list[str]:
    """The rank of the squeezed value depends on whether the batch is 1."""
    b.program.dynamic = True
    b.program.traced &= b.chance(0.6)
    if b.batch == 1:
        b.program.refusable = "cannot be both 1 and dynamic"
    squeezed = b.one_of(
        "{}.squeeze(0)", "{}.squeeze(0)", "{}.squeeze()", "{}.unsqueeze(1).squeeze((0, 1))",
        "{}.sum(1, keepdim=True).squeeze()", "{}.transpose(0, 1).squeeze(1)",
    )  # fmt: skip
    use = b.one_of(
        ".softmax(0)", ".sum(0)", ".cumsum(0)", ".unsqueeze(0).relu()", ".flip(0)", ".exp()", ".mean(-1)"
    )
    return b.aside(b.aside(squeezed.format(b.pick(2, 3))) + use)


@hazard
def overlapping_view(b: Builder) -> str | list[str]:
    """A write to such a view has no defined result, so nothing writes to it."""
    x = b.input(b.batch, 2, 13)
    x = b.aside(f"{x}.sin()") if b.chance(0.5) else x
    view = b.one_of(
        "{}.unfold(-1, 8, 1)",
        "{}.unfold(-1, 8, 1)",
        "{}.unfold(-1, 6, 1).mT",
        "{}.unfold(-1, 8, 2)",
        "{0}.contiguous().as_strided(({0}.shape[0], 2, 6, 8), (26, 13, 1, 1))",
        "{0}.contiguous().as_strided(({0}.shape[0], 2, 6, 8), (26, 1, 3, 1))",
        "{}[:, :, None, :8].expand(-1, -1, 6, -1)",
        "{}[:, :, :6, None].expand(-1, -1, -1, 8)",
        "{}[:, :1].unfold(-1, 8, 1).expand(-1, 2, -1, -1)",
    )
    view = b.aside(view.format(x))
    kind = b.one_of("attention", "attention", "attention", "layer", "layer", "layer", "norm")
    if kind == "attention":
        other = b.input(*b.shape(view))
        q, k, v = b.one_of(
            (view, other, other), (view, other, other), (other, view, view), (view, view, view)
        )
        return b.let(f"({q} @ {k}.mT).softmax(-1) @ {v}")
    if kind == "norm":
        return b.let(f"{b.part(b.one_of(nn.LayerNorm(8), nn.GroupNorm(1, 2), nn.BatchNorm2d(2)))}({view})")
    return activation(b, b.one_of(linear, conv, pooled)(b, view))


@hazard
def offset_before_norm(b: Builder) -> str | list[str]:
    """A variance taken as the mean square less the squared mean is lost here, and eager's is not."""
    offset = b.one_of(30, 100, -100) if torch.finfo(b.dtype).bits > 16 else 2
    if b.chance(0.7):
        x = b.input(b.batch, 3, *b.one_of((8, 8), (24, 24), (48, 32)))
        x = b.aside(f"{b.part(nn.Conv2d(3, 8, b.one_of(1, 3)))}({x})")
        x = b.aside(f"{x} + {offset}")
        norms = [
            nn.GroupNorm(8, 8),
            nn.GroupNorm(2, 8),
            nn.InstanceNorm2d(8, affine=True),
            nn.BatchNorm2d(8, track_running_stats=False),
            nn.LayerNorm(b.shape(x)[-1]),
        ]
        x = b.aside(f"{b.part(b.one_of(*norms))}({x})")
        return b.let(f"F.adaptive_max_pool2d({conv(b, x, 1, plain=True) if b.chance(0.5) else x}, 4)")
    x = b.aside(f"{linear(b, b.pick(2, 3), 16)} + {offset}")
    written_out = (
        "({0} - {0}.mean(-1, keepdim=True)) / ({0}.var(-1, keepdim=True, unbiased=False) + 1e-5).sqrt()"
    )
    return linear(b, b.let(b.one_of(written_out, b.part(nn.LayerNorm(16)) + "({})").format(x)))


def _tested(b: Builder, y: str) -> str:
    return b.let(b.one_of(*NAN_TESTS).format(y))


@hazard
def nan_through_layer(b: Builder) -> str | list[str]:
    if b.chance(0.6):
        y = conv(b, b.input(b.batch, 4, 6, 6, nans=b.one_of(1, 2)))
        y = batch_norm(b, y) if b.chance(0.3) else y
    else:
        y = linear(b, b.input(b.batch, 4, 8, nans=b.one_of(1, 2)), 512)
        y = linear(b, y, 512) if b.chance(0.5) else y  # only a large linear is lowered
    y = b.let(f"{y}.relu()") if b.chance(0.5) else activation(b, y)
    return _tested(b, b.aside(b.one_of("{}", "{}", "{} * 2 + 1", "{}.flatten(1)", "{}.sum(1)").format(y)))


@hazard
def nan_from_attention(b: Builder) -> str | list[str]:
    """A row that is masked throughout, or whose query holds a NaN, is NaN in eager."""
    tokens, masked = b.one_of(4, 4, 20), b.chance(0.6)
    shape = b.batch, 2, tokens, 4
    q, k, v = b.input(*shape, nans=0 if masked else 2), b.input(*shape), b.input(*shape)
    scores = b.aside(f"{q} @ {k}.mT * 0.5")
    if masked:
        hidden = b.part(torch.ones(tokens, tokens).triu(b.one_of(0, -1)).bool())
        scores = b.aside(f"{scores}.masked_fill({hidden}, -math.inf)")
    y = b.aside(f"{scores}.softmax(-1) @ {v}")
    return _tested(
        b, b.aside(b.one_of("{}", "{} + {}", "{}.transpose(1, 2).flatten(2)", "{}.tanh()").format(y, q))
    )
