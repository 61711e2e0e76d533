"""No-ops, repeats, constants, views and writes."""

from __future__ import annotations

import torch

from fxfusion.testing.programs.builder import Builder, fragment
from fxfusion.testing.programs.steps import (
    activation,
)


@fragment("RemoveNoOps")
def no_op(b: Builder) -> str | list[str]:
    x = b.pick()
    zeros = torch.zeros(
        b.usually(b.shape(x)[-1:], b.shape(x)[-1:] * 2), dtype=b.usually(b.dtype, torch.float64)
    )
    spellings = [
        "{} + 0", "{} * 1", "1.0 * {}", "{} / 1", "{} - 0.0", "0 - {}", "{} ** 1", "{}.clone()", "{}.contiguous()",
        "F.dropout({}, 0.5, False)", f"{{}}.to({b.dtype})", f"{{}}.double().to({b.dtype})", "{}[:, :]", "{}.detach()",
        f"{{}}.bfloat16().to({b.dtype})" if b.dtype == torch.bfloat16 else "{}.float()", "torch.cat([{}], 1)",
        f"{{}} + {b.part(zeros)}", "{0}.reshape({0}.shape)", "{0}.expand_as({0})", "F.pad({}, (0, 0))",
    ]  # fmt: skip
    result = b.let(b.one_of(*spellings).format(x))
    return activation(b, result) if b.chance(0.5) else result


@fragment("CommonSubexpressions")
def repeated(b: Builder) -> str | list[str]:
    x = b.pick()
    first, near = b.one_of(
        ("{}.sin()", "{}.cos()"),
        ("{} * 2", "{} * 2.0"),
        ("{}.softmax(1)", "{}.softmax(-1)"),
        ("{}.max(1)[0]", "{}.min(1)[0]"),
        ("{}.transpose(1, -1)", "{}.flip(1)"),
        ("torch.rand_like({})", "F.dropout({}, 0.5)"),
    )
    pair = [b.let(first.format(x)), b.let(b.usually(first, near).format(x))]
    return pair if b.chance(0.4) else b.let("{} * {}.exp()".format(*pair))


@fragment("FoldConstants", "DeadCode")
def constant_work(b: Builder) -> str | list[str]:
    x = b.pick()
    weight = b.weight(b.shape(x)[-1])
    b.let(f"{x}.cos()")
    known = b.let(b.one_of("{}.exp() + 1", "{0} * {0}", "{}.flip(0)", "{}[None]").format(weight))
    return [b.let(f"{x} * {known}"), *b.usually([], [known])]


@fragment()
def view(b: Builder) -> str | list[str]:
    spellings = [
        "{}.transpose(1, -1)", "{}.flatten(1)", "{0}.view({0}.shape[0], -1)", "{}[:, 1:]", "{}[..., ::2]",
        "{}.unsqueeze(1)", "{}.movedim(1, -1)", "{}.unflatten(-1, (2, -1))", "{}.chunk(2, 1)[0]",
        "{}.contiguous(memory_format=torch.channels_last)", "{}.transpose(1, -1).contiguous()",
    ]  # fmt: skip
    return b.let(b.one_of(*spellings).format(b.pick()))


@fragment()
def write(b: Builder) -> str | list[str]:
    x = b.pick()
    if b.chance(0.6):
        b.write(x)
    else:
        b.do(
            b.one_of("{}.add_({})", "{}.copy_({})", "{}[:, 0].mul_({}[:, -1])").format(
                x, b.let(f"{b.like(x)}.cos()")
            )
        )
    return [x] if b.chance(0.5) else []


@fragment("MergeReshapes")
def reshape_chain(b: Builder) -> str | list[str]:
    x = start = b.pick()
    steps = (
        "{}.flatten(1)",
        "{}.unsqueeze(1)",
        "{0}.reshape({0}.shape[0], 2, -1)",
        "{0}.view({0}.shape[0], -1, 2)",
    )
    for _ in range(b.one_of(2, 3)):
        x = b.let(b.one_of(*steps, "{}.contiguous()", f"{{}}.reshape({start}.shape)").format(x))
    return activation(b, x) if b.chance(0.5) else x


@fragment("MergeTransposes")
def transpose_chain(b: Builder) -> str | list[str]:
    x = b.pick(3, 4)
    axes = range(1, len(b.shape(x)))
    for _ in range(b.one_of(2, 2, 3)):
        order = (0, *b.random.sample(axes, len(axes)))
        x = b.let(b.one_of(f"{x}.permute{order}", f"{x}.transpose(1, 2)", f"{x}.mT", f"{x}.mT.contiguous()"))
    return activation(b, x) if b.chance(0.5) else x


@fragment("JoinPieces")
def split_and_join(b: Builder) -> str | list[str]:
    x, axis = b.pick(), b.one_of(1, -1)
    split, join = b.one_of(("chunk(2, {})", "cat"), ("split(2, {})", "cat"), ("unbind({})", "stack"))
    parts = b.let(f"{x}.{split.format(axis)}")
    items = [f"{parts}[{index}]" for index in range(min(len(b.scope[parts]), 8))]
    items = b.usually(items, items[::-1], items[:1] * len(items), items[1:] + items[-1:])
    joined = b.let(f"torch.{join}([{', '.join(items)}], {b.usually(axis, 1, -1)})")
    return activation(b, joined) if b.chance(0.5) else joined


@fragment("DropBroadcast")
def repeat_before_matmul(b: Builder) -> str | list[str]:
    x = b.pick(3, 4)
    *leading, _, inner = b.shape(x)
    copies = ", ".join([f"{x}.shape[0]", *map(str, leading[1:])])
    weight = b.weight(*[1] * len(leading), inner, inner)
    spellings = f"repeat({copies}, 1, 1)", f"tile(({copies}, 1, 1))", f"expand({copies}, -1, -1)"
    return b.let(f"{x} @ {weight}.{b.usually(b.one_of(*spellings), f'repeat({copies}, 1, 2)')}")


@fragment("MergeMixedViews")
def mixed_views(b: Builder) -> str | list[str]:
    x = b.pick(3)
    spellings = [
        [
            "{}.unflatten(2, (2, -1))",
            f"{{}}.permute{b.usually((0, 2, 3, 1), (0, 3, 2, 1))}",
            "{}.flatten(1, 2)",
        ],
        ["{}.mT", "{}.unflatten(1, (2, -1))", f"{{}}.permute{b.usually((0, 3, 1, 2), (0, 2, 1, 3))}"],
    ]
    for step in b.one_of(*spellings):
        x = b.let(step.format(x))
    return activation(b, x)


@fragment("StackUnsqueezed")
def stack_by_hand(b: Builder) -> str | list[str]:
    x, axis = b.pick(2, 3, 4), b.one_of(1, 2, -1)
    items = [b.let(f"{each}.unsqueeze({axis})") for each in (x, b.like(x))]
    return b.let(f"torch.cat([{', '.join(items)}], {b.usually(axis, 1, -1)})")


@fragment("SliceLonePiece")
def one_piece(b: Builder) -> str | list[str]:
    cut = b.one_of("chunk(2, {})", "split(3, {})", "unbind({})").format(b.one_of(1, -1))
    return activation(b, b.let(f"{b.pick()}.{cut}[{b.one_of(0, 1, -1)}]"))


@fragment("BatchPieces")
def same_op_on_pieces(b: Builder) -> str | list[str]:
    axis = b.one_of(1, -1)
    parts = b.let(f"{b.pick()}.{b.one_of('chunk(4, {})', 'unbind({})').format(axis)}")
    step = b.one_of("{}.tanh()", "{} * 3", "{}.softmax(-1)", "{}.softmax(1)", "{}.sum(-1)", "{}.unsqueeze(1)")
    count = min(len(b.scope[parts]), 8)
    results = [b.let(b.usually(step, step, "{}.sin()").format(f"{parts}[{index}]")) for index in range(count)]
    return b.let(f"torch.stack([{', '.join(results)}], 1)") if b.chance(0.5) else results
