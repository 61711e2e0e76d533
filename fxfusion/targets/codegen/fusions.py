"""The calls that one kernel computes together. Each pass only groups them, so that it can be switched and verified."""

from __future__ import annotations

from typing import Any

import torch

from fxfusion import (
    REG_FUSION_PASS,
    SKIP,
    CustomPassStage,
    Match,
    PatternFusionPass,
    Value,
    call,
    chain,
    maybe,
    one_of,
    only_if,
    ops,
    pattern,
    same_shape,
)
from fxfusion.targets.codegen.ir.expressions import in_loops
from fxfusion.targets.codegen.support import CodegenPass, is_taken

STAGE = CustomPassStage.AFTER_GRAPH_OPTIMIZE
PRODUCERS = ["conv2d", "fxfusion::quantized_conv2d", "fxfusion::int8_conv2d"]  # that a sliding window can run
CONVS = [*PRODUCERS, "conv1d", "conv3d", "fxfusion::winograd_conv2d"]
LINEARS = ["linear", "fxfusion::quantized_linear", "fxfusion::grouped_linear"]
PRODUCTS = [*LINEARS, "matmul", "addmm", "baddbmm"]
MAX_EPILOGUE = 8


class _Group(CodegenPass, PatternFusionPass):
    def meet_requirements(self, match: Match) -> Any:
        return all(map(is_taken, match.nodes)) or SKIP

    def replacement(self, match: Match) -> Any:
        return match.fuse()


def _read_once(y: Any) -> Any:
    return only_if(y, lambda value: len(value.node.users) == 1)


def _activated(y: Any) -> Any:
    """By ops that read nothing else, as an activation and the rounding of a quantised model do."""
    steps = ops.ACTIVATION | ["clamp", "round", "mul"]
    return chain(
        y, lambda y: only_if(call(steps, _read_once(y)), lambda step: len(step.inputs) == 1), at_most=5
    )


def _keeps_size(step: Value) -> bool:
    """A kernel's result is in float32, and so is a 16-bit number until it is stored."""
    tensors = step, *step.inputs
    return (
        all(x.is_tensor for x in tensors)
        and len({in_loops(x.dtype) for x in tensors}) == 1
        and is_taken(step)
    )


def _with_epilogue(y: Any, at_least: int = 0) -> Any:
    def pointwise(y: Any) -> Any:
        y = _read_once(maybe(y, lambda y: call(ops.RESHAPE | ops.TRANSPOSE, _read_once(y))))
        later = call(["add", "sub", "mul", "div", "maximum", "minimum"], other=y)
        return only_if(one_of(call(ops.POINTWISE | ["batch_norm", "prelu", "to"], y), later), _keeps_size)

    return chain(y, pointwise, at_least, MAX_EPILOGUE)


def _is_dense(conv: Value) -> bool:
    return conv.arguments.get("groups", 1) == 1


def _is_depthwise(conv: Value) -> bool:
    return conv.is_tensor and conv["weight"].is_tensor and conv["weight"].shape[:2] == (conv["groups"], 1)


def _is_narrow(conv: Value) -> bool:
    """Its input is read again for each panel of its result, so it must be the smaller of the two."""
    return _is_dense(conv) and conv.is_tensor and 2 * conv["weight"].shape[1] <= conv["weight"].shape[0]


@REG_FUSION_PASS(stage=STAGE, name="builtin.InvertedResidual")
class InvertedResidual(_Group):
    """A conv that widens an image, its activation and the depthwise conv after them are one kernel. It computes a band
    of the wide image at a time, which never leaves the cache.

    The first conv at least doubles the channels, and nothing else reads its result.
    """

    @pattern
    def block(self, x: Value) -> Any:
        wide = _activated(only_if(call(PRODUCERS, x), _is_narrow))
        return _with_epilogue(only_if(call("conv2d", _read_once(wide)), _is_depthwise))


@REG_FUSION_PASS(stage=STAGE, name="builtin.ConvPool")
class ConvPool(_Group):
    """A conv, its activation and the pooling after them are one kernel, so that only the pooled image is stored.

    The conv at least doubles the channels, and nothing else reads its result.
    """

    @pattern
    def pooled(self, x: Value) -> Any:
        image = _activated(only_if(call(PRODUCERS, x), _is_narrow))
        return _with_epilogue(call(["max_pool2d", "avg_pool2d"], _read_once(image)))


@REG_FUSION_PASS(stage=STAGE, name="builtin.SqueezeExcitation")
class SqueezeExcitation(_Group):
    """conv(image * gate) scales each block of pixels as the conv reads it, so that the product is never stored.

    The conv is 1x1 and not grouped, and the gate has one number for each image and channel.
    """

    @pattern
    def gated(self, image: Value, gate: Value) -> Any:
        def is_one_pixel(x: Value) -> bool:
            return x.is_tensor and same_shape(x.shape[2:], (1, 1))

        conv = call("conv2d", _read_once(image * only_if(gate, is_one_pixel)))
        return _with_epilogue(only_if(conv, lambda conv: _is_dense(conv) and is_one_pixel(conv["weight"])))


@REG_FUSION_PASS(stage=STAGE, name="builtin.GatedMlp")
class GatedMlp(_Group):
    """activation(a) * b, for the two halves a and b of one linear, is computed as soon as a panel of each is.

    Nothing else reads the linear or its halves. MergeLinears makes such a linear of the two that a model has.
    """

    @pattern
    def gated(self, x: Value) -> Any:
        y = call(LINEARS, x)
        half = y.shape[-1] // 2
        first, second = y[..., :half], y[..., half:]
        return one_of(call(ops.ACTIVATION, first) * second, call(ops.ACTIVATION, second) * first)


@REG_FUSION_PASS(stage=STAGE, name="builtin.Rotary")
class Rotary(_Group):
    """x * cos + cat(-b, a) * sin, for the two halves a and b of x, is one loop that stores nothing but its result.

    Nothing else reads the values in between.
    """

    @pattern
    def rotated(self, x: Value, cos: Value, sin: Value) -> Any:
        half = x.shape[-1] // 2
        return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin


@REG_FUSION_PASS(stage=STAGE, name="builtin.Epilogue")
class Epilogue(_Group):
    """The pointwise ops after a conv, a matrix product or a pooling are done by its kernel, on each block of the result
    while that is in the cache. A residual add and a clamp or ReLU are done in the registers.

    Nothing else reads the values in between. Reshapes and transposes may lie among them.
    """

    @pattern
    def finished(self) -> Any:
        return _with_epilogue(call([*CONVS, *PRODUCTS, "max_pool2d", "avg_pool2d"]), at_least=1)
