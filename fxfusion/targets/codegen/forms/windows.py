"""Convs and pooling, over one or two axes. The kernels see every image as [batch, channels, height, width]."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from fxfusion.ir.windows import for_each_axis
from fxfusion.targets.codegen import winograd
from fxfusion.targets.codegen.forms.pointwise import apply, counting
from fxfusion.targets.codegen.forms.reductions import mean
from fxfusion.targets.codegen.forms.table import fixed, form, require
from fxfusion.targets.codegen.lowering import Lowering
from fxfusion.targets.codegen.program import Kernel
from fxfusion.targets.codegen.scalars import Address, Buffer
from fxfusion.targets.codegen.sizes import Size, ceil_div, dense_strides, example, least, most
from fxfusion.targets.codegen.tensors import Tensor, in_memory, padded, reshaped, shifted
from fxfusion.targets.codegen.weights import Panels, is_finite, pack, panel_width

CHANNELS_LAST = (0, 2, 3, 1)
MAX_CHANNELS = 65536  # MAX_PADDED_DEPTH in panel.h
LONGEST_SUM = 1024  # as in product.c, which alone adds longer ones in parts
FEW_CHANNELS = 7  # up to here, a row of the window is read as one run


class Axis(NamedTuple):
    """As in jobs.h."""

    size: Size
    kernel: int
    stride: int
    dilation: int
    padding: int

    @property
    def reach(self) -> Size:
        """How much of the padded input all windows together cover."""
        return (self.size - 1) * self.stride + (self.kernel - 1) * self.dilation + 1


def _as_image(x: Tensor, rank: int) -> Tensor:
    return reshaped(x, [*([1, *x.shape])[-rank - 2 : -rank], *([1, *x.shape[-rank:]])[-2:]])


def window_axes(k: Lowering, rank: int, kernel: Any, stride: Any, dilation: Any, padding: Any) -> list[Axis]:
    kernel, stride, dilation = (for_each_axis(each, rank) for each in (kernel, stride, dilation))
    if isinstance(padding, str):
        padding = [gap * (size - 1) // 2 * (padding == "same") for gap, size in zip(dilation, kernel)]
    fixed(*kernel, *stride, *dilation, *padding)
    axes = map(Axis, k.shape[-rank:], kernel, stride, dilation, for_each_axis(padding, rank))
    return [Axis(1, 1, 1, 1, 0), *axes][-2:]


def images(k: Lowering, x: Tensor) -> list[Any]:
    start, (image, _, row, pixel) = k.locate(x, CHANNELS_LAST)
    return [start, x.shape[0], *x.shape[2:], image, row, pixel]


def launch(k: Lowering, step: Kernel, job: dict[str, Any], channels: Size, bias: Tensor | None) -> Tensor:
    shape = [job["input"][1], channels, job["y"].size, job["x"].size]
    rows = math.prod(shape[:1] + shape[2:])
    job["result"] = result = k.result(rows, channels, k.locate(bias)[0] if bias else None)
    image = in_memory(
        result["data"], shape, dense_strides(shape, CHANNELS_LAST), k.launch(step, result, rows)
    )
    image.order = CHANNELS_LAST
    return reshaped(image, k.shape)


def _producer(k: Lowering, x: Tensor) -> Kernel | None:
    """The conv before this call in its group, if the sliding window can run it and nothing else needs it."""
    k.absorb(x)
    fresh, found = k.fresh, x.located()
    if not (
        fresh and found and k.is_only_heir(x) and len(x.call.users) == 1 and fresh.step.name == "product"
    ):
        return None
    job, epilogue = fresh.step.job, fresh.result.get("epilogue")
    shape = [job["input"][1], job["columns"], job["y"][0], job["x"][0]]
    whole = in_memory(fresh.result["data"], shape, dense_strides(shape, CHANNELS_LAST))
    if x.shape != shape or found != whole.located() or job["groups"] != 1 or job.get("gate"):
        return None
    if (
        job["weights"]["format"] in ("BFLOAT16", "FLOAT16", "INT8")
        or job.get("doubts_nan")
        or "residual" in fresh.result
        or job["y"][1] * job["x"][1] * job["depth"] > LONGEST_SUM
    ):
        return None
    return None if epilogue and (epilogue.operands or epilogue.reads_counters) else fresh.step


def _sliding(
    k: Lowering, input: Tensor, rank: int, axes: Sequence[Axis], panels: Panels | None, bias: Any
) -> Tensor:
    x, (down, across) = _as_image(input, rank), axes
    weights = panels.job if panels else {"width": panel_width(k.cpu, x.shape[1])}
    job = {"y": down, "x": across, "channels": x.shape[1], "weights": weights}
    step = Kernel("sliding", job, 2 * math.prod(k.shape) * down.kernel * across.kernel if panels else 0)
    if producer := _producer(k, x):
        k.steps.remove(producer)
        producer.job["result"]["data"] = None
        job |= {"input": [0, x.shape[0], *x.shape[2:]], "producer": producer.job}
        step.calls, step.flops, k.fresh = producer.calls, step.flops + producer.flops, None
    else:
        job["input"] = images(k, x)
    return launch(k, step, job, x.shape[1], bias)


def _merged_groups(weight: torch.Tensor, groups: int, merged: int) -> torch.Tensor:
    """Narrow groups as the blocks on the diagonal of wider ones."""
    blocks = weight.flatten(2).unflatten(0, (groups // merged, merged, -1))
    diagonal = torch.eye(merged, dtype=weight.dtype, device="cpu")
    return torch.einsum("gmoit,mn->gmotni", blocks, diagonal).flatten(3).flatten(1, 2)


def _gate(k: Lowering, x: Tensor) -> tuple[Tensor, Address | None]:
    """Takes ``image * gate`` apart, if the product is part of this call's group and has no other reader."""
    if len(x.parts) == 2 and k.is_grouped_with(x.call) and len(x.call.users) == 1:
        for image, gate in (x.parts, x.parts[::-1]):
            kinds = [(getattr(each, "shape", None), getattr(each, "dtype", None)) for each in (image, gate)]
            if kinds == [(x.shape, x.dtype), ([*x.shape[:2], 1, 1], x.dtype)]:
                return image, k.locate(k.copied(gate, range(4)), CHANNELS_LAST)[0]
    return x, None


def reads_runs(channels: int, across: Axis) -> bool:
    return channels <= FEW_CHANNELS and across.dilation == 1 and across.kernel > 1


def in_runs(k: Lowering, x: Tensor, down: Axis, across: Axis, zero: int = 0, spare: int = 0) -> Any:
    """The image and axes with which a row of the window is one tap. That may read ``spare`` pixels too far."""
    # Whole rows of zeros would be too short, so these are stored as well.
    for axis, each, more in ((2, down, 0), (3, across, spare)):
        x = padded(x, axis, each.padding, each.reach + more - each.padding - x.shape[axis], zero)
    return k.copied(x, CHANNELS_LAST), down._replace(padding=0), across._replace(kernel=1, padding=0)


@form("conv1d conv2d fxfusion::winograd_conv2d")
def _conv(
    k: Lowering, input: Tensor, weight: Tensor, bias: Tensor | None, padding: Any, stride: Any = (1,),
    dilation: Any = (1,), groups: int = 1, tile: int = 0,
) -> Tensor:  # fmt: skip
    require(weight.constant, "its weight is not a frozen constant")
    rank, (columns, depth, *kernel), held = weight.ndim - 2, weight.shape, weight.constant
    down, across = window_axes(k, rank, kernel, stride, dilation, padding)
    fixed(groups)
    require(depth * groups < MAX_CHANNELS // 16 * 15, "it has too many channels")
    require(
        not k.is_trial or is_finite(held.plain), "a weight is not finite, which zeros of padding would spread"
    )
    by_taps = (0, *range(2, weight.ndim), 1)
    if depth == 1 < groups:
        if columns > groups:
            input = shifted(
                k.shared(input), input.ndim - rank - 1, columns, lambda i: i // (columns // groups)
            )
        return _sliding(k, input, rank, (down, across), held.packed(k.cpu, by_taps), bias)

    x, flops = _as_image(input, rank), 2 * math.prod(k.shape) * depth * math.prod(kernel)
    job: dict[str, Any] = {}
    narrow = columns // groups
    merged = max(
        n
        for n in range(1, max(1, k.cpu.widest // narrow) + 1)
        if groups % n == 0 and (n - 1) * narrow < k.cpu.lanes
    )
    if tile:
        panels = held.transformed(k.cpu, tile, partial(winograd.transformed, tile=tile))
    elif merged > 1:
        panels = held.transformed(
            k.cpu, (groups, merged), partial(_merged_groups, groups=groups, merged=merged)
        )
        job["doubts_nan"], groups, depth = True, groups // merged, depth * merged
    else:
        panels = held.packed(k.cpu, by_taps, groups)
    if groups == 1 and math.prod(kernel) == 1 and down.padding == across.padding == 0:
        x, job["gate"] = _gate(k, x)
    if reads_runs(depth, across) and groups == 1 and not tile:
        depth *= across.kernel
        x, down, across = in_runs(k, x, down, across)
    job |= {"input": images(k, x), "y": down, "x": across, "depth": depth, "columns": columns // groups}
    job |= {"groups": groups, "group_input": depth, "weights": panels.job}
    job |= dict.fromkeys(["group_bias", "group_columns"], columns // groups)
    if not tile:
        return launch(k, Kernel("product", job, flops), job, columns, bias)
    tiles = x.shape[0] * ceil_div(down.size, tile) * ceil_div(across.size, tile)
    room = (tile + 2) ** 2 * (tiles * (depth + columns + 2 * k.cpu.lanes) + 96) + tiles
    shared = (
        Address(Buffer(torch.float32, room))
        if winograd.shares_tiles(example(tiles), depth, columns)
        else None
    )
    return launch(
        k, Kernel("winograd", {"conv": job, "tile": tile, "shared": shared}, flops), job, columns, bias
    )


for _rank in (1, 2):

    @form(f"max_pool{_rank}d")
    def _max_pool(
        k: Lowering, input: Tensor, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool,
        rank: int = _rank,
    ) -> Tensor:  # fmt: skip
        return _sliding(
            k, input, rank, window_axes(k, rank, kernel_size, stride, dilation, padding), None, None
        )

    @form(f"avg_pool{_rank}d")
    def _avg_pool(
        k: Lowering, input: Tensor, kernel_size: Any, stride: Any, padding: Any, ceil_mode: bool,
        count_include_pad: bool, divisor_override: int | None = None, rank: int = _rank,
    ) -> Tensor:  # fmt: skip
        axes = window_axes(k, rank, kernel_size, stride, [1], padding)
        return _averaged(k, input, rank, axes, count_include_pad, divisor_override)

    @form(f"adaptive_avg_pool{_rank}d")
    def _adaptive_avg_pool(k: Lowering, input: Tensor, output_size: Any, rank: int = _rank) -> Tensor:
        pairs = dict(zip(range(input.ndim - rank, input.ndim), zip(input.shape[-rank:], k.shape[-rank:])))
        if all(new in (old, 1) for old, new in pairs.values()):
            return mean(k, input, [axis for axis, (old, new) in pairs.items() if old != new])
        fixed(*input.shape[-rank:], *k.shape[-rank:])
        require(all(old % new == 0 for old, new in pairs.values()), "its windows differ in size")
        kernel = [old // new for old, new in pairs.values()]
        return _averaged(k, input, rank, window_axes(k, rank, kernel, kernel, [1], [0]), True, None)


def _averaged(
    k: Lowering, input: Tensor, rank: int, axes: Sequence[Axis], counts_padding: bool, divisor: Any
) -> Tensor:
    """The sum is a depthwise conv with ones."""
    fixed(channels := input.shape[-rank - 1], divisor)
    ones = torch.ones(1, channels, axes[0].kernel * axes[1].kernel, dtype=torch.float32, device="cpu")
    sums = _sliding(k, input, rank, axes, pack(ones, panel_width(k.cpu, channels)), None)

    def taps(index: Sequence[Size]) -> Size:
        count = 1
        for i, axis, size in zip(index, axes[-rank:], input.shape[-rank:]):
            start, margin = i * axis.stride - axis.padding, axis.padding * counts_padding
            count *= least(start + axis.kernel, size + margin) - most(start, -margin)
        return count

    return apply(k, "{} / {}", sums, divisor or counting(k.shape[-rank:], taps, torch.float32))
