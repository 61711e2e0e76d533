"""Gives models that come quantised, by torchao's PT2E or with its Int8Tensor, to the int8 kernels. No value changes."""

from __future__ import annotations

from typing import Any

import torch

from fxfusion import (
    REG_DECOMPOSE_PASS,
    REG_FUSION_PASS,
    SKIP,
    Const,
    CustomPassStage,
    DecomposePass,
    Graph,
    Match,
    PatternFusionPass,
    Reject,
    Value,
    call,
    capture,
    may_outlive,
    maybe,
    ops,
    pattern,
)
from fxfusion.pipeline.target_registry import with_fallbacks
from fxfusion.targets.codegen.precision.layers import our, why_no_kernel, window_of
from fxfusion.targets.codegen.support import CodegenPass

LATE = CustomPassStage.AFTER_GRAPH_OPTIMIZE
QUANTIZE, DEQUANTIZE = (
    "quantized_decomposed::quantize_per_tensor",
    "quantized_decomposed::dequantize_per_tensor",
)
DEQUANTIZE_WEIGHT = [DEQUANTIZE, "quantized_decomposed::dequantize_per_channel"]
SHIFTS = {torch.uint8: 0, torch.int8: 128}  # to uint8


def _rounded(x: Any) -> Any:
    return may_outlive(
        capture("dequantize", call(DEQUANTIZE, may_outlive(capture("quantize", call(QUANTIZE, x)))))
    )


def _is_static(match: Match) -> Any:
    there, back = match["quantize"], match["dequantize"]
    numbers = [each[name] for each in (there, back) for name in ("scale", "zero_point")]
    if not all(isinstance(number, (int, float)) for number in numbers):
        return Reject("its scale is computed as it runs")
    if not (match["x"].dtype == back.dtype == torch.float32 and there.dtype in SHIFTS):
        return Reject("it does not go from float32 to 8 bits and back")
    return (numbers[0] > 0 and there["quant_min"] <= back["zero_point"] <= there["quant_max"]) or SKIP


def _weight_and_scales(read: Value) -> Any:
    given = [each.constant if isinstance(each, Value) else each for each in read.args[:3]]
    if given[0] is None or given[1] is None or given[0].dtype != torch.int8 or read.dtype != torch.float32:
        return Reject("its weight is not a frozen int8 tensor that becomes float32")
    has_zero = read.args[2] is not None and (given[2] is None or torch.as_tensor(given[2]).any())
    if has_zero or read.arguments.get("axis", 0) % read.ndim:
        return Reject("its weight has a zero point, or scales along another axis than the first")
    return read.args[0], torch.as_tensor(given[1]).float().reshape(-1).expand(len(given[0])).contiguous()


@REG_FUSION_PASS(stage=LATE, name="builtin.QuantizedLayer")
class QuantizedLayer(CodegenPass, PatternFusionPass):
    """layer(dequantize(quantize(x)), dequantize(weight)), as PT2E writes a conv or a linear, multiplies the integers.

    The weight is symmetric int8, by tensor or by channel, and a conv has no groups. A linear whose input is not
    quantised with a fixed scale reads its weight as int8, and computes in float32.
    """

    @pattern
    def both(self, x: Value) -> Any:
        weight = may_outlive(capture("weight", call(DEQUANTIZE_WEIGHT)))
        return capture("layer", call(["conv2d", "linear"], _rounded(x), weight))

    @pattern
    def weight_alone(self, x: Value) -> Any:
        return capture("layer", call("linear", x, may_outlive(capture("weight", call(DEQUANTIZE_WEIGHT)))))

    def meet_requirements(self, match: Match) -> Any:
        obstacle = why_no_kernel(match["layer"])
        return obstacle if obstacle is not None else "quantize" not in match or _is_static(match)

    def replacement(self, match: Match) -> Any:
        if not (found := _weight_and_scales(match["weight"])):
            return found
        (weight, scales), layer = found, match["layer"]
        if "quantize" not in match:
            return our.quantized_linear(match["x"], weight, layer["bias"], scales)
        there, back = match["quantize"], match["dequantize"]
        codes = [there[name] + SHIFTS[there.dtype] for name in ("zero_point", "quant_min", "quant_max")]
        operands = (
            our.quantize(match["x"], 1 / there["scale"], *codes),
            weight,
            layer["bias"],
            scales * back["scale"],
        )
        zero = back["zero_point"] + SHIFTS[there.dtype]
        if layer.op == "linear":
            return our.quantized_linear(*operands, zero)
        return our.quantized_conv2d(*operands, zero, *window_of(layer))


@REG_FUSION_PASS(stage=LATE, name="builtin.QuantizeDequantize")
class QuantizeDequantize(CodegenPass, PatternFusionPass):
    """dequantize(quantize(x)) that no int8 kernel reads is rounded in float32, by whatever loop needs it.

    Its scale is a fixed number.
    """

    @pattern
    def rounded(self, x: Value) -> Any:
        return capture("dequantize", call(DEQUANTIZE, may_outlive(capture("quantize", call(QUANTIZE, x)))))

    def meet_requirements(self, match: Match) -> Any:
        return _is_static(match)

    def replacement(self, match: Match) -> Any:
        there, back = match["quantize"], match["dequantize"]
        low, high = (there[name] - there["zero_point"] for name in ("quant_min", "quant_max"))
        steps = (match["x"] * (1 / there["scale"])).round().clamp(low, high)
        shift = there["zero_point"] - back["zero_point"]
        return (steps + shift if shift else steps) * back["scale"]


class _BeforeFolding(CodegenPass):
    """Such a pass runs for every target, since constant folding would soon turn the integers into float32."""

    context: Any

    def applies_to(self, graph: Graph) -> Any:
        return True

    def meet_requirements(self, match: Any) -> Any:
        is_ours = any(info.name == "codegen" for info in with_fallbacks(self.context.target))
        return (
            is_ours and self.context.frozen and self.holds_for(match) and super().applies_to(match.graph)
        ) or SKIP

    def holds_for(self, match: Any) -> Any:
        raise NotImplementedError


def _is_symmetric(chooser: Value) -> bool:
    return chooser.op == "torchao::choose_qparams_affine" and chooser["mapping_type"] == "SYMMETRIC"


def _is_by_row(call: Value) -> bool:
    x = call["input"]
    return x.dtype == torch.float32 and [*call["block_size"]] == [*[1] * (x.ndim - 1), x.shape[-1]]


def _rows_of_int8(x: Any) -> Any:
    return maybe(capture("quantize", call("torchao::quantize_affine", x)), lambda q: call(ops.RESHAPE, q))


_DTYPES_ON_VNNI = {"wide": torch.int32, "unsigned": torch.uint8, "totals": torch.int32}


@REG_FUSION_PASS(name="builtin.Int8Tensor")
class Int8Tensor(_BeforeFolding, PatternFusionPass):
    """The product that torchao writes for an Int8Tensor, with a float32 or an int8 input, runs on an int8 kernel.

    The target is codegen. An int8 input is symmetric, with a scale for each row.
    """

    @pattern
    def weight_alone(self, x: Value, weight: Const, scales: Const) -> Any:
        return maybe(call("matmul", x, call("to", call("t", weight))), lambda y: y * scales)

    @pattern
    def both(self, x: Value, weight: Const) -> Any:
        return capture("sums", call("to", call("_int_mm", _rows_of_int8(x), call("t", weight))))

    @pattern
    def both_on_vnni(self, x: Value, weight: Const) -> Any:
        """There torchao moves the input into uint8, and takes what that adds away again."""
        unsigned = capture("unsigned", call("to", capture("wide", call("to", _rows_of_int8(x))) + 128))
        columns = call("t", weight)
        totals = capture("totals", call("sum", columns, [0]))
        return capture("sums", call("to", call("_int_mm", unsigned, columns) - totals * 128))

    def holds_for(self, match: Match) -> Any:
        weight, x = match["weight"], match["x"]
        if not (
            weight.dtype == torch.int8
            and weight.ndim == 2
            and x.dtype == match.outputs[0].dtype == torch.float32
        ):
            return False
        if "quantize" not in match:
            return "scales" not in match or match["scales"].shape == weight.shape[:1]
        if any(name in match and match[name].dtype != dtype for name, dtype in _DTYPES_ON_VNNI.items()):
            return False
        q = match["quantize"]
        has_no_zero = q["zero_point"] is None or any(map(_is_symmetric, q["zero_point"].inputs))
        return has_no_zero and _is_by_row(q) and q.dtype == torch.int8 and x.shape[-1] == weight.shape[1]

    def replacement(self, match: Match) -> Any:
        x, weight = match["x"], match["weight"]
        if "quantize" not in match:
            return our.quantized_linear(x, weight, None, match.get("scales"))
        q = match["quantize"]
        low, high = (
            -128 if q["quant_min"] is None else q["quant_min"],
            127 if q["quant_max"] is None else q["quant_max"],
        )
        codes = our.quantize(x * (1 / q["scale"].reshape(*x.shape[:-1], 1)), 1.0, 128, low + 128, high + 128)
        return our.quantized_linear(codes, weight, None, None, 128).reshape(match["sums"].shape)


@REG_DECOMPOSE_PASS(["torchao::choose_qparams_affine"], name="builtin.RowScales")
class RowScales(_BeforeFolding, DecomposePass):
    """torchao's choice of a symmetric int8 scale for each row becomes a reduction, which a loop can compute.

    The target is codegen.
    """

    def holds_for(self, chooser: Value) -> Any:
        given = [chooser[name] for name in ("target_dtype", "scale_dtype", "keepdim")]
        is_complete = None not in [
            chooser[name] for name in ("quant_min", "quant_max", "eps", "zero_point_dtype")
        ]
        return (
            _is_symmetric(chooser)
            and _is_by_row(chooser)
            and is_complete
            and given == [torch.int8, torch.float32, True]
        )

    def replacement(self, chooser: Value) -> Any:
        half_range = (chooser["quant_max"] - chooser["quant_min"]) / 2
        scales = (chooser["input"].abs().amax(-1, keepdim=True) / half_range).clamp(min=chooser["eps"])
        middle = int((chooser["quant_max"] + chooser["quant_min"] + 1) / 2)
        return scales, torch.full_like(scales, middle, dtype=chooser["zero_point_dtype"])
