"""``target="codegen"``, which also compiles what ``match.fuse()`` makes under ``native``."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from torch import fx

from fxfusion import REG_TARGET, Graph, Reject, Target, TensorDesc, Value
from fxfusion.errors import Refused
from fxfusion.runtime.fragments import own_copy
from fxfusion.support.torch_internals import storage_id
from fxfusion.targets.codegen.blueprint import Blueprint
from fxfusion.targets.codegen.forms.calls import try_form
from fxfusion.targets.codegen.runtime.code import Code
from fxfusion.targets.codegen.runtime.compiler import Compiler, OneWarning, why_no_compiler, working_compiler
from fxfusion.targets.codegen.runtime.region import CodegenRegion
from fxfusion.targets.codegen.schedule.tables import is_packed
from fxfusion.targets.codegen.slice_writes import make_slice_writes_pure


@REG_TARGET("codegen")
class Codegen(Target):
    passes = [
        "builtin.UnitNormGain",
        "builtin.QuantizedLayer",
        "builtin.QuantizeDequantize",
        "builtin.Int4Weights",
        "builtin.Int8Conv",
        "builtin.Int8Linear",
        "builtin.Int8Weights",
        "builtin.Bfloat16Layer",
        "builtin.Bfloat16Weights",
        "builtin.Winograd",
        "builtin.InvertedResidual",
        "builtin.ConvPool",
        "builtin.SqueezeExcitation",
        "builtin.GatedMlp",
        "builtin.Rotary",
        "builtin.Epilogue",
    ]
    fallback = "native"
    precisions = ("bfloat16", "int8", "int4")
    guarded = False
    reads_every_size = True
    borrows_weights = True

    def __init__(self) -> None:
        self._warn = OneWarning()

    @cached_property
    def _compiler(self) -> Compiler | Reject:
        try:
            return working_compiler(self._warn)
        except Refused as refusal:
            return self._without_kernels(refusal)

    def _without_kernels(self, refusal: Refused) -> Reject:
        self._warn(f"fxfusion falls back on PyTorch's own kernels, which are slower, because {refusal}")
        return Reject(str(refusal))

    def prepare(self, graph: Graph) -> None:
        if why_no_compiler():
            return
        if graph.written:
            make_slice_writes_pure(graph)

    def supports(self, node: Value) -> Any:
        if isinstance(self._compiler, Reject):
            return self._compiler
        try:
            try_form(node)
        except Refused as refusal:
            return Reject(str(refusal))
        return True

    def compile(self, region: fx.GraphModule, inputs: Sequence[TensorDesc]) -> Any:
        assert isinstance(self._compiler, Compiler)
        blueprint, lent = Blueprint.of(region)
        nodes = blueprint.module.graph.find_nodes(op="placeholder")[len(inputs) :]
        constants = [x if is_packed(x, node) else own_copy(x) for x, node in zip(lent, nodes, strict=True)]
        try:
            code = Code(self._compiler, blueprint, constants, self._warn)
            if not {*map(storage_id, code.kept)}.isdisjoint(map(storage_id, lent)):
                code = Code(self._compiler, blueprint, constants := [*map(own_copy, lent)], self._warn)
        except Refused as refusal:
            return self._without_kernels(refusal)
        return CodegenRegion(blueprint, constants, self._warn, code)
