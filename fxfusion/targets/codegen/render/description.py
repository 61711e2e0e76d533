"""What tells the parts of a library about its model: the Description of library/parts/library.h."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import torch

from fxfusion.targets.codegen.render.expressions import string
from fxfusion.targets.codegen.render.plan import Formulas

WAYS = ("fast_way", "careful_way")  # the names of their regions


class NamedPort(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: Sequence[int | str]  # a string is a dynamic size

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def type(self) -> str:
        return f"{self.dtype_name}[{', '.join(map(str, self.shape))}]"


class InstructionSet(NamedTuple):
    name: str
    leaf: int
    subleaf: int
    word: int
    bit: int
    state: int


class WeightsFile(NamedTuple):
    header: bytes
    size: int
    checksum: int
    offsets: Sequence[Sequence[int]]  # of the constants of each way


def description(
    inputs: Sequence[NamedPort], outputs: Sequence[NamedPort], broken_rule: Sequence[str], formulas: Formulas,
    weights: WeightsFile, kernels: Collection[str | None], needed: Iterable[InstructionSet],
) -> str:  # fmt: skip
    """``kernels`` has the name of the function at each place of Frame.kernels, or None."""
    ways = [
        _list([f"&{name}", len(offsets), f"(const long[]){_list([*offsets, 0])}"])
        for name, offsets in zip(WAYS, weights.offsets)
    ]
    sets = [_list([string(each.name), *each[1:]]) for each in needed]
    fields = {
        "input_count": len(inputs),
        "output_count": len(outputs),
        "inputs": f"(const ModelPort[]){_list(map(_port, inputs))}",
        "outputs": f"(const ModelPort[]){_list(map(_port, outputs))}",
        "broken_rule": "broken_rule",
        "shape_places": f"(const long[]){_list(shape.start for shape in formulas.shapes)}",
        "ways": _list(ways),
        "kernels": f"(void *const[]){_list(name or 0 for name in kernels)}",
        "needed": f"(const InstructionSet[]){_list([*sets, '{0}'])}",
        "header": string(weights.header),
        "weights_bytes": weights.size,
        "checksum": f"{weights.checksum}ull",
    }
    lines = [
        '#include "library.h"',
        f"extern const Region {', '.join(WAYS)};",
        *(f"void {name}(void);" for name in kernels if name),  # only their addresses are needed
        *broken_rule,
        "const Description description = {",
        *(f"  .{name} = {value}," for name, value in fields.items()),
        "};",
    ]
    return "\n".join([*lines, ""])


def header_comment(inputs: Sequence[NamedPort], outputs: Sequence[NamedPort], cpu: str) -> str:
    """For the top of model.h."""
    rows = [
        f"//   {kind} {place}: {string(port.name)}, {string(port.type)}\n"
        for kind, ports in (("input", inputs), ("output", outputs))
        for place, port in enumerate(ports)
    ]
    return "".join([f'// Written for cpu="{cpu}", with\n', *rows, "//\n"])


def _port(port: NamedPort) -> str:
    shape = [size if isinstance(size, int) else "MODEL_DYNAMIC" for size in port.shape]
    dtype = f"MODEL_{port.dtype_name.upper()}"
    return _list([string(port.name), string(port.type), dtype, len(shape), _list(shape or [0])])


def _list(items: Iterable[object]) -> str:
    return f"{{{', '.join(map(str, items))}}}"
