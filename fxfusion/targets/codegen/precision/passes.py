"""The lossy passes behind ``precision=``. They offer every layer that would be faster, and the budget chooses."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F

from fxfusion import REG_DECOMPOSE_PASS, SKIP, CustomPassStage, DecomposePass, Reject, Value
from fxfusion.builtin.calls import example_shape
from fxfusion.ir.ops import op_name
from fxfusion.targets.codegen import winograd_pass
from fxfusion.targets.codegen.formats import FORMATS, GROUP, WORD_GROUP_BYTES, format_of, is_finite
from fxfusion.targets.codegen.ir.jobs import Cpu
from fxfusion.targets.codegen.precision import rounding
from fxfusion.targets.codegen.precision.layers import our, why_no_kernel, window_of
from fxfusion.targets.codegen.runtime.compiler import system_compiler
from fxfusion.targets.codegen.schedule.windows import FEW_CHANNELS
from fxfusion.targets.codegen.schedule.winograd import POINTS
from fxfusion.targets.codegen.support import CodegenPass, is_taken

lossy = partial(REG_DECOMPOSE_PASS, stage=CustomPassStage.AFTER_GRAPH_OPTIMIZE, tolerance=0.25)

FEW_ROWS = 2  # up to here, a linear only waits for its weights
SMALL_WEIGHT = 4096  # elements; with fewer, reading them is not what takes the time
NARROWING_COST = 12  # in multiply-adds, of making one element narrow or of scaling one back
# Of the tile, by the CPU's dot product.
SPEED_UPS = {("int8", 4): 3.5, ("int8", 2): 2.5, ("bfloat16", 2): 1.8}
CLIPPING = 1.5  # times max_error is what a call may lose by it, summed over the inputs of its convs
FAINT = 4.0  # steps; rounding changes an input of this size by 7%
TINY, HUGE = 1e-12, 1e12  # beyond these, the squares by which weights are fitted leave float32


class _LowerPrecision(CodegenPass, DecomposePass):
    precision: ClassVar[str]  # as the report names it
    serves: ClassVar[tuple[str, ...]]  # the values of precision=

    @property
    def cpu(self) -> Cpu:
        return system_compiler().cpu

    def meet_requirements(self, layer: Value) -> Any:
        if self.context.precision not in self.serves or not self.is_for(layer):
            return SKIP
        weight = layer["weight"].constant
        if weight is None or not is_taken(layer) or not is_finite(weight):
            return Reject("it is not a layer in float32 or 16 bits with a frozen, finite weight")
        if layer.op != "embedding" and (obstacle := why_no_kernel(layer)) is not None:
            return obstacle
        if not (saving := self.saving(layer)):
            return saving
        self.context.calibration.note_saving(layer, saving, weight=layer["weight"])
        return True

    def values(self, x: Value) -> list[torch.Tensor]:
        return [each.float() for each in self.context.calibration.values(x)]

    def is_for(self, layer: Value) -> bool:
        return not self.waits_for_weights(layer)

    def waits_for_weights(self, layer: Value) -> bool:
        if layer.op == "conv2d" or not layer.is_tensor:
            return False
        rows = math.prod(layer.shape[:-1])
        is_asked = self.context.precision == "int4" or bool(self.context.options.get("only_weights"))
        return is_asked or (type(rows) is int and rows <= FEW_ROWS)

    def saving(self, layer: Value) -> Any:
        """In multiply-adds of float32, at the example's size."""
        dot = FORMATS[format_of(None, torch.uint8 if self.precision == "int8" else torch.bfloat16)].dot(
            self.cpu
        )
        if not (speed_up := SPEED_UPS.get((self.precision, dot))):
            return Reject(f"this CPU has no instructions for {self.precision}, so float32 is faster")
        if layer.dtype == torch.bfloat16:
            speed_up /= SPEED_UPS.get(("bfloat16", self.cpu.bfloat16_dot), 1)
        _, depth, *kernel = layer["weight"].shape
        results = math.prod(example_shape(layer))
        now = results * depth * math.prod(kernel)
        if kernel == [3, 3] and window_of(layer)[::2] == [[1, 1], [1, 1]]:
            now = min(winograd_pass.cost(layer, tile) for tile in (0, *POINTS))
        run = depth * kernel.pop() if kernel and depth <= FEW_CHANNELS else depth
        padded = max(run, WORD_GROUP_BYTES) * math.prod(kernel)
        narrowing = NARROWING_COST * math.prod(example_shape(layer["input"]))
        saved = now - results * (padded / speed_up + NARROWING_COST / 4) - narrowing
        return saved if saved > 0 else Reject(f"at this size {self.precision} would be no faster")


def _why_unfit(batches: list[torch.Tensor], weight: torch.Tensor, channels: int) -> Reject | None:
    """Why these values of a layer's input tell nothing of the others that it will get."""
    if not all(map(is_finite, batches)):
        return Reject("its input is not finite on the calibration inputs")
    of_input, of_weight = (
        max(abs(end.item()) for x in each for end in x.aminmax()) for each in (batches, [weight])
    )
    if not (TINY < of_input < HUGE and of_weight < HUGE):
        return Reject("its input is tiny or huge on the calibration inputs, or its weight is huge")
    if rounding.are_alike(batches, channels):
        return Reject("its input hardly varies on the calibration inputs")
    return None


def _in_its_dtype(result: Any, layer: Value) -> Any:
    return result if layer.dtype == torch.float32 else result.to(layer.dtype)


def _centred_bias(layer: Value, shift: torch.Tensor) -> torch.Tensor:
    return shift if layer["bias"] is None else shift + layer["bias"].constant


@lossy(["conv2d"], name="builtin.Int8Conv")
class Int8Conv(_LowerPrecision):
    """A conv multiplies uint8 by int8. The input has one calibrated range, and the weight a scale for each channel.

    It has no groups. A call whose values lie so far beyond the ranges that clipping them would cost 1.5 times
    max_error, whose image is far too faint for them, or that meets a NaN, is computed again in torch.
    """

    precision, serves = "int8", ("int8", "int4")

    def replacement(self, conv: Value) -> Any:
        if not (found := self.context.calibration.once(conv, self.quantized)):
            return found
        step, zero, size, weight, scales, bias = found
        slack = CLIPPING * self.context.calibration.max_error * size / step
        steps = scales * step, 1 / step, zero, slack, min(FAINT, size / step / 4)
        return _in_its_dtype(our.int8_conv2d(conv["input"], weight, bias, *steps, *window_of(conv)), conv)

    def quantized(self, conv: Value) -> Any:
        images, weight = self.values(conv["input"]), conv["weight"].constant.float().clone()
        if (obstacle := _why_unfit(images, weight, 1)) is not None:
            return obstacle
        (stride, (down, across), dilation), (_, depth, *kernel) = window_of(conv), weight.shape
        windows = [F.pad(x, (across, across, down, down)).movedim(1, -1) for x in images]
        for axis, size, step, gap in zip((1, 2), kernel, stride, dilation):
            windows = [x.unfold(axis, (size - 1) * gap + 1, step)[..., ::gap] for x in windows]
        # As the kernel reads them: a tap at a time, or for few channels a row of taps.
        run = depth * kernel[1] if depth <= FEW_CHANNELS and dilation[1] == 1 else depth
        sample, rows = (
            x.movedim(1, -1).reshape(len(x), -1, run) for x in (rounding.sample_of(windows, 3), weight)
        )
        values, scales = rounding.fitted(rows, sample, self.cpu.int8_dot == 2)
        lost = (rows - values * scales[:, None, None]).flatten(1) @ sample.flatten(1).mean(0)
        values = values.reshape(-1, *kernel, depth).movedim(-1, 1).contiguous()
        size = math.hypot(*(x.norm().item() for x in images)) / math.sqrt(sum(x.numel() for x in images))
        return *rounding.step_and_zero(images), size, values, scales, _centred_bias(conv, lost)


@lossy(["linear"], name="builtin.Int8Linear")
class Int8Linear(_LowerPrecision):
    """A linear multiplies uint8 by int8. Each row of the input gets its own range, as the module runs.

    The input's channels are first centred and balanced, which the weight and the bias make up for.
    """

    precision, serves = "int8", ("int8",)

    def replacement(self, linear: Value) -> Any:
        if not (found := self.context.calibration.once(linear, self.quantized)):
            return found
        centre, factor, weight, scales, bias = found
        q, steps, lows = our.quantize_rows((linear["input"] - centre) * factor)
        return _in_its_dtype(our.quantized_linear(q, weight, bias, scales, 0, steps, lows), linear)

    def quantized(self, linear: Value) -> Any:
        batches, weight = self.values(linear["input"]), linear["weight"].constant.float().clone()
        if (obstacle := _why_unfit(batches, weight, -1)) is not None:
            return obstacle
        centre, factor = rounding.balanced(weight, batches)
        sample = (rounding.sample_of([x.reshape(-1, len(centre)) for x in batches], 1) - centre) * factor
        values, scales = rounding.fitted((weight / factor)[:, None], sample[:, None], self.cpu.int8_dot == 2)
        return centre, factor, values[:, 0].contiguous(), scales, _centred_bias(linear, weight @ centre)


@lossy(["conv2d", "linear"], name="builtin.Bfloat16Layer")
class Bfloat16Layer(_LowerPrecision):
    """A conv or a linear multiplies in bfloat16, and adds in float32.

    The CPU has instructions for that, and a conv has no groups.
    """

    precision, serves = "bfloat16", ("bfloat16",)

    def saving(self, layer: Value) -> Any:
        return Reject("it is in bfloat16 already") if layer.dtype == torch.bfloat16 else super().saving(layer)

    def replacement(self, layer: Value) -> Any:
        x, weight = our.to_bfloat16(layer["input"]), layer["weight"].constant.bfloat16()
        if layer.op == "linear":
            return _in_its_dtype(our.quantized_linear(x, weight, layer["bias"]), layer)
        return _in_its_dtype(
            our.quantized_conv2d(x, weight, layer["bias"], None, 0, *window_of(layer)), layer
        )


class _OnlyWeights(_LowerPrecision):
    def is_for(self, layer: Value) -> bool:
        return self.waits_for_weights(layer)

    def saving(self, layer: Value) -> Any:
        if (count := math.prod(layer["weight"].shape)) < SMALL_WEIGHT:
            return Reject(f"at this size {self.precision} would be no faster")
        if layer.op == "embedding":
            count = math.prod(example_shape(layer))
        return count * winograd_pass.WEIGHT_COST / 2


def _blocks_of(weight: Value, bits: int) -> tuple[torch.Tensor, torch.Tensor]:
    assert weight.constant is not None
    is_table = any(op_name(user) == "embedding" for user in weight.node.users)
    return rounding.in_groups(weight.constant, bits, balances=not is_table)


class _InGroups(_OnlyWeights):
    bits: ClassVar[int]

    def why_no_groups(self, layer: Value) -> Reject | None:
        if (width := layer["weight"].shape[1]) % GROUP:
            return Reject(f"its width of {width} does not divide into groups of {GROUP}, so it stays wider")
        if ("int8", self.cpu.int8_dot) not in SPEED_UPS:
            return Reject("this CPU has no instructions for int8, by which weights in groups are multiplied")
        return None

    def replacement(self, layer: Value) -> Any:
        # A table and the head that is tied to it get the same blocks.
        blocks, factors = self.context.calibration.once(layer["weight"], _blocks_of, self.bits)
        if layer.op == "embedding":
            return _in_its_dtype(our.grouped_embedding(blocks, layer["indices"]), layer)
        return our.grouped_linear(layer["input"], blocks, factors, layer["bias"])


@lossy(["linear", "embedding"], name="builtin.Int4Weights")
class Int4Weights(_InGroups):
    """A linear or an embedding has int4 weights, with a scale for each group of 32. A linear rounds its input to
    int8, with a step for each group.

    Its width divides into groups. A layer that the budget leaves out goes on to Int8Weights.
    """

    precision, serves, bits = "int4 weights", ("int4",), 4

    def saving(self, layer: Value) -> Any:
        return super().saving(layer) if (obstacle := self.why_no_groups(layer)) is None else obstacle


@lossy(["linear", "embedding"], name="builtin.Int8Weights")
class Int8Weights(_InGroups):
    """As Int4Weights, with int8 weights. Where the width does not divide into groups, a linear has a scale for each
    channel and computes in float32.

    It has one or two rows, or the precision is int4, or the option ``only_weights`` is set, as it is for
    ``generate()``.
    """

    precision, serves, bits = "int8 weights", ("int8", "int4"), 8

    def replacement(self, layer: Value) -> Any:
        if (obstacle := self.why_no_groups(layer)) is None:
            return super().replacement(layer)
        if layer.op == "embedding":
            return obstacle
        weight, scales = self.context.calibration.once(
            layer, lambda _: rounding.nearest(layer["weight"].constant.float())
        )
        return _in_its_dtype(our.quantized_linear(layer["input"], weight, layer["bias"], scales), layer)


@lossy(["linear"], name="builtin.Bfloat16Weights")
class Bfloat16Weights(_OnlyWeights):
    """A linear that waits for memory has its weights rounded to bfloat16, in which the kernel then keeps them.

    It has one or two rows, or the option ``only_weights`` is set, as it is for ``generate()``.
    """

    precision, serves = "bfloat16 weights", ("bfloat16",)

    def replacement(self, linear: Value) -> Any:
        weight = linear["weight"].constant
        if weight.itemsize == 2 or torch.equal(rounded := weight.bfloat16().float(), weight):
            return Reject("its weights are exact in 16 bits, and are kept so in any case")
        return linear.with_args(weight=rounded)
