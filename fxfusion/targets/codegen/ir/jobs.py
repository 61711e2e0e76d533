"""What a region asks of each kernel. Each class is a struct of kernels/jobs.h, which explains the fields."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fxfusion.targets.codegen.ir.expressions import Expression
from fxfusion.targets.codegen.ir.loops import Loop
from fxfusion.targets.codegen.ir.memory import Address
from fxfusion.targets.codegen.ir.sizes import Size

MAX_CHANNELS = 65536  # MAX_PADDED_DEPTH in panel.h
# As in jobs.h.
MAX_PLANAR_STRIDE, POOLED_AXES, MAX_POOLED_REACH, MAX_POOLED_LINES, SQUARE = (8, 5, 1024, 1024, 128)


class Cpu(NamedTuple):
    """The geometry that jobs.h gives the kernels on one CPU."""

    lanes: int
    widest: int  # the most columns in a panel
    int8_dot: int  # how many products one instruction adds up in a lane
    bfloat16_dot: int

    @property
    def planar_width(self) -> int:
        return 2 * self.widest // self.lanes


class Format(enum.Enum):
    FLOAT32, BFLOAT16, FLOAT16, INT8, INT8_QUADS, BFLOAT16_PAIRS, INT8_GROUPS, INT4_GROUPS = range(8)


@dataclass
class Panels:
    data: Address | None
    width: int
    format: Format = Format.FLOAT32
    scales: Address | None = None
    totals: Address | None = None
    overflows: Address | None = None


@dataclass
class Narrowed:
    data: Address
    format: Format
    factor: float = 0
    zero: int = 0
    low: int = 0
    high: int = 0
    clipping_cost: Expression | None = None


@dataclass
class Result:
    data: Address | None
    stride: Size
    bias: Address | None = None
    residual: Address | None = None
    residual_stride: Size = 0
    low: float = -math.inf
    high: float = math.inf
    epilogue: Loop | None = None  # with its operands
    copy: Narrowed | None = None


@dataclass
class Images:
    data: Address | None
    count: Size
    height: Size
    width: Size
    image_stride: Size = 0
    row_stride: Size = 0
    pixel_stride: Size = 0
    planes: Size = 1
    plane_stride: Size = 0


@dataclass(frozen=True)
class Axis:
    size: Size
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    padding: int = 0

    @property
    def reach(self) -> Size:
        """How much of the padded input all windows together cover."""
        return (self.size - 1) * self.stride + (self.kernel - 1) * self.dilation + 1


def fits_by_lines(axes: Sequence[Axis]) -> bool:
    """True if pooling.c takes this window, in any layout."""
    reach = max(axis.kernel * axis.dilation for axis in axes)
    return reach <= MAX_POOLED_REACH and math.prod(axis.kernel for axis in axes) <= MAX_POOLED_LINES


@dataclass(kw_only=True)
class Product:
    input: Images
    z: Axis = Axis(1)
    y: Axis
    x: Axis
    depth: Size
    columns: Size
    groups: Size = 1
    group_input: Size = 0
    group_bias: Size = 0
    group_rows: Size = 0
    group_columns: Size = 0
    weights: Panels
    gate: Address | None = None
    halves: bool = False
    doubts_nan: bool = False
    zero: int = 0
    steps: Address | None = None
    lows: Address | None = None
    padding: Address | None = None
    result: Result


@dataclass
class Sliding:
    input: Images
    producer: Product | None
    y: Axis
    x: Axis
    channels: Size
    weights: Panels
    result: Result


@dataclass
class Steps:
    image: Size
    channel: Size
    plane: Size
    line: Size


@dataclass
class Planar:
    input: Address
    source: Steps
    planes: Size
    part_stride: Size
    z: Axis
    y: Axis
    x: Axis
    transposed: bool
    depth: Size
    columns: Size
    groups: Size
    weights: Panels
    bias: Address | None
    result: Address
    target: Steps


@dataclass
class Pooling:
    input: Address
    sizes: Sequence[Size]
    strides: Sequence[Size]
    axes: Sequence[Axis]
    takes_maximum: bool
    result: Address


@dataclass
class Transposition:
    input: Address
    sizes: Sequence[Size]
    source: Sequence[Size]
    target: Sequence[Size]
    result: Address


@dataclass
class Winograd:
    conv: Product
    tile: int
    shared: Address | None


@dataclass
class Recurrence:
    product: Product
    gates: Address | None
    cell: Address | None
    result: Address
    steps: Size
    stride: Size
    backwards: bool


@dataclass
class Heads:
    data: Address
    batch: Size
    head: Size
    row: Size
    format: Format = Format.FLOAT32


@dataclass
class Attention:
    batches: Size
    heads: Size
    sharing: Size
    queries: Size
    lengths: Sequence[Size]
    depth: Size
    value_depth: Size
    query: Heads
    keys: Sequence[Heads]
    values: Sequence[Heads]
    result: Heads
    mask: Heads | None
    mask_varies: bool
    causal: bool
    is_bfloat16: bool
    scale: float


Job = Product | Sliding | Winograd | Recurrence | Attention
