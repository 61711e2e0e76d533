"""Attention, and norms and activations that are written out."""

from __future__ import annotations

import math

import torch

from fxfusion.testing.programs.builder import Builder, fragment
from fxfusion.testing.programs.steps import (
    activation,
    linear,
    per_channel,
)


@fragment("LayerNorm", "RMSNorm")
def written_out_norm(b: Builder) -> str | list[str]:
    x = source = b.pick(2, 3, 4)
    axis, eps = b.usually(-1, 1), b.one_of(1e-5, 1e-2)
    upcast, centred = b.chance(0.3), b.chance(0.5)
    x = b.let(f"{x}.float()") if upcast and b.dtype != torch.float64 else x
    deviation = b.let(f"{x} - {x}.mean({axis}, keepdim=True)") if centred else x
    spreads = [
        f"{deviation}.pow(2).mean({axis}, keepdim=True)",
        f"({deviation} * {deviation}).mean({axis}, True)",
    ]
    spreads += [f"{x}.var({axis}, keepdim=True, unbiased={b.usually(False, True)})"] * centred
    spread = b.let(b.one_of(*spreads))
    quotient = b.one_of("{} * torch.rsqrt({} + {})", "{} / torch.sqrt({} + {})")
    x = b.let(b.usually(quotient, "{} / ({}.sqrt() + {})").format(deviation, spread, eps))
    x = b.let(f"{x}.to({source}.dtype)") if upcast else x
    x = b.let(f"{per_channel(b, x, -1)} * {x}") if b.chance(0.8) else x
    return b.let(f"{x} + {per_channel(b, x, -1)}") if b.chance(0.5) else x


@fragment("GELU", "SiLU", "Hardswish")
def written_out_activation(b: Builder) -> str | list[str]:
    x = b.pick()
    y = b.usually(x, None) or b.like(x)
    half, cubic, three = b.usually(0.5, 0.55), b.usually(0.044715, 0.06), b.usually(3, 2)
    cube = b.one_of(f"torch.pow({y}, 3.0)", f"{y} * {y} * {y}")
    return b.let(
        b.one_of(
            f"{x} * {half} * (1.0 + torch.erf({y} / {b.usually(math.sqrt(2), 1.5)}))",
            f"{half} * {x} * (1.0 + torch.tanh({math.sqrt(2 / math.pi)} * ({y} + {cubic} * {cube})))",
            f"{x} * torch.sigmoid({y})",
            f"{x} * F.relu6({y} + {three}) / 6",
            f"{x} * F.hardsigmoid({y})",
        )
    )


def masked(b: Builder, scores: str) -> str:
    *_, queries, keys = b.shape(scores)
    causal = torch.ones(queries, keys).triu(b.usually(1, 2, 0)).bool()
    kind = b.one_of("none", "none", "bias", "added", "filled", "filled", "where")
    if kind == "none":
        return scores
    if kind == "bias":
        return b.let(f"{scores} + {b.weight(*b.shape(scores)[1:])}")
    leading = b.batch, *[1] * (len(b.shape(scores)) - 3)
    hidden = b.part(causal) if b.chance(0.5) else b.input(*leading, b.one_of(1, queries), keys, boolean=True)
    fill = b.one_of("-math.inf", -1e4, torch.finfo(b.dtype).min)
    if kind == "added":
        return b.let(f"{scores} + {b.usually(f'{hidden}.to({b.dtype}) * -1e4', hidden)}")
    return b.let(
        f"{scores}.masked_fill({hidden}, {fill})"
        if kind == "filled"
        else f"torch.where(~{hidden}, {scores}, {fill})"
    )


@fragment("Attention")
def attention(b: Builder) -> str | list[str]:
    x = b.pick(3)
    memory, heads = b.usually(x, None) or b.pick(3), b.one_of(0, 2, 2, 4)
    shared = 2 if heads == 4 and b.chance(0.5) else 1
    size = max(heads, 1) * 4
    q, k, v = linear(b, x, size), linear(b, memory, size // shared), linear(b, memory, size // shared)
    if heads:
        q, k, v = (
            b.let(f"{t}.view({t}.shape[0], {b.shape(t)[1]}, -1, 4).transpose(1, 2)") for t in (q, k, v)
        )
    if shared > 1:
        spread = b.one_of(
            "{}.repeat_interleave(2, 1)", "{}[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)"
        )
        k, v = (b.let(b.usually(spread, "{}.repeat(1, 2, 1, 1)").format(t)) for t in (k, v))
    keys = b.let(b.usually(f"{k}.transpose(-1, -2)", k, f"{k}.movedim(1, -1)"))
    product = b.one_of("{} @ {} * {}", "({0} * {2}) @ {1}", "{} @ {} / 2", "{} @ {}")
    scores = masked(b, b.let(product.format(q, keys, b.usually(0.5, -0.5, b.weight(1), b.weight(4)))))
    softmax = b.one_of("{}.softmax({})", f"F.softmax({{}}, {{}}, dtype=torch.float32).to({b.dtype})")
    weights = b.let(softmax.format(scores, b.usually(-1, -2)))
    weights = b.let(f"F.dropout({weights}, 0.1, {b.usually(False, True)})") if b.chance(0.3) else weights
    result = b.let(f"{weights} @ {v}")
    merge = b.one_of(
        "{}.transpose(1, 2).flatten(2)",
        f"{{0}}.transpose(1, 2).contiguous().view({{0}}.shape[0], -1, {size})",
    )
    return b.let(merge.format(result)) if heads and b.chance(0.7) else result


@fragment("SelfAttention")
def packed_attention(b: Builder) -> str | list[str]:
    x = b.pick(3)
    tokens, packed = b.shape(x)[1], linear(b, x, 24)
    cut = b.one_of(
        "{}.unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4).unbind(0)",
        "{}.unflatten(-1, (2, 12)).transpose(1, 2).chunk(3, -1)",
        "[{}[..., i : i + 8].unflatten(-1, (2, 4)).transpose(1, 2) for i in (0, 8, 16)]",
    )
    parts = b.let(cut.format(packed))
    operands = ", ".join(f"{parts}[{index}]" for index in b.usually((0, 1, 2), (2, 0, 0)))
    if b.chance(0.5):
        option = b.input(b.batch, b.one_of(1, 2), b.one_of(1, tokens), tokens, boolean=True)
    else:
        option = b.one_of("is_causal=True", "scale=0.3", b.weight(tokens, tokens))
    return b.let(f"F.scaled_dot_product_attention({operands}, {option}).transpose(1, 2).flatten(2)")


@fragment("Hardsigmoid")
def hard_gate(b: Builder) -> str | list[str]:
    spelling = b.one_of("F.relu6({} + {}) / 6", "({} / 6 + {} / 6).clamp(0, 1)")
    return b.let(spelling.format(b.pick(), b.usually(3, 2)))


@fragment("NormAffine", "UnitNormGain")
def norm_then_gain(b: Builder) -> str | list[str]:
    x = b.pick(2, 3)
    x = b.let(f"F.{b.one_of('layer_norm', 'rms_norm')}({x}, {b.shape(x)[-1:]}, eps=1e-3)")
    x = b.let(f"{x} * {per_channel(b, x, -1)}") if b.chance(0.7) else x
    return b.let(f"{x} + {per_channel(b, x, -1)}") if b.chance(0.5) else x


@fragment("AttentionMask", "GroupedQueryAttention", "AttentionLayout")
def fused_attention(b: Builder) -> str | list[str]:
    q = b.pick(3, 4, 4)
    if b.shape(q)[-2] <= 4 and b.chance(0.5):  # a mask on a few keys always stays
        q = b.let(f"torch.cat([{q}] * 5, -2)")
    k, v, tokens = b.like(q), b.like(q), b.shape(q)[-2]
    if len(b.shape(q)) == 4 and b.chance(0.6):
        spread = b.usually("{}[:, ::2].repeat_interleave(2, 1)", "{}[:, ::2].repeat(1, 2, 1, 1)")
        k, v = b.let(spread.format(k)), b.let(spread.format(v))
    shown = torch.ones(tokens, tokens).tril(b.one_of(0, 0, 1, tokens)).bool()
    added = torch.zeros(tokens, tokens, dtype=b.dtype).masked_fill(~shown, b.usually(-math.inf, -2.0))
    mask = b.part(b.one_of(shown, added)) if b.chance(0.7) else None
    return b.let(f"F.scaled_dot_product_attention({q}, {k}, {v}, {mask}, scale={b.usually(None, 0.3, -0.3)})")


@fragment("GatedMlp")
def gated_mlp(b: Builder) -> str | list[str]:
    x, hidden = b.pick(2, 3), b.one_of(6, 64)
    gate, up = linear(b, x, hidden), linear(b, x, hidden)
    return b.let(b.usually("{} * {}", "{1} * {0}", "{} + {}").format(activation(b, gate), up))


@fragment("Rotary")
def rotary(b: Builder) -> str | list[str]:
    shape = b.shape(x := b.pick(3, 4))
    first, second = b.let(f"{x}[..., :{shape[-1] // 2}]"), b.let(f"{x}[..., {shape[-1] // 2}:]")
    turned = b.usually("-{1}, {0}", "{1}, -{0}", "-{0}, {1}").format(first, second)
    return b.let(f"{x} * {b.weight(*shape[-2:])} + torch.cat([{turned}], -1) * {b.weight(*shape[-2:])}")
